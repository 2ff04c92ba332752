//! Reads from a pod's status which phase it is in, and why.

use k8s_openapi::api::core::v1::Pod;

pub(super) const DELETED: &str = "its pod was deleted";
const NO_IMAGE: [&str; 3] = ["ErrImagePull", "ErrImageNeverPull", "InvalidImageName"];
/// The kubelet tries again, and after errors with these words it may well succeed.
const TRANSIENT_ERRORS: [&str; 6] =
    ["qps exceeded", "too many requests", "toomanyrequests", "timeout", "deadline exceeded", "unavailable"];
const NO_CONTAINER: [&str; 3] = ["CreateContainerConfigError", "CreateContainerError", "RunContainerError"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Unscheduled,
    Starting,
    NoImage,
    Running,
    Ended,
    /// The pod has been deleted, but may still be running.
    Terminating,
    Gone,
}

#[derive(Clone, Debug)]
pub(super) struct PodState {
    pub(super) uid: String,
    pub(super) node: String,
    pub(super) address: String,
    /// The id of the image that the pod's container runs, once it does.
    pub(super) image_id: String,
    pub(super) phase: Phase,
    /// Why the pod does not run.
    pub(super) why: String,
}

impl PodState {
    pub(super) fn of(pod: &Pod) -> Self {
        let (phase, why) = classify(pod);
        let container = pod.status.as_ref().and_then(|status| status.container_statuses.as_ref()?.first());
        Self {
            // Some runtimes put a scheme in front, such as `docker-pullable://`.
            image_id: container
                .and_then(|container| container.image_id.rsplit("://").next())
                .unwrap_or_default()
                .into(),
            uid: pod.metadata.uid.clone().unwrap_or_default(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default(),
            address: pod.status.as_ref().and_then(|status| status.pod_ip.clone()).unwrap_or_default(),
            phase,
            why: format!("{why:.600}"),
        }
    }

    pub(super) fn gone(self) -> Self {
        Self { phase: Phase::Gone, why: if self.why.is_empty() { DELETED.into() } else { self.why }, ..self }
    }
}

fn classify(pod: &Pod) -> (Phase, String) {
    let Some(status) = &pod.status else { return (Phase::Starting, String::new()) };
    let explain = |reason: &Option<String>, message: &Option<String>| {
        reason.iter().chain(message).map(|text| text.trim()).collect::<Vec<_>>().join(": ")
    };
    let condition = |kind: &str, value: &str| {
        let found =
            status.conditions.iter().flatten().find(|found| found.type_ == kind && found.status == value);
        found.map(|found| explain(&found.reason, &found.message))
    };
    let disruption = || {
        status
            .reason
            .as_ref()
            .map(|_| explain(&status.reason, &status.message))
            .or(condition("DisruptionTarget", "True"))
    };
    if pod.metadata.deletion_timestamp.is_some() {
        return (Phase::Terminating, disruption().unwrap_or(DELETED.into()));
    }
    let [mut init_states, mut main_states] = [&status.init_container_statuses, &status.container_statuses]
        .map(|containers| containers.iter().flatten().filter_map(|container| container.state.as_ref()));
    // Init containers run in turn, so the first that has not succeeded is the one that matters.
    let init = init_states.find(|state| state.terminated.as_ref().is_none_or(|end| end.exit_code != 0));
    let main = main_states.next();
    let failed = init.and_then(|state| state.terminated.as_ref());
    let end = failed.or(main.and_then(|state| state.terminated.as_ref()));
    if end.is_some() || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        let exit =
            end.map(|end| format!("{} (exit code {})", explain(&end.reason, &end.message), end.exit_code));
        return (Phase::Ended, disruption().or(exit).unwrap_or("its pod has ended".into()));
    }
    if main.is_some_and(|state| state.running.is_some()) {
        return (Phase::Running, String::new());
    }
    let Some(waiting) = [init, main].into_iter().find_map(|state| state?.waiting.as_ref()) else {
        return condition("PodScheduled", "False")
            .map_or((Phase::Starting, "it is pending".into()), |why| (Phase::Unscheduled, why));
    };
    let message = waiting.message.as_deref().unwrap_or_default().to_lowercase();
    let phase = match waiting.reason.as_deref().unwrap_or_default() {
        _ if TRANSIENT_ERRORS.iter().any(|words| message.contains(words)) => Phase::Starting,
        reason if NO_IMAGE.contains(&reason) => Phase::NoImage,
        reason if NO_CONTAINER.contains(&reason) => Phase::Ended,
        _ => Phase::Starting,
    };
    (phase, explain(&waiting.reason, &waiting.message))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pull_that_may_yet_succeed_is_waited_for() {
        let phase = |message| {
            let container = json!({"name": "sandbox", "image": "", "imageID": "", "ready": false, "restartCount": 0,
                "state": {"waiting": {"reason": "ErrImagePull", "message": message}}});
            classify(&serde_json::from_value(json!({"status": {"containerStatuses": [container]}})).unwrap())
                .0
        };
        assert_eq!(["pull QPS exceeded", "manifest not found"].map(phase), [Phase::Starting, Phase::NoImage]);
    }

    #[test]
    fn the_kubelets_own_reason_comes_before_the_exit_that_it_caused() {
        let container = json!({"name": "sandbox", "image": "", "imageID": "", "ready": false, "restartCount": 0,
            "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}});
        let classified = |status| classify(&serde_json::from_value(json!({"status": status})).unwrap());
        assert_eq!(
            classified(json!({"phase": "Running", "containerStatuses": [container]})),
            (Phase::Ended, "OOMKilled (exit code 137)".into())
        );
        assert_eq!(
            classified(
                json!({"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory. ", "containerStatuses": [container]})
            ),
            (Phase::Ended, "Evicted: The node was low on memory.".into())
        );
    }
}
