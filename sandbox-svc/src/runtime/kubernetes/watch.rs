//! One watch on all of this instance's pods, and what it last said of each.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    api::ListParams,
    runtime::{WatchStreamExt, watcher},
};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    cluster::Cluster,
    pod_state::{Phase, PodState},
};
use crate::{
    lock,
    runtime::{Result, RuntimeError},
};

/// How long a pod that has gone is remembered, for whoever waits for a pod's end, or asks why it ended.
const REMEMBER_GONE: Duration = Duration::from_mins(5);

pub(super) struct Pods {
    cache: Mutex<PodCache>,
    changed: watch::Sender<()>,
}

struct PodCache {
    by_name: HashMap<String, (PodState, Instant)>,
    /// The pods that a new listing has yet to show.
    unlisted: HashSet<String>,
    swept_at: Instant,
    /// Why the cache is out of date, if it is.
    problem: Option<String>,
}

impl Pods {
    /// Starts the watch, which runs until the guard is dropped.
    pub(super) async fn watch(cluster: &Cluster, selector: &str) -> Result<(Arc<Self>, DropGuard)> {
        // One listing comes first, to report a refusal. The watch itself would retry a refused call for
        // ever.
        cluster
            .call("list pods", cluster.pods.list_metadata(&ListParams::default().labels(selector).limit(1)))
            .await?;
        let problem = Some("the pods are not listed yet".into());
        let cache =
            PodCache { by_name: HashMap::new(), unlisted: HashSet::new(), swept_at: Instant::now(), problem };
        let pods = Arc::new(Self { cache: Mutex::new(cache), changed: Default::default() });
        let ended = CancellationToken::new();
        let own = pods.clone();
        let guard = ended.clone().drop_guard();
        let events =
            watcher(cluster.pods.clone(), watcher::Config::default().labels(selector)).default_backoff();
        tokio::spawn(ended.run_until_cancelled_owned(events.for_each(move |event| {
            lock(&own.cache).note(event);
            own.changed.send_replace(());
            std::future::ready(())
        })));
        let _ = tokio::time::timeout(Duration::from_secs(30), pods.until("", |_| pods.all().ok())).await;
        Ok((pods, guard))
    }

    pub(super) fn get(&self, name: &str) -> Option<PodState> {
        lock(&self.cache).by_name.get(name).map(|(state, _)| state.clone())
    }

    /// The name and phase of each pod that has not been deleted.
    pub(super) fn all(&self) -> Result<Vec<(String, Phase)>> {
        let cache = lock(&self.cache);
        if let Some(problem) = &cache.problem {
            return Err(RuntimeError::Unavailable(format!(
                "cannot watch pods ({problem}); check the API server"
            )));
        }
        let all = cache.by_name.iter().map(|(name, (state, _))| (name.clone(), state.phase));
        Ok(all.filter(|(_, phase)| !matches!(phase, Phase::Terminating | Phase::Gone)).collect())
    }

    /// Asks `decide` now, and again after each change.
    pub(super) async fn until<T>(
        &self,
        name: &str,
        mut decide: impl FnMut(Option<&PodState>) -> Option<T>,
    ) -> T {
        let mut changes = self.changed.subscribe();
        loop {
            if let Some(decided) = decide(self.get(name).as_ref()) {
                return decided;
            }
            let _ = changes.changed().await;
        }
    }
}

impl PodCache {
    fn note(&mut self, event: watcher::Result<watcher::Event<Pod>>) {
        let name = |pod: &Pod| pod.metadata.name.clone().unwrap_or_default();
        match event {
            Ok(watcher::Event::Init) => {
                self.unlisted = self.by_name.keys().cloned().collect();
                self.problem = Some("they are being listed".into());
            }
            Ok(watcher::Event::InitApply(pod) | watcher::Event::Apply(pod)) => {
                self.unlisted.remove(&name(&pod));
                self.by_name.insert(name(&pod), (PodState::of(&pod), Instant::now()));
            }
            Ok(watcher::Event::Delete(pod)) => {
                self.by_name.insert(name(&pod), (PodState::of(&pod).gone(), Instant::now()));
            }
            Ok(watcher::Event::InitDone) => {
                for name in std::mem::take(&mut self.unlisted) {
                    if let Some((state, changed_at)) = self.by_name.get_mut(&name) {
                        *state = state.clone().gone();
                        *changed_at = Instant::now();
                    }
                }
                self.problem = None;
            }
            // The watch resumes where it was, or lists again. Until then the cache only lags.
            Err(cause) => tracing::warn!("the watch on pods was cut: {cause}"),
        }
        if self.swept_at.elapsed() > REMEMBER_GONE {
            self.by_name.retain(|_, (state, at)| state.phase != Phase::Gone || at.elapsed() < REMEMBER_GONE);
            self.swept_at = Instant::now();
        }
    }
}
