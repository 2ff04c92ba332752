//! A thread's events: stored in batches as a run makes them, and streamed from the store.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use berth_proto::v1::{self, Reason};
use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::json;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, metadata::MetadataMap};

use super::{
    Caller, Core, ServiceError, ServiceResult, admission::Reservation, driver::RETRY_AFTER,
    locks::LiveThread, table::Entry,
};
use crate::{Context, Event};

/// Each batch is synced to disk, so a run writes no more often than this.
const BATCH_EVERY: Duration = Duration::from_millis(40);
/// A stream checks its token again this often, so it can outlast the token by this long.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

impl Core {
    /// Returns once every event of `work` is stored. It cancels work that takes the thread over a limit,
    /// and then also returns the refusal.
    pub(super) async fn record_events<F: Future>(
        &self,
        id: &str,
        live: &LiveThread,
        context: Context,
        work: impl FnOnce(Context) -> F,
    ) -> (F::Output, Option<ServiceError>) {
        let (sender, mut queue) = mpsc::unbounded_channel();
        let over = CancellationToken::new();
        let cancellation = context.cancellation.clone();
        let working = async {
            let _over = over.clone().drop_guard();
            work(context.on_event(move |event| drop(sender.send(event)))).await
        };
        let writing = async {
            let mut error = None;
            loop {
                let mut batch = Vec::new();
                tokio::select! {
                    biased;
                    1.. = queue.recv_many(&mut batch, usize::MAX) => {}
                    () = over.cancelled() => return error,
                }
                let entries = entries(batch);
                let size = loop {
                    match self.table.append(id, &entries).await {
                        Ok(size) => break size,
                        Err(error) => tracing::warn!(thread = id, "cannot store events yet: {error}"),
                    }
                    tokio::time::sleep(RETRY_AFTER).await;
                };
                live.changed.send_replace(());
                if !cancellation.is_cancelled()
                    && let Err(over_limit) = self.check_size(size).await
                {
                    error = Some(over_limit);
                    cancellation.cancel();
                }
                let _ = timeout(BATCH_EVERY, over.cancelled()).await;
            }
        };
        tokio::join!(working, writing)
    }

    pub(super) async fn watch(
        self: &Arc<Self>,
        (caller, headers): (Caller, MetadataMap),
        request: v1::WatchThreadRequest,
    ) -> ServiceResult<BoxStream<'static, Result<v1::WatchThreadResponse, Status>>> {
        self.find(&caller, &request.thread_id).await?;
        let end = self.table.next_offset(&request.thread_id).await?;
        if request.offset > end {
            return Err(ServiceError::new(
                Reason::OffsetPastEnd,
                format!("the thread has {end} events; start at or before that"),
            ));
        }
        let live = self.live_thread(&request.thread_id);
        let watcher = Watcher {
            _reservation: self.streams.take(&caller, 1).map_err(ServiceError)?,
            core: self.clone(),
            caller,
            headers,
            request,
            changes: live.changed.subscribe(),
            _live: live,
            ready: VecDeque::new(),
            recheck_at: Instant::now() + RECHECK_EVERY,
        };
        let next = async |mut watcher: Watcher| {
            let closing = watcher.core.closing.clone();
            let closed =
                || ServiceError::new(Reason::Unavailable, "the agent service is stopping; watch again");
            let event = closing.run_until_cancelled(watcher.next()).await.ok_or_else(closed)??;
            Ok::<_, Status>(event.map(|event| (event, watcher)))
        };
        Ok(stream::try_unfold(watcher, next).boxed())
    }
}

struct Watcher {
    core: Arc<Core>,
    caller: Caller,
    headers: MetadataMap,
    /// The request's offset moves on, and is always that of the first event not yet fetched.
    request: v1::WatchThreadRequest,
    changes: watch::Receiver<()>,
    _live: Arc<LiveThread>,
    _reservation: Reservation,
    ready: VecDeque<v1::WatchThreadResponse>,
    recheck_at: Instant,
}

impl Watcher {
    async fn next(&mut self) -> ServiceResult<Option<v1::WatchThreadResponse>> {
        while self.ready.is_empty() {
            if self.recheck_at <= Instant::now() {
                self.core.authenticate(&self.headers).await?;
                self.recheck_at = Instant::now() + RECHECK_EVERY;
            }
            self.changes.mark_unchanged();
            // The status is read before the events, so that the events of a run that has just ended are not
            // missed.
            let lifecycle = self.core.find(&self.caller, &self.request.thread_id).await?.lifecycle;
            self.ready = self.core.table.events(&self.request.thread_id, self.request.offset).await?.into();
            self.request.offset += self.ready.len() as u64;
            if !self.ready.is_empty() || (self.request.until_idle && !lifecycle.is_running()) {
                break;
            }
            let _ = timeout_at(self.recheck_at, self.changes.changed()).await;
        }
        Ok(self.ready.pop_front())
    }
}

fn entries(batch: Vec<Event>) -> Vec<Entry> {
    let mut joined: Vec<Event> = Vec::new();
    for event in batch {
        if !joined.last_mut().is_some_and(|last| extend(last, &event)) {
            joined.push(event);
        }
    }
    let entry = |event| {
        let mut json = json!(event);
        (json["type"].as_str().unwrap_or_default().to_owned(), json["data"].take())
    };
    joined.iter().map(entry).collect()
}

/// Adds a piece of text to the piece before it, if that is one of the same stream.
fn extend(last: &mut Event, next: &Event) -> bool {
    match (last, next) {
        (Event::TextDelta(text), Event::TextDelta(more))
        | (Event::ReasoningDelta(text), Event::ReasoningDelta(more)) => {
            text.push_str(more);
            true
        }
        (Event::Subagent(last), Event::Subagent(next)) => {
            last.id == next.id && extend(&mut last.event, &next.event)
        }
        _ => false,
    }
}
