//! The Python interpreter, and `berth python`.

use std::time::Duration;

use berth_client::{
    Acquire, AuditQuery, Command, End, ErrorKind, Event, NoticeKind, Output, OutputMode, RunResult, Sandbox,
    SandboxState,
};

use crate::support::*;

async fn cell(sandbox: &Sandbox, code: &str) -> RunResult {
    sandbox.run_code(code).await.unwrap()
}

async fn value(sandbox: &Sandbox, code: &str) -> String {
    let result = cell(sandbox, code).await;
    result.value().unwrap_or_else(|| panic!("{result:?}")).into()
}

fn error_name(result: &RunResult) -> &str {
    &result.error.as_ref().unwrap_or_else(|| panic!("{result:?}")).name
}

#[tokio::test]
async fn cells_keep_variables_and_give_results_with_and_without_ipython() {
    let service = Service::start().await;
    let with = service.sandbox("default").await;
    let without = service.client().acquire(Acquire::new("plain").env("PYTHONPATH", "/tmp")).await.unwrap();
    without.write("/tmp/IPython.py", "raise ImportError").await.unwrap();
    for sandbox in [&with, &without] {
        sandbox.write("ast.py", "raise SystemExit('the user has a module of this name')").await.unwrap();
        assert_eq!(cell(sandbox, "import os, sys\nx = 41").await.value(), None);
        let result = cell(sandbox, "print('é'); os.system('echo child >&2')\nx + 1").await;
        assert_eq!((result.stdout(), result.stderr()), ("é\n".into(), "child\n".into()));
        assert_eq!((result.value(), result.exit_code()), (Some("42"), Some(0)));

        let failed = cell(sandbox, "def half(n):\n    return n / 0\nhalf(x)").await;
        assert_eq!((error_name(&failed), failed.exit_code()), ("ZeroDivisionError", Some(1)));
        assert_has(&failed.error.unwrap().traceback, "return n / 0");
        for (code, name) in [("(", "SyntaxError"), ("sys.exit(3)", "SystemExit"), ("input()", "EOFError")] {
            assert_eq!(error_name(&cell(sandbox, code).await), name);
        }

        let code = "import pandas\ntable = pandas.DataFrame({'n': [x]})\ndisplay(table)\ntable.plot()\nNone";
        let [table, plot] = &cell(sandbox, code).await.results[..] else { panic!("a table and a plot") };
        assert_eq!(table.data.as_deref(), Some(r#"{"n":[41]}"#));
        assert_has(table.html.as_ref().unwrap(), "<table");
        assert!(plot.png.as_ref().unwrap().starts_with(b"\x89PNG"));
    }
    assert_eq!(cell(&with, "!echo $((6 * 7))").await.text(), "42\n");
    assert_eq!(error_name(&cell(&without, "!true").await), "SyntaxError");
    assert_fails(service.sandbox("busybox").await.run_code("1").await, ErrorKind::ProgramNotFound, "Python");
}

#[tokio::test]
async fn a_timeout_or_a_cancel_keeps_the_variables() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    cell(&sandbox, "import signal, time; x = 1").await;
    let briefly = |code| Command::python(code).timeout(Duration::from_millis(300));
    for code in ["time.sleep(600)", "while True: pass", "!sleep 600"] {
        let late = sandbox.run(briefly(code)).await.unwrap();
        assert_eq!((late.outcome.end, error_name(&late)), (End::TimedOut, "TimeoutError"), "{code}");
    }
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);

    let code = "print('began'); display(2); time.sleep(600)";
    let process = sandbox.start(Command::python(code), OutputMode::Streamed).await.unwrap();
    let mut events = process.events(0);
    assert_eq!(events.next().await.unwrap(), Event::Output(Output::Stdout("began\n".into())));
    assert!(
        matches!(events.next().await.unwrap(), Event::Result(shown) if shown.text.as_deref() == Some("2"))
    );
    assert_eq!(process.cancel().await.unwrap().end, End::Cancelled);
    assert_eq!(value(&sandbox, "x").await, "1");

    let flood = Command::python("while True: print('x' * 1000)").timeout(Duration::from_secs(2));
    sandbox.start(flood, OutputMode::Streamed).await.unwrap();
    assert_eq!(value(&sandbox, "x").await, "1");

    let deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)";
    let killed = sandbox.run(briefly(deaf)).await.unwrap();
    assert_eq!(killed.outcome.end, End::TimedOut);
    assert_told(&killed, NoticeKind::VariablesLost, "");
    assert_eq!(error_name(&cell(&sandbox, "x").await), "NameError");
}

