//! A thread's events: stored in batches as a run makes them, and streamed from the store.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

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
    Caller, Core, ServiceError, ServiceResult, admission::Reservation, driver::RETRY_AFTER, lock,
    locks::LiveThread, run_record::Run, table::Entry,
};
use crate::{Context, Event};

/// Each batch is synced to disk, so a run writes no more often than this.
const BATCH_EVERY: Duration = Duration::from_millis(40);
/// A stream checks its token again this often, so it can outlast the token by this long.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

/// An event of the agent, or one that the service adds.
pub(super) enum Report {
    Agent(Box<Event>),
    Service(Entry),
}

/// Queues a run's events in order, with those that tell a client where each reply belongs.
pub(super) struct Reporter {
    queue: mpsc::UnboundedSender<Report>,
    /// The id of the reply whose pieces are arriving.
    reply_id: Mutex<Option<String>>,
    /// How many messages were saved at the last report, and whether there has been one.
    saved: Mutex<(usize, bool)>,
}

impl Reporter {
    pub(super) fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Report>) {
        let (queue, reports) = mpsc::unbounded_channel();
        (Arc::new(Self { queue, reply_id: Mutex::default(), saved: Mutex::default() }), reports)
    }

    pub(super) fn begin_at(&self, messages: usize) {
        *lock(&self.saved) = (messages, false);
    }

    pub(super) fn report(&self, event: Event) {
        let mut reply_id = lock(&self.reply_id);
        match event {
            Event::TextDelta(_) | Event::ReasoningDelta(_) if reply_id.is_none() => {
                let id = reply_id.insert(uuid::Uuid::new_v4().to_string());
                let _ = self.queue.send(Report::Service(("reply_started".into(), json!({"id": id}))));
            }
            Event::Retry(_) => *reply_id = None,
            _ => {}
        }
        let _ = self.queue.send(Report::Agent(Box::new(event)));
    }

    pub(super) fn take_reply_id(&self) -> Option<String> {
        lock(&self.reply_id).take()
    }

    pub(super) fn note_saved(&self, messages: usize) {
        let (from, has_reported) = std::mem::replace(&mut *lock(&self.saved), (messages, true));
        if from != messages || !has_reported {
            let _ = self
                .queue
                .send(Report::Service(("messages_saved".into(), json!({"from": from, "to": messages}))));
        }
    }
}

impl Core {
    /// Returns once every event of `work` is stored. It cancels work that takes the thread over a limit,
    /// and then also returns the refusal.
    pub(super) async fn record_events<F: Future>(
        &self,
        id: &str,
        live: &LiveThread,
        mut queue: mpsc::UnboundedReceiver<Report>,
        context: &Context,
        work: F,
    ) -> (F::Output, Option<ServiceError>) {
        let over = CancellationToken::new();
        let cancellation = context.cancellation.clone();
        let working = async {
            let _over = over.clone().drop_guard();
            work.await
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
        mut request: v1::WatchThreadRequest,
    ) -> ServiceResult<BoxStream<'static, Result<v1::WatchThreadResponse, Status>>> {
        let record = self.find(&caller, &request.thread_id).await?;
        if !request.run_id.is_empty() {
            self.find_run(&record, &request.run_id).await?;
        }
        request.thread_id = record.id;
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
            let record = self.core.find(&self.caller, &self.request.thread_id).await?;
            let is_over = if self.request.run_id.is_empty() {
                self.fetch().await?;
                self.request.until_idle && !record.lifecycle.is_running()
            } else {
                self.fetch_of_run(self.core.find_run(&record, &self.request.run_id).await?).await?
            };
            if !self.ready.is_empty() || is_over {
                break;
            }
            let _ = timeout_at(self.recheck_at, self.changes.changed()).await;
        }
        Ok(self.ready.pop_front())
    }

    async fn fetch(&mut self) -> ServiceResult<()> {
        self.ready = self.core.table.events(&self.request.thread_id, self.request.offset).await?.into();
        self.request.offset += self.ready.len() as u64;
        Ok(())
    }

    /// Fetches the next events of one run, and says whether it has ended.
    async fn fetch_of_run(&mut self, run: Run) -> ServiceResult<bool> {
        if let Some(first) = run.first_offset
            && run.last_offset.is_none_or(|last| self.request.offset <= last)
        {
            self.request.offset = self.request.offset.max(first);
            self.fetch().await?;
            if let Some(last) = self.ready.iter().position(|event| event.r#type == "run_ended") {
                self.ready.truncate(last + 1);
            }
        }
        Ok(run.ended_at.is_some())
    }
}

fn entries(batch: Vec<Report>) -> Vec<Entry> {
    let mut joined: Vec<Report> = Vec::new();
    for report in batch {
        let is_joined = match (joined.last_mut(), &report) {
            (Some(Report::Agent(last)), Report::Agent(next)) => extend(last, next),
            _ => false,
        };
        if !is_joined {
            joined.push(report);
        }
    }
    let entry = |report| match report {
        Report::Service(entry) => entry,
        Report::Agent(event) => {
            let mut json = json!(event);
            (json["type"].as_str().unwrap_or_default().to_owned(), json["data"].take())
        }
    };
    joined.into_iter().map(entry).collect()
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
