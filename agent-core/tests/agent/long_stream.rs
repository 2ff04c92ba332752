//! A reply that takes very long, on a clock that the test moves.

use std::{convert::Infallible, time::Duration};

use agent_core::{ApiModel, Context, Event, Message, Model, ModelRequest};
use axum::{Router, body::Body, routing::post};
use futures_util::StreamExt;
use serde_json::json;
use tokio::{net::TcpListener, sync::broadcast, time};

use crate::server::{delta, event, finish};

#[tokio::test]
async fn a_healthy_stream_of_an_hour_is_finished() {
    const PIECES: usize = 15;
    let (pieces, _) = broadcast::channel::<String>(PIECES);
    let source = pieces.clone();
    let word = || event(&delta(json!({"content": "a"})));
    let answer = async move || {
        let next = async |mut pieces: broadcast::Receiver<String>| Some((pieces.recv().await.ok()?, pieces));
        let body = futures_util::stream::iter([word()])
            .chain(futures_util::stream::unfold(source.subscribe(), next));
        Body::from_stream(body.map(Ok::<_, Infallible>))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/v1/chat/completions", post(answer))).into_future(),
    );

    let (context, mut events) = Context::new().with_stream();
    let model = ApiModel::builder("openai-chat:m").base_url(url).build().unwrap();
    let pacing = async {
        for sent in 1..=PIECES {
            assert!(matches!(events.next().await, Some(Event::TextDelta(_))));
            // A clock that stayed paused would jump ahead whenever the test waits for its socket.
            time::pause();
            time::advance(Duration::from_mins(4)).await;
            time::resume();
            pieces
                .send(if sent < PIECES { word() } else { event(&finish("stop")) + "data: [DONE]\n\n" })
                .unwrap();
        }
    };
    let request = ModelRequest::new(vec![Message::user("hi")]);
    let (reply, ()) = tokio::join!(model.reply(&request, &context), pacing);
    assert_eq!(reply.unwrap().message.text(), "a".repeat(PIECES));
}
