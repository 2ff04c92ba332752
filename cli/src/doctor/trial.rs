//! Starts a sandbox and runs into each of its limits. The limits are lowered first, and each script stops by
//! itself, so a host that enforces nothing comes to no harm. The scripts need only `sh` and `sleep`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berth_client::{
    Acquire, Client, Command, ErrorKind, Isolation, Limits, NoticeKind, Outcome, OutputMode, ProcessLimit,
    Sandbox, Template,
};
use bytesize::ByteSize;
use sandbox_svc::Verdict;

use super::Report;

const MEMORY_BYTES: u64 = 64 << 20;
const PIDS: u32 = 32;
const DISK_BYTES: u64 = 8 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
/// If the doctor is killed, a service that lives on removes the sandbox after this long.
const ABANDON_AFTER: Duration = Duration::from_secs(60);
const CGROUP_REMEDY: &str = "check the host's cgroup controllers and the template's runtime";

pub(super) async fn try_template(
    client: &Client,
    template: &Template,
    subject: &str,
    report: &mut Report,
) -> Result<()> {
    let interrupted = report.interrupted.clone();
    if interrupted.is_cancelled() {
        return Ok(());
    }
    let acquire = Acquire::new(format!("doctor-{}", uuid::Uuid::new_v4().simple()))
        .template(&template.name)
        .memory_bytes(template.limits.memory_bytes.min(MEMORY_BYTES))
        .pids(template.limits.pids.min(PIDS))
        .disk_bytes(DISK_BYTES)
        .abandon_after(ABANDON_AFTER);
    let sandbox = match client.acquire(acquire).await {
        Ok(sandbox) => sandbox,
        // These say nothing about the template.
        Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::QuotaExceeded) => {
            return report.add(Verdict::Warning, format!("{subject}: no sandbox was tried: {error}"));
        }
        Err(error) => return report.add(Verdict::Broken, format!("{subject}: no sandbox starts: {error}")),
    };
    let checked = interrupted.run_until_cancelled(check_all(&sandbox, template, subject, report)).await;
    if let Err(error) = sandbox.destroy().await {
        report.add(
            Verdict::Broken,
            format!("{subject}: the sandbox {} was not removed: {error}", sandbox.key()),
        )?;
    }
    checked.unwrap_or(Ok(()))
}

async fn check_all(sandbox: &Sandbox, template: &Template, subject: &str, report: &mut Report) -> Result<()> {
    let mut add = |what: &str, result: Result<String>| match result {
        Ok(found) => report.add(Verdict::Fine, format!("{subject}: {found}")),
        Err(error) => report.add(Verdict::Broken, format!("{subject}: {what}: {error}")),
    };
    let info = sandbox.info().await?;
    add("the kernel", kernel(sandbox, info.isolation).await)?;
    add("the network", network(sandbox, template).await)?;
    let runs = command_and_file(sandbox).await;
    let has_shell = runs.is_ok();
    add("a command and a file", runs)?;
    if has_shell {
        add("the memory limit", memory(sandbox, info.limits).await)?;
        add("the process limit", processes(sandbox, info.limits).await)?;
        add("the disk limit", disk(sandbox, info.limits).await)?;
    }
    Ok(())
}

