//! What only gVisor needs. These run on the engine of `scripts/engine`, through `scripts/test-gvisor`.

use std::time::Duration;

use berth_client::{Acquire, Cause, Command, End, ErrorKind, Isolation, NoticeKind, OutputMode, RunResult};

use crate::support::{engine::*, *};

fn memory_notice(result: &RunResult) -> &str {
    let notice = result.outcome.notices.iter().find(|notice| notice.kind == NoticeKind::MemoryLimit);
    &notice.unwrap_or_else(|| panic!("{:?} {:.500}", result.outcome, result.text())).message
}

#[tokio::test]
async fn a_runtime_that_is_ignored_is_refused_with_the_cause() {
    let config = format!("[templates.ignored]\nimage = '{BUSYBOX}'\nruntime = 'runsc-ignored'\nwarm = 1");
    let mut service = Service::with(&config).await;
    let report = service.berth(&["doctor", "--config", "berth.toml"]).await;
    assert_eq!(report.code, 1);
    let cause = "started on the host's kernel";
    let acquired = service.client().acquire(Acquire::new("ada").template("ignored")).await;
    assert_fails(acquired, ErrorKind::SandboxFailed, cause);
    let line = report.stdout.lines().find(|line| line.starts_with("FAIL  template ignored"));
    assert_has(line.unwrap_or(&report.stdout), cause);
    service.assert_leaves_nothing().await;
}

#[tokio::test]
async fn a_running_sandbox_is_restarted_only_when_its_template_demands_gvisor() {
    let config = |runtime: &str| format!("[templates.default]\nimage = '{BUSYBOX}'\n{runtime}");
    let mut service = Service::with(&config("runtime = 'runc'")).await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "kept").await.unwrap();
    for (runtime, isolation, starts) in
        [("", Isolation::Container, 1), ("runtime = 'runsc'", Isolation::Gvisor, 2)]
    {
        service.configure(&config(runtime));
        service.restart().await;
        assert_eq!(sh(&sandbox, "cat f").await, "kept");
        let info = sandbox.info().await.unwrap();
        assert_eq!((info.isolation, info.starts), (isolation, starts));
    }
    assert_eq!(sandbox.info().await.unwrap().last_stop.unwrap().1, Cause::TemplateChanged);

    // A sandbox that exists is held to its template too.
    sandbox.stop().await.unwrap();
    service.configure(&config("runtime = 'runsc-ignored'"));
    service.restart().await;
    assert_fails(sandbox.run(Command::shell("true")).await, ErrorKind::SandboxFailed, "was ignored");
    assert_eq!(service.made.running(), [""; 0]);
}

#[tokio::test]
async fn hogs_and_bombs_end_their_command_and_never_the_sandbox() {
    let service = Service::with("[templates.default]\nmemory = '256MiB'\ncpus = 2").await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "mkfifo gate").await;
    let bystander = sandbox.start(Command::shell("read -r line <>gate"), OutputMode::Detached).await.unwrap();
    let at_once = "import os\nr, w = os.pipe()\nfor _ in range(24):\n \
        if os.fork() == 0: os.close(w); os.read(r, 1); b'x' * (1 << 30); os._exit(0)\n\
        os.close(w)\nfor _ in range(24): os.wait()";
    let bomb = "import os\nwhile True:\n try: os.fork()\n except OSError: pass";
    let threads =
        "import threading\nfor _ in range(16): threading.Thread(target=lambda: b'x' * (1 << 30)).start()";
    for program in [at_once, bomb, threads] {
        let result = sandbox
            .run(Command::argv(["python", "-c", program]).timeout(Duration::from_secs(30)))
            .await
            .unwrap();
        assert_has(memory_notice(&result), "memory limit of 256 MiB, and Berth killed");
        assert_eq!(count_processes(&sandbox, "python").await, 0);
    }
    sh(&sandbox, "echo >gate").await;
    assert_eq!(bystander.wait().await.unwrap().end, End::Exited(0));
    assert_eq!(sandbox.info().await.unwrap().starts, 1);
}

#[tokio::test]
async fn a_mapped_file_does_not_count_as_memory() {
    let service = Service::start().await;
    let small = Acquire::new("small").memory_bytes(64 << 20);
    let read = "import mmap, time\nf = open('big', 'wb+'); [f.write(b'x' * (1 << 20)) for _ in range(160)]; f.flush()\n\
        m = mmap.mmap(f.fileno(), 0); print(m.find(b'y')); time.sleep(0.5)";
    let sandbox = service.client().acquire(small).await.unwrap();
    let result = sandbox.run(Command::argv(["python", "-c", read])).await.unwrap();
    assert_eq!((result.text().as_str(), &result.outcome.notices[..]), ("-1\n", &[][..]));
}

#[tokio::test]
async fn when_the_host_ends_gvisor_for_memory_the_result_says_so_and_the_files_stay() {
    let service = Service::with("[templates.default]\nmemory = '64MiB'\npids = 16").await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "kept").await.unwrap();
    // What waits in a pipe is in gVisor's own memory, where the guest cannot see it. This is at most 1 GiB.
    let hog = "import fcntl, os, time\nfor _ in range(1024):\n \
        r, w = os.pipe(); fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 1 << 20); os.write(w, b'x' * (1 << 20))\ntime.sleep(20)";
    let result = sandbox.run(Command::argv(["python", "-c", hog]).timeout(PATIENCE)).await.unwrap();
    assert_eq!(result.outcome.end, End::Lost, "{:?}", result.outcome);
    assert_has(memory_notice(&result), "its host ended it");
    assert_has(&sandbox.info().await.unwrap().stop_detail.unwrap(), "lack of memory");
    assert_eq!(sh(&sandbox, "cat f").await, "kept");
}