#[tokio::test]
async fn lost_variables_are_reported_once() {
    let service = Service::start().await;
    let sandbox = service.client().acquire(Acquire::new("ada").memory_bytes(256 << 20)).await.unwrap();
    let is_told =
        |result: &RunResult| result.outcome.notices.iter().any(|told| told.kind == NoticeKind::VariablesLost);
    cell(&sandbox, "x = 1").await;
    sandbox.stop().await.unwrap();
    assert!(is_told(&cell(&sandbox, "y = 2").await));
    assert!(!is_told(&cell(&sandbox, "y").await));
    sandbox.restore(&sandbox.snapshot("").await.unwrap().id).await.unwrap();
    assert!(is_told(&cell(&sandbox, "y = 3").await));

    let greedy = cell(&sandbox, "kept = []\nwhile True: kept.append(b'x' * (4 << 20))").await;
    assert_eq!((greedy.outcome.end, error_name(&greedy)), (End::OutOfMemory, "MemoryError"));
    assert!(is_told(&greedy));
    assert_eq!(error_name(&cell(&sandbox, "y").await), "NameError");

    assert!(sandbox.restart_context("default").await.unwrap());
    assert!(!is_told(&cell(&sandbox, "1").await));
}

#[tokio::test]
async fn a_cell_runs_once_is_audited_and_is_bounded() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    cell(&sandbox, "runs = 0").await;
    let counting = || Command::python("runs += 1; runs").id("once");
    for _ in 0..2 {
        assert_eq!(sandbox.run(counting()).await.unwrap().value(), Some("1"));
    }
    assert_fails(sandbox.run(Command::python("2").id("once")).await, ErrorKind::IdReused, "");
    let audit = service.client().audit(&AuditQuery::new().contains("runs += 1"), 10, None).await.unwrap();
    assert!(audit.records.iter().any(|record| record.id == "once"), "{audit:?}");

    let noisy = cell(&sandbox, "for n in range(1100): print('x' * 10_000); display(n)").await;
    assert!(noisy.dropped_bytes() > 9_000_000 && noisy.results.len() == 1000, "{}", noisy.results.len());
    assert_told(&noisy, NoticeKind::ResultsDropped, "");
    assert_told(&cell(&sandbox, "'x' * (9 << 20)").await, NoticeKind::ResultsDropped, "");

    sandbox.stop().await.unwrap();
    assert_eq!(sandbox.run(counting()).await.unwrap().error, None, "a second run would raise NameError");
}

#[tokio::test]
async fn contexts_are_apart_and_run_at_the_same_time() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sandbox.create_context("other", Some("/tmp")).await.unwrap();
    let waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nown = os.getcwd(); own";
    let (waited, _) = tokio::join!(
        sandbox.run(Command::python_in("other", waiting)),
        cell(&sandbox, "open('/tmp/go', 'w')")
    );
    assert_eq!(waited.unwrap().value(), Some("'/tmp'"));
    assert_eq!(error_name(&cell(&sandbox, "own").await), "NameError");
    assert_fails(sandbox.create_context("other", Some("/")).await, ErrorKind::InvalidArgument, "delete");

    assert!(sandbox.delete_context("other").await.unwrap());
    assert_eq!(
        Vec::from_iter(sandbox.contexts().await.unwrap().into_iter().map(|each| each.name)),
        ["default"]
    );
}

#[tokio::test]
async fn an_idle_interpreter_lets_its_sandbox_pause_and_outlives_the_service() {
    let mut service = Service::with("[templates.default]\npause_after = '1s'").await;
    let sandbox = service.sandbox("default").await;
    cell(&sandbox, "x = 1").await;
    until_state(&sandbox, SandboxState::Paused).await;
    service.restart().await;
    assert_eq!(value(&sandbox, "x").await, "1");
}

#[tokio::test]
async fn berth_python_prints_values_and_saves_plots() {
    let service = Service::start().await;
    let python = async |more: &[&str]| service.berth(&[&["python", "ada"], more].concat()).await;
    assert_eq!(python(&["-c", "x = 41; print('set')"]).await.ok(), "set\n");
    assert_eq!(python(&["-c", "x + 1"]).await.ok(), "42\n");
    let plot = ["--images", "plots", "-c", "from matplotlib import pyplot; _ = pyplot.plot([x])"];
    for name in ["plots/image-1.png", "plots/image-2.png"] {
        assert_has(&python(&plot).await.stderr, name);
        assert!(std::fs::read(service.path(name)).unwrap().starts_with(b"\x89PNG"));
    }
    python(&["--timeout=200ms", "-c", "while True: pass"]).await.assert_fails(124, &["timed out"]);
    assert_has(&python(&["--list"]).await.ok(), "default");
    python(&["--restart"]).await.ok();
    python(&["-c", "x"]).await.assert_fails(1, &["NameError"]);
}
