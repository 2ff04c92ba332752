//! Random faults of a provider, thrown at many runs in each dialect.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use agent_core::{
    Agent, ApiModel, Block, Context, ErrorKind, Invocation, State, Status, Tool, ToolError, ToolSpec,
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{replies::*, server::*};

const RUNS: u64 = 200;
const STEPS: usize = 3;

/// Records each step that it takes, and returns an image with it.
struct Step(Arc<Mutex<Vec<u64>>>);

#[agent_core::async_trait]
impl Tool for Step {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new("step", "", json!({"type": "object", "properties": {"number": {"type": "integer"}}}))
    }

    async fn call(&self, invocation: &Invocation, _: &Context) -> Result<Vec<Block>, ToolError> {
        let number = invocation.call.parse::<Value>()?["number"].as_u64().unwrap();
        self.0.lock().unwrap().push(number);
        let image = Block::image("image/png", &[b"\x89PNG\r\n\x1a\n", &[number as u8][..]].concat());
        Ok(vec![Block::text(format!("did step {number}. {}", "Details. ".repeat(100))), image])
    }
}

/// What a faultless model would do. It knows only what the request holds.
fn next_move(provider: &str, request: &Value, stop: Stop) -> Scripted {
    let text = request.to_string();
    let done = (1..=STEPS).rfind(|number| text.contains(&format!("did step {number}."))).unwrap_or(0);
    match done {
        _ if text.contains("<transcript>") => reply(provider, &format!("It did step {done}."), None, stop),
        STEPS => reply(provider, "the right answer", None, stop),
        _ => reply(provider, "", Some((&format!("call_{done}"), "step", json!({"number": done + 1}))), stop),
    }
}

fn fault(provider: &str, request: &Value, choice: u64) -> Scripted {
    let at_once = |status, message| refusal(status, message).header("retry-after", "0");
    match choice {
        0 => at_once(429, "slow down"),
        1 => at_once(500, "oops"),
        2 => at_once(529, "overloaded"),
        3 => refusal(400, "something is wrong"),
        4 => refusal(400, "could not process the image"),
        5 => refusal(400, "prompt is too long"),
        6 => Scripted::body(413, "text/html", "<h1>Too large</h1>"),
        7 => refusal(401, "no"),
        8 => refusal(402, "pay"),
        9 => Scripted::pieces(["data: {\"type\": \"ping\"}\n\n"]).then(Ending::Cut),
        10 => Scripted::body(200, "application/json", "{\"cho"),
        11 => answer(provider, " "),
        12 => reply(provider, "the wrong", None, Stop::Length),
        13 => next_move(provider, request, Stop::Filtered),
        _ => next_move(provider, request, Stop::Unknown),
    }
}

/// Returns whether the faults ended the run with an error.
async fn survive(provider: &'static str, seed: u64) -> bool {
    let has_faults = Arc::new(AtomicBool::new(true));
    let (random, is_on) = (Mutex::new(seed), has_faults.clone());
    let server = Server::answering(move |request| {
        let mut random = random.lock().unwrap();
        *random = random.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        match (*random >> 8) % 40 {
            choice @ 0..15 if is_on.load(Ordering::Relaxed) => fault(provider, request, choice),
            _ => next_move(provider, request, Stop::Normal),
        }
    })
    .await;
    let model: ApiModel = server.of(provider).max_retries(1).build().unwrap();
    let taken = Arc::new(Mutex::new(Vec::new()));
    let agent = Agent::builder(model).tool(Step(taken.clone())).build().unwrap();
    let mut state = State::new("Take three steps.");
    let first = agent.run(&mut state, &Context::new()).await;
    if let Err(error) = &first {
        assert!(
            error.to_string().starts_with("the model") && error.kind() != ErrorKind::Other,
            "seed {seed}: {error}"
        );
        assert_eq!(state.answer(), None, "seed {seed}");
        has_faults.store(false, Ordering::Relaxed);
        state = through_json(&state);
        assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished, "seed {seed}");
    }
    assert_eq!(state.answer().as_deref(), Some("the right answer"), "{provider}, seed {seed}");
    assert_eq!(*taken.lock().unwrap(), [1, 2, 3], "{provider}, seed {seed}");
    first.is_err()
}

#[tokio::test]
async fn every_run_ends_right_or_with_an_error_that_a_resume_mends() {
    for provider in PROVIDERS {
        let failed: Vec<bool> =
            stream::iter(0..RUNS).map(|seed| survive(provider, seed)).buffer_unordered(50).collect().await;
        let count = failed.iter().filter(|&&has_failed| has_failed).count();
        assert!((20..180).contains(&count), "{provider}: {count} errors show too little of one outcome");
    }
}
