//! Output is exact bytes, in bounded memory, in every mode.

use berth_client::{Capture, Command, End, Event, Events, NoticeKind, Outcome, Output, OutputMode};

use crate::support::*;

async fn collect(mut events: Events) -> (Vec<Output>, Outcome) {
    let mut output = Vec::new();
    loop {
        match events.next().await.unwrap() {
            Event::Output(piece) => output.push(piece),
            Event::Ended(outcome) => return (output, outcome),
            other => panic!("{other:?}"),
        }
    }
}

fn stdout(output: &[Output]) -> Vec<u8> {
    let data = output.iter().map(|piece| match piece {
        Output::Stdout(data) => data.clone(),
        other => panic!("{other:?}"),
    });
    data.collect::<Vec<_>>().concat()
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[tokio::test]
async fn bytes_arrive_exact_streamed_or_not() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let split = r"printf '\346\274'; sleep 0.3; printf '\242'";
    assert_eq!(sh(&sandbox, split).await, "漢");
    let process = sandbox.start(Command::shell(split), OutputMode::Streamed).await.unwrap();
    assert_eq!(stdout(&collect(process.events(0)).await.0), "漢".as_bytes());
    assert_eq!(stdout(&collect(process.events(2)).await.0), [0o242]);
    assert_eq!(run(&sandbox, r"printf 'p\000q'").await.stdout(), b"p\0q");
}

#[tokio::test]
async fn stdout_and_stderr_are_told_apart_in_order_of_arrival() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    for _ in 0..20 {
        let result = run(&sandbox, "echo first >&2; echo second").await;
        assert_eq!(result.output, [Output::Stderr("first\n".into()), Output::Stdout("second\n".into())]);
    }
    let alternating = "for n in $(seq 1 2 1999); do echo $n; echo $((n + 1)) >&2; done";
    let merged = sandbox.run(Command::shell(alternating).merge_stderr()).await.unwrap();
    assert_eq!(merged.output, [Output::Stdout(numbers(2000).into())]);
}

#[tokio::test]
async fn a_flood_is_capped_and_marked_and_memory_stays_flat() {
    let service = Service::alone().await;
    let sandbox = service.sandbox("small").await;
    let before = peak_mib_of(service.pid());
    let flood = host::bulk(700_000_000) as u64;
    let result = run(&sandbox, &format!("printf head; head -c {flood} /dev/zero; printf tail; exit 5")).await;
    assert_eq!((result.exit_code(), result.outcome.output_bytes), (Some(5), flood + 8));
    let [Output::Stdout(head), Output::Gap(gap), Output::Stdout(tail)] = &result.output[..] else {
        panic!("{} pieces", result.output.len())
    };
    assert_eq!((head.len(), *gap, tail.len()), (512 << 10, flood + 8 - (1 << 20), 512 << 10));
    assert!(head.starts_with(b"head") && tail.ends_with(b"tail"));
    assert!(peak_mib(&sh(&sandbox, "cat /proc/1/status").await) < 24);
    assert!(peak_mib_of(service.pid()) < before + 24);

    let five = (0..5).map(|_| run(&sandbox, "head -c 512000 /dev/zero"));
    for result in futures_util::future::join_all(five).await {
        assert_eq!((result.stdout().len(), result.dropped_bytes()), (512_000, 0));
    }
}

#[tokio::test]
async fn a_streamed_command_is_held_until_its_reader_takes_the_output() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let command = Command::shell("seq 300000; touch done").max_output_bytes(4096);
    let process = sandbox.start(command, OutputMode::Streamed).await.unwrap();
    let mut onlooker = process.watch(0);
    while onlooker.offset() < 4096 {
        onlooker.next().await.unwrap();
    }
    until("it blocks on its pipe", async || sh(&sandbox, "ps -C seq -o state=").await == "S\n").await;
    assert_eq!((onlooker.offset(), sh(&sandbox, "ls").await.as_str()), (4096, ""));

    let (output, outcome) = collect(process.events(0)).await;
    assert!(stdout(&output) == numbers(300_000).as_bytes());
    assert_eq!(outcome.end, End::Exited(0));
}

#[tokio::test]
async fn a_detached_command_keeps_its_newest_output_and_names_the_gap() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let process = sandbox
        .start(Command::shell("seq 100000").max_output_bytes(1000), OutputMode::Detached)
        .await
        .unwrap();
    process.wait().await.unwrap();
    let (all, (output, _)) = (numbers(100_000), collect(process.events(10)).await);
    assert_eq!(output[0], Output::Gap(all.len() as u64 - 1010));
    assert_eq!(stdout(&output[1..]), &all.as_bytes()[all.len() - 1000..]);
}

#[tokio::test]
async fn captured_output_goes_to_a_file_and_the_call_returns_a_preview() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let capture = async |script: &str, capture| {
        sandbox.run(Command::shell(script).max_output_bytes(100).capture(capture)).await.unwrap()
    };
    let path = "/large_tool_results/new/out";

    let small = capture("echo little", Capture::to(path).above(100)).await;
    assert_eq!((small.text().as_str(), small.outcome.captured), ("little\n", None));
    assert!(sandbox.stat(path).await.is_err());

    let large = capture("seq 500000; exit 4", Capture::to(path).above(100)).await;
    assert_eq!((large.exit_code(), large.stdout().len()), (Some(4), 100));
    assert_eq!(large.outcome.captured.unwrap().size, large.outcome.output_bytes);
    assert!(sandbox.download(path).await.unwrap().bytes().await.unwrap() == numbers(500_000).as_bytes());

    assert_eq!(capture("seq 500000", Capture::to(path).at_most(6)).await.outcome.captured.unwrap().size, 6);
    assert_eq!(sh(&sandbox, &format!("cat {path}")).await, "1\n2\n3\n");

    let unwritable = capture("echo kept", Capture::to("/etc/out")).await;
    assert_eq!(
        (unwritable.text().as_str(), unwritable.outcome.notices[0].kind),
        ("kept\n", NoticeKind::CaptureFailed)
    );
}