async fn read(sandbox: &Sandbox, path: &str) -> Result<String> {
    let bytes = sandbox.download(path).await?.bytes().await?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The service has already refused a sandbox whose kernel is not the one that its template asks for.
async fn kernel(sandbox: &Sandbox, isolation: Isolation) -> Result<String> {
    let version = read(sandbox, "/proc/version").await?;
    let release = version.split(' ').nth(2).unwrap_or_default();
    Ok(match isolation {
        Isolation::Gvisor => "the sandbox has gVisor's kernel".into(),
        Isolation::Vm => format!("the sandbox has a kernel of its own (Linux {release})"),
        _ => format!("the sandbox shares the host's kernel (Linux {release}); gVisor would give it its own"),
    })
}

/// Reads the routing tables, so that the check itself sends nothing anywhere.
async fn network(sandbox: &Sandbox, template: &Template) -> Result<String> {
    if template.process_limit == ProcessLimit::Node {
        return Ok("the network is left to the NetworkPolicy, which the service tests when it starts".into());
    }
    let ipv4 = read(sandbox, "/proc/net/route").await?;
    // A kernel without IPv6 lacks this file.
    let ipv6 = read(sandbox, "/proc/net/ipv6_route").await.unwrap_or_default();
    if let Some(device) = routed_device(&ipv4, &ipv6) {
        bail!(
            "the sandbox has a route through {device}; check that the engine and its runtime honour `--network none`"
        );
    }
    Ok("the network is closed: there is no route out of the sandbox".into())
}

/// Returns a device other than loopback that one of the two routing tables names.
fn routed_device<'a>(ipv4: &'a str, ipv6: &'a str) -> Option<&'a str> {
    let of_ipv4 = ipv4.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let of_ipv6 = ipv6.lines().filter_map(|line| line.split_whitespace().last());
    of_ipv4.chain(of_ipv6).find(|&device| device != "lo")
}

async fn command_and_file(sandbox: &Sandbox) -> Result<String> {
    sandbox.write("in", "ping\n").await?;
    let result =
        sandbox.run(Command::shell("read -r word <in; echo \"$word pong\" >out").timeout(TIMEOUT)).await?;
    ensure!(
        result.exit_code() == Some(0),
        "the command failed ({:?}): {}",
        result.outcome.end,
        result.text()
    );
    let answer = read(sandbox, "out").await?;
    ensure!(answer == "ping pong\n", "the command wrote {answer:?}; check the image's shell");
    Ok("a command runs, and reads and writes files".into())
}

/// Returns a script that makes `$text` at least this long.
fn grow_text(bytes: u64) -> String {
    let doublings = bytes.next_power_of_two().ilog2();
    format!("text=x; n=0; while [ $n -lt {doublings} ]; do text=$text$text; n=$((n + 1)); done")
}

fn has_notice(outcome: &Outcome, kind: NoticeKind) -> bool {
    outcome.notices.iter().any(|notice| notice.kind == kind)
}

async fn memory(sandbox: &Sandbox, limits: Limits) -> Result<String> {
    let limit = ByteSize(limits.memory_bytes);
    let script = format!("{}; sleep 2", grow_text(2 * limits.memory_bytes));
    let result = sandbox.run(Command::shell(script).timeout(TIMEOUT)).await?;
    let was_killed = has_notice(&result.outcome, NoticeKind::MemoryLimit) && result.exit_code() != Some(0);
    ensure!(was_killed, "a command was not killed past {limit} ({:?}); {CGROUP_REMEDY}", result.outcome.end);
    Ok(format!("a command is killed at the memory limit (tried at {limit})"))
}

async fn processes(sandbox: &Sandbox, limits: Limits) -> Result<String> {
    let limit = limits.pids;
    let count = 2 * limit;
    let script =
        format!("n=0; while [ $n -lt {count} ]; do sleep 60 & n=$((n + 1)); done; sleep 2; echo started");
    let process = sandbox.start(Command::shell(script).timeout(TIMEOUT), OutputMode::Detached).await?;
    // The first output is a complaint or the last line. bash would go on trying for half a minute.
    process.events(0).next().await?;
    let outcome = process.cancel().await?;
    ensure!(
        has_notice(&outcome, NoticeKind::ProcessLimit),
        "nothing stopped a command that started {count} processes under a limit of {limit}; \
         check that the image has `sleep`, and {CGROUP_REMEDY}"
    );
    Ok(format!("a command is held to the process limit (tried at {limit})"))
}

async fn disk(sandbox: &Sandbox, limits: Limits) -> Result<String> {
    let limit = ByteSize(limits.disk_bytes);
    let count = 4 * (limits.disk_bytes >> 20);
    let script = format!(
        "{}; n=0; while [ $n -lt {count} ]; do echo \"$text\" >>big || exit; n=$((n + 1)); done",
        grow_text(1 << 20)
    );
    let result = sandbox.run(Command::shell(script).timeout(TIMEOUT)).await?;
    let was_stopped = has_notice(&result.outcome, NoticeKind::DiskLimit) && result.exit_code() != Some(0);
    ensure!(
        was_stopped,
        "a command wrote {count} MiB under a limit of {limit}; check the template's runtime"
    );
    Ok(format!("a write fails at the disk limit (tried at {limit})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_through_any_device_but_loopback_is_found() {
        let header = "Iface\tDestination\tGateway\n";
        let closed = format!("{header}lo\t0000007F\t00000000\n");
        assert_eq!(routed_device(&closed, "0000 80 0000 00 lo\n"), None);
        assert_eq!(routed_device(&format!("{header}eth0\t00000000\t010011AC\n"), ""), Some("eth0"));
        assert_eq!(routed_device(header, "fe80 40 0000 00 tap0\n"), Some("tap0"));
    }
}
