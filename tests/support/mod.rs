//! Real services, real containers, and the means to cut their connections.

pub(crate) mod agents;
pub(crate) mod cli;
pub(crate) mod cluster;
pub(crate) mod disks;
pub(crate) mod engine;
pub(crate) mod host;
pub(crate) mod model;
pub(crate) mod proxy;
pub(crate) mod pty;
pub(crate) mod raw;
pub(crate) mod resolver;
mod service;
pub(crate) mod site;
pub(crate) mod small_disk;
pub(crate) mod stores;

use std::time::{Duration, Instant};

use berth_client::{Command, Error, ErrorKind, RunResult, Sandbox, SandboxState};

pub(crate) use service::{Service, TEMPLATES};

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` holds.
pub(crate) async fn until(what: &str, mut probe: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !probe().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        // Many probes start a program, so a long wait asks less often and leaves the processor to the test.
        let pause = (began.elapsed() / 8).clamp(Duration::from_millis(20), Duration::from_millis(100));
        tokio::time::sleep(pause).await;
    }
}

pub(crate) async fn run(sandbox: &Sandbox, script: &str) -> RunResult {
    sandbox.run(Command::shell(script).timeout(PATIENCE)).await.unwrap()
}

/// The output of a script that must succeed.
pub(crate) async fn sh(sandbox: &Sandbox, script: &str) -> String {
    let result = run(sandbox, script).await;
    assert_eq!(result.exit_code(), Some(0), "{script}: {:?} {}", result.outcome, result.text());
    result.text()
}

pub(crate) async fn until_exists(sandbox: &Sandbox, path: &str) {
    until(&format!("{path} exists"), async || sandbox.stat(path).await.is_ok()).await;
}

pub(crate) async fn state(sandbox: &Sandbox) -> SandboxState {
    sandbox.info().await.unwrap().state
}

pub(crate) async fn until_state(sandbox: &Sandbox, wanted: SandboxState) {
    until(&format!("{} is {wanted}", sandbox.key()), async || state(sandbox).await == wanted).await;
}

/// How many of the sandbox user's processes have exactly this name.
pub(crate) async fn count_processes(sandbox: &Sandbox, name: &str) -> usize {
    run(sandbox, &format!("pgrep -u 1000 -x {name}")).await.text().lines().count()
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_has(&error.to_string(), words);
}

/// Those that succeeded. The rest must have met `kind`.
#[track_caller]
pub(crate) fn admitted<T>(results: Vec<Result<T, Error>>, kind: ErrorKind) -> Vec<T> {
    results
        .into_iter()
        .filter_map(|result| result.inspect_err(|error| assert_eq!(error.kind(), kind, "{error}")).ok())
        .collect()
}

#[track_caller]
pub(crate) fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in: {text}");
}

#[track_caller]
pub(crate) fn assert_told(result: &RunResult, kind: berth_client::NoticeKind, words: &str) {
    let mut notices = result.outcome.notices.iter();
    assert!(
        notices.any(|notice| notice.kind == kind && notice.message.contains(words)),
        "{:?} {}",
        result.outcome,
        result.text()
    );
}

pub(crate) fn sha256(data: &[u8]) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(data))
}

/// A small seeded generator (SplitMix64).
pub(crate) struct Seeded(pub(crate) u64);

impl Seeded {
    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub(crate) fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length + 8);
        while bytes.len() < length {
            bytes.extend_from_slice(&self.next().to_le_bytes());
        }
        bytes.truncate(length);
        bytes
    }
}

/// Prints the names of the sandbox's network devices. gVisor has no `/sys/class/net`.
/// It leaves out `berth0`, which under gVisor leads to the guest and no further.
pub(crate) const NETWORK_DEVICES: &str = "grep -o '[a-z0-9]*:' /proc/net/dev | tr -d : | grep -v berth0";

/// The most memory that a process has ever held, in MiB, from its `/proc/PID/status`. gVisor only says what
/// it holds now.
pub(crate) fn peak_mib(status: &str) -> u64 {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let line = field("VmHWM:").or_else(|| field("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

pub(crate) fn peak_mib_of(pid: u32) -> u64 {
    peak_mib(&std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap())
}
