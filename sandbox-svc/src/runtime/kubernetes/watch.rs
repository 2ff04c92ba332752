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
    standing::{Phase, Standing},
};
use crate::{
    lock,
    runtime::{Result, RuntimeError},
};

/// For whoever waits for a pod's end, or asks why it ended.
const REMEMBER_GONE: Duration = Duration::from_mins(5);

pub(super) struct Pods {
    known: Mutex<Known>,
    changed: watch::Sender<()>,
}

struct Known {
    by_name: HashMap<String, (Standing, Instant)>,
    /// The pods that a new listing has yet to show.
    unlisted: HashSet<String>,
    swept_at: Instant,
    /// Why it is out of date, if it is.
    problem: Option<String>,
}

impl Pods {
    /// It runs until the guard is dropped.
    pub(super) async fn watch(cluster: &Cluster, selector: &str) -> Result<(Arc<Self>, DropGuard)> {
        // The watch would try a refused call again for ever.
        cluster
            .call("list pods", cluster.pods.list_metadata(&ListParams::default().labels(selector).limit(1)))
            .await?;
        let problem = Some("the pods are not listed yet".into());
        let known =
            Known { by_name: HashMap::new(), unlisted: HashSet::new(), swept_at: Instant::now(), problem };
        let (pods, ended) = (
            Arc::new(Self { known: Mutex::new(known), changed: Default::default() }),
            CancellationToken::new(),
        );
        let (own, guard) = (pods.clone(), ended.clone().drop_guard());
        let events =
            watcher(cluster.pods.clone(), watcher::Config::default().labels(selector)).default_backoff();
        tokio::spawn(ended.run_until_cancelled_owned(events.for_each(move |event| {
            lock(&own.known).note(event);
            own.changed.send_replace(());
            std::future::ready(())
        })));
        let _ = tokio::time::timeout(Duration::from_secs(30), pods.until("", |_| pods.all().ok())).await;
        Ok((pods, guard))
    }

    pub(super) fn get(&self, name: &str) -> Option<Standing> {
        lock(&self.known).by_name.get(name).map(|(standing, _)| standing.clone())
    }

    /// Leaves out those that have been deleted.
    pub(super) fn all(&self) -> Result<Vec<(String, Phase)>> {
        let known = lock(&self.known);
        if let Some(problem) = &known.problem {
            return Err(RuntimeError::Unavailable(format!(
                "cannot watch pods ({problem}); check the API server"
            )));
        }
        let all = known.by_name.iter().map(|(name, (standing, _))| (name.clone(), standing.phase));
        Ok(all.filter(|(_, phase)| !matches!(phase, Phase::Leaving | Phase::Gone)).collect())
    }

    /// Asks `decide` now, and again after each change.
    pub(super) async fn until<T>(
        &self,
        name: &str,
        mut decide: impl FnMut(Option<&Standing>) -> Option<T>,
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

impl Known {
    fn note(&mut self, event: watcher::Result<watcher::Event<Pod>>) {
        let name = |pod: &Pod| pod.metadata.name.clone().unwrap_or_default();
        match event {
            Ok(watcher::Event::Init) => {
                (self.unlisted, self.problem) =
                    (self.by_name.keys().cloned().collect(), Some("they are being listed".into()));
            }
            Ok(watcher::Event::InitApply(pod) | watcher::Event::Apply(pod)) => {
                self.unlisted.remove(&name(&pod));
                self.by_name.insert(name(&pod), (Standing::of(&pod), Instant::now()));
            }
            Ok(watcher::Event::Delete(pod)) => {
                _ = self.by_name.insert(name(&pod), (Standing::of(&pod).gone(), Instant::now()))
            }
            Ok(watcher::Event::InitDone) => {
                for name in std::mem::take(&mut self.unlisted) {
                    self.by_name
                        .entry(name)
                        .and_modify(|known| *known = (known.0.clone().gone(), Instant::now()));
                }
                self.problem = None;
            }
            // It resumes where it was, or lists again. Until then it only lags.
            Err(cause) => tracing::warn!("the watch on pods was cut: {cause}"),
        }
        if self.swept_at.elapsed() > REMEMBER_GONE {
            self.by_name
                .retain(|_, (standing, at)| standing.phase != Phase::Gone || at.elapsed() < REMEMBER_GONE);
            self.swept_at = Instant::now();
        }
    }
}
