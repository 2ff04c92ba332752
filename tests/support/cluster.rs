//! The test cluster, seen through `kubectl` and not through Berth.

use std::{path::PathBuf, process::Command};

use serde_json::Value;

pub(crate) const SERVICE_URL: &str = "http://10.96.0.20:7420";
pub(crate) const AGENTS_URL: &str = "http://10.96.0.22:7422";
pub(crate) const API_SERVER: &str = "10.77.0.1:6443";
pub(crate) const SANDBOXES: &str = "--namespace=berth-sandboxes";
const REPLICAS: [&str; 2] = ["--namespace=berth", "--selector=app.kubernetes.io/name=berth"];
const ADVICE: &str = "These tests need the test cluster; run them with scripts/test, or see scripts/cluster";

/// Whether the tests were started by `scripts/cluster run`, and so make pods.
pub(crate) fn is_in_use() -> bool {
    std::env::var_os("BERTH_TEST_CLUSTER").is_some()
}

pub(crate) fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("BERTH_TEST_CLUSTER").expect(ADVICE)).join(name)
}

pub(crate) fn token() -> String {
    std::fs::read_to_string(path("identity/token")).expect(ADVICE).trim().into()
}

/// Never another cluster's, whatever this user's own settings are.
pub(crate) fn command(args: &[&str]) -> Command {
    let mut command = Command::new("kubectl");
    command.arg("--kubeconfig").arg(path("admin.kubeconfig")).args(args);
    command
}

pub(crate) fn kubectl(args: &[&str]) -> String {
    let output = command(args).output().expect(ADVICE);
    assert!(output.status.success(), "kubectl {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Leaves out those that have been deleted.
pub(crate) fn list(args: &[&str]) -> Vec<Value> {
    let mut listed: Value =
        serde_json::from_str(&kubectl(&[&["get", "--output=json"], args].concat())).unwrap();
    let mut items: Vec<Value> = serde_json::from_value(listed["items"].take()).unwrap();
    items.retain(|item| item["metadata"]["deletionTimestamp"].is_null());
    items
}

/// The name and the URL of each replica of the deployed service that is ready.
pub(crate) fn replicas() -> Vec<(String, String)> {
    let ready = list(&[&["pods"], &REPLICAS[..]].concat()).into_iter();
    let ready = ready.filter(|pod| pod["status"]["containerStatuses"][0]["ready"] == true);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    ready
        .map(|pod| (text(&pod["metadata"]["name"]), format!("http://{}:7420", text(&pod["status"]["podIP"]))))
        .collect()
}

pub(crate) fn log() -> String {
    let output = command(&[&["logs", "--tail=-1"], &REPLICAS[..]].concat()).output().expect(ADVICE);
    String::from_utf8_lossy(&output.stdout).into()
}

/// Never panics, since it also runs after a failure.
pub(crate) fn remove_instance(name: &str) {
    let selector = format!("--selector=berth.instance={name}");
    let _ = command(&["delete", "pods,pvc,leases", SANDBOXES, &selector, "--wait=false"]).output();
}

fn container_status(replica: &str, field: &str) -> String {
    let output = format!("--output=jsonpath={{.spec.nodeName}} {{.status.containerStatuses[0].{field}}}");
    kubectl(&["get", "pod", "--namespace=berth", replica, &output])
}

/// SIGKILL, which Kubernetes itself has no way to ask for.
pub(crate) fn kill_replica(name: &str) {
    let status = container_status(name, "containerID");
    let (node, id) = status.split_once(" containerd://").unwrap();
    let mut ctr = Command::new("ctr");
    ctr.arg("--address").arg(path(node).join("containerd.sock"));
    assert!(
        ctr.args(["--namespace=k8s.io", "tasks", "kill", "--signal=KILL", id]).status().unwrap().success()
    );
}

pub(crate) fn restarts(replica: &str) -> u32 {
    container_status(replica, "restartCount").split_once(' ').unwrap().1.parse().unwrap()
}

/// Stands in for a network plugin that enforces a policy: both nodes drop what matches an iptables rule.
pub(crate) struct Firewall(&'static str);

impl Firewall {
    pub(crate) fn against(rule: &'static str) -> Self {
        let firewall = Self(rule);
        assert!(firewall.change("--insert"));
        firewall
    }

    fn change(&self, action: &str) -> bool {
        ["n1", "n2"].map(|node| {
            let mut iptables = Command::new("nsenter");
            iptables.args([
                &format!("--net=/run/netns/berth-{node}"),
                "iptables",
                "--wait",
                action,
                "FORWARD",
            ]);
            iptables
                .args(self.0.split(' '))
                .args(["-j", "DROP"])
                .status()
                .is_ok_and(|status| status.success())
        }) == [true; 2]
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        self.change("--delete");
    }
}
