//! The guest goes on answering, whatever the code in its sandbox does.

use std::time::Duration;

use berth_client::{Command, End, ErrorKind, NoticeKind, OutputMode, RunResult, Sandbox};

use crate::support::*;

/// A fork bomb meets this process limit before the memory limit, also where processes are large.
const FEW_PROCESSES: &str = "[templates.default]\npids = 64";

/// Checks that the sandbox works, and that its guest never had to be restarted.
async fn assert_unharmed(service: &Service, sandbox: &Sandbox) {
    assert_eq!(sh(sandbox, "echo ok").await, "ok\n");
    assert_eq!(service.log().matches(": running").count(), 1);
}

#[track_caller]
fn assert_notice(result: &RunResult, kind: NoticeKind, words: &str) {
    let notice = result.outcome.notices.iter().find(|notice| notice.kind == kind);
    assert_has(&notice.unwrap_or_else(|| panic!("{:?} {}", result.outcome, result.text())).message, words);
}

#[tokio::test]
async fn memory_exhaustion_is_named_and_survived() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    let workers =
        "for n in $(seq 8); do python -c 'import time; x = b\"x\" * (48 << 20); time.sleep(2)' & done; wait";
    assert_notice(&run(&sandbox, workers).await, NoticeKind::MemoryLimit, "memory limit of 128 MiB");
    assert_unharmed(&service, &sandbox).await;

    let hog = sandbox.run(Command::argv(["python", "-c", "b'x' * (1 << 30)"])).await.unwrap();
    assert_eq!(hog.outcome.end, End::OutOfMemory);
    // Shared memory that no process holds would otherwise fill the sandbox for good.
    let shared = "python -c \"import ctypes; c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\nwhile True: ctypes.memset(c.shmat(c.shmget(0, 1 << 22, 0o1600), 0, 0), 1, 1 << 22)\"";
    assert_ne!(run(&sandbox, shared).await.exit_code(), Some(0));
    assert_eq!(sh(&sandbox, "python -c 'print(len(b\"x\" * (64 << 20)) >> 20)'").await, "64\n");
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn orphans_are_reaped() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    for _ in 0..200 {
        assert_eq!(sh(&sandbox, "(sleep 0.01 &)").await, "");
    }
    until("nothing is left", async || {
        let all = sh(&sandbox, "ps -e -o state=,comm=").await;
        !all.contains("Z ") && !all.contains("sleep")
    })
    .await;
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn a_fork_bomb_is_killed_at_its_timeout_and_files_work_meanwhile() {
    let service = Service::with(FEW_PROCESSES).await;
    let sandbox = service.sandbox("default").await;
    let bomb = "import os\nwhile True:\n try:\n  if os.fork() == 0: os.setsid()\n except OSError: open('full', 'w').close()";
    let process = sandbox.start(Command::argv(["python", "-c", bomb]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "full").await;
    sandbox.write("meanwhile", "x").await.unwrap();
    let outcome = process.cancel().await.unwrap();
    assert_eq!((outcome.end, outcome.notices[0].kind), (End::Cancelled, NoticeKind::ProcessLimit));

    let timed =
        sandbox.run(Command::argv(["python", "-c", bomb]).timeout(Duration::from_secs(1))).await.unwrap();
    assert_eq!(timed.outcome.end, End::TimedOut);
    assert_eq!(count_processes(&sandbox, "python").await, 0);
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn a_fork_bomb_that_starves_the_guest_is_killed_and_the_others_run_on() {
    let service = Service::with("[templates.crowded]\npids = 512").await;
    let sandbox = service.sandbox("crowded").await;
    sh(&sandbox, "mkfifo gate").await;
    let bystander = sandbox.start(Command::shell("read -r line <>gate"), OutputMode::Detached).await.unwrap();
    let bomb = "import os\nwhile True:\n try: os.fork() or os.setsid()\n except OSError: pass";
    let timed =
        sandbox.run(Command::argv(["python", "-c", bomb]).timeout(Duration::from_secs(1))).await.unwrap();
    assert_eq!(timed.outcome.end, End::TimedOut);
    sh(&sandbox, "echo >gate").await;
    assert_eq!(bystander.wait().await.unwrap().end, End::Exited(0));
    assert_eq!(count_processes(&sandbox, "python").await, 0);
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn a_fork_bomb_in_the_background_gives_way_to_the_next_command() {
    let service = Service::with(FEW_PROCESSES).await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "tail -f /dev/null &").await;
    sh(
        &sandbox,
        "python -c \"import os\nwhile True:\n try: os.fork()\n except OSError: open('full', 'w').close()\" &",
    )
    .await;
    until_exists(&sandbox, "full").await;
    let next = run(&sandbox, "echo ok | cat").await;
    assert_eq!(next.text(), "ok\n");
    assert_notice(&next, NoticeKind::ProcessLimit, "were killed");
    assert_eq!(count_processes(&sandbox, "tail").await, 1);

    run(&sandbox, ":(){ :|:& };:").await;
    until("a command runs again", async || sandbox.run(Command::shell("pkill -9 bash; true")).await.is_ok())
        .await;
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn a_shells_fork_bomb_gives_way_while_it_sleeps_between_its_attempts() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    // The pids of the first pipeline are freed as the script ends, while the bomb waits to try again.
    let bomb = "sleep 6 | cat | cat | cat | cat & sleep 0.2; b() { b | b & }; b; wait";
    for script in ["b() { b | b & }; b; sleep 6", bomb] {
        run(&sandbox, script).await;
        let next = run(&sandbox, "ls / | wc -l").await;
        assert!(next.text().trim().parse::<u32>().is_ok(), "{}", next.text());
        assert_notice(&next, NoticeKind::ProcessLimit, "were killed");
    }
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn a_workspace_that_its_user_has_locked_can_be_unlocked() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    for (lock, stops) in [("chmod -R 644 .", false), ("chmod -R 644 .", true), ("chmod 0 . ~", true)] {
        run(&sandbox, &format!("echo kept > f; {lock}")).await;
        if stops {
            sandbox.stop().await.unwrap();
        }
        assert_eq!(sh(&sandbox, "chmod 755 /workspace ~; cat f").await, "kept\n");
    }
    let private = sandbox.run(Command::shell("true").working_dir("/.berth/private")).await;
    assert_fails(private, ErrorKind::FilePermissionDenied, "working directory");
}

#[tokio::test]
async fn no_signal_or_limit_reaches_the_guest() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let victim = sandbox.start(Command::argv(["sleep", "500"]), OutputMode::Detached).await.unwrap();
    assert_eq!(sh(&sandbox, "kill -9 -1; echo after").await, "after\n");
    assert_eq!(victim.wait().await.unwrap().end, End::Signalled(9));

    // A read makes sure that a thread of the guest has acted as the user.
    sandbox.ls("").await.unwrap();
    let attempts = "for task in /proc/1/task/* /proc/$PPID; do pid=${task##*/}; \
                    kill -TERM $pid && echo signalled; prlimit --pid $pid --nofile=3:3 && echo limited; \
                    renice 19 -p $pid && echo reniced; done 2>/dev/null; true";
    // gVisor lets anyone set a priority, and then ignores it.
    let attempts = if host::is_gvisor() { attempts.replace("renice", "false") } else { attempts.into() };
    assert_eq!(sh(&sandbox, &attempts).await, "");
    assert_unharmed(&service, &sandbox).await;
}

#[tokio::test]
async fn full_shared_memory_fails_writes_and_nothing_else() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    sandbox.write("/dev/shm/old", "whole").await.unwrap();
    assert_has(&run(&sandbox, "cat /dev/zero > /dev/shm/fill").await.text(), "No space left");
    assert_fails(
        sandbox.write("/dev/shm/old", vec![b'x'; 1 << 20]).await,
        ErrorKind::DiskFull,
        "/dev/shm/old",
    );
    assert_fails(
        sandbox.edit("/dev/shm/old", "whole", "half", false).await,
        ErrorKind::DiskFull,
        "/dev/shm/old",
    );
    assert_eq!(sh(&sandbox, "cat /dev/shm/old; ls -A /dev/shm").await, "wholefill\nold\n");
    assert_unharmed(&service, &sandbox).await;
}
