//! What a command is promised.

use std::time::Duration;

use berth_client::{Acquire, Command, End, ErrorKind, Event, OutputMode};

use crate::support::*;

#[tokio::test]
async fn a_command_ends_when_it_exits_and_its_children_live_on() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let result =
        sandbox.run(Command::shell("sleep 40 & echo up").timeout(Duration::from_secs(5))).await.unwrap();
    assert_eq!((result.text().as_str(), result.outcome.end), ("up\n", End::Exited(0)));
    until("the child runs", async || count_processes(&sandbox, "sleep").await == 1).await;

    // The server logs each request to a pipe whose command has long ended.
    sh(&sandbox, "echo served > page; python3 -m http.server 8000 &").await;
    until("the server listens", async || {
        run(&sandbox, "curl -s 127.0.0.1:8000").await.exit_code() == Some(0)
    })
    .await;
    for _ in 0..3 {
        assert_eq!(sh(&sandbox, "curl -sS 127.0.0.1:8000/page").await, "served\n");
    }
    sh(&sandbox, "(until [ -e go ]; do sleep 0.01; done; head -c 50000000 /dev/zero && touch wrote) &").await;
    sh(&sandbox, "touch go").await;
    until_exists(&sandbox, "wrote").await;
}

#[tokio::test]
async fn a_timeout_kills_every_descendant_and_no_other_command() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let bystander = sandbox.start(Command::argv(["cat"]).open_stdin(), OutputMode::Detached).await.unwrap();
    sh(&sandbox, "setsid tail -f /dev/null &").await;

    let script = "(sleep 600; touch a) & setsid sh -c 'sleep 600; touch b' & echo go; wait";
    let result = sandbox.run(Command::shell(script).timeout(Duration::from_secs(4))).await.unwrap();
    assert_eq!((result.text().as_str(), result.outcome.end), ("go\n", End::TimedOut));
    assert_eq!(result.exit_code(), None);
    // Nothing is left that could ever make the files.
    let listed = sh(&sandbox, "ls; ps -u 1000 -o comm=; true").await;
    let mut names: Vec<_> = listed.split_whitespace().collect();
    names.sort_unstable();
    assert_eq!(names, ["bash", "cat", "ps", "tail"]);
    bystander.stdin().close().await.unwrap();
    assert_eq!(bystander.wait().await.unwrap().end, End::Exited(0));
}

#[tokio::test]
async fn cancel_kills_daemons_keeps_the_output_and_reaches_the_background() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let script = "trap '' TERM INT; (setsid sleep 500 &) ; echo begun; touch begun; sleep 500";
    let process = sandbox.start(Command::shell(script).id("job"), OutputMode::Buffered).await.unwrap();
    until_exists(&sandbox, "begun").await;
    assert_eq!(process.cancel().await.unwrap().end, End::Cancelled);
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);
    assert_eq!(sandbox.run(Command::shell(script).id("job")).await.unwrap().text(), "begun\n");

    sandbox.run(Command::shell("setsid sleep 500 &").id("parent")).await.unwrap();
    until("the child runs", async || count_processes(&sandbox, "sleep").await == 1).await;
    assert_eq!(sandbox.process("parent").cancel().await.unwrap().end, End::Exited(0));
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);

    sandbox.process("overtaken").cancel().await.unwrap();
    let late = sandbox.run(Command::shell("touch ran").id("overtaken")).await.unwrap();
    assert_eq!(late.outcome.end, End::Cancelled);
    assert_fails(sandbox.stat("ran").await, ErrorKind::FileNotFound, "ran");
}

#[tokio::test]
async fn dropping_a_run_cancels_it() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    tokio::select! {
        _ = sandbox.run(Command::shell("sleep 500")) => panic!("it ended by itself"),
        () = until("it runs", async || count_processes(&sandbox, "sleep").await == 1) => {}
    }
    until("it is gone", async || count_processes(&sandbox, "sleep").await == 0).await;
}

#[tokio::test]
async fn each_command_gets_a_fresh_shell_and_a_typed_end() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    assert_eq!(run(&sandbox, "cd /tmp; export X=1; set -eu; false").await.exit_code(), Some(1));
    assert_eq!(
        sh(&sandbox, "echo alive $PWD ${X-unset} ${BASH_VERSION:+bash}; cat").await,
        "alive /workspace unset bash\n"
    );

    let result = run(&sandbox, "printf 12; exit 7").await;
    assert_eq!((result.text().as_str(), result.exit_code()), ("12", Some(7)));
    assert_eq!(run(&sandbox, "exit 137").await.outcome.end, End::Exited(137));
    assert_eq!(run(&sandbox, "kill -KILL $$").await.outcome.end, End::Signalled(9));
    assert_eq!(run(&sandbox, "kill -SEGV $$").await.outcome.end, End::Signalled(11));
    assert_eq!(run(&sandbox, "--version").await.exit_code(), Some(127));

    assert_eq!(sh(&sandbox, "yes | head -1").await, "y\n");
    assert_eq!(
        sandbox.run(Command::argv(["env", "--list-signal-handling", "true"])).await.unwrap().text(),
        ""
    );
    if !host::is_gvisor() {
        // This also covers the signals that the C library keeps for itself.
        let masks = sh(&sandbox, "grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f2 | sort -u").await;
        assert_eq!(masks, "0000000000000000\n");
    }
}

#[tokio::test]
async fn a_script_may_be_longer_than_an_argument() {
    let service = Service::start().await;
    for template in ["default", "busybox"] {
        let sandbox = service.sandbox(template).await;
        let script = format!("wc -c <<'END'\n{}\nEND\n", "x".repeat(300_000));
        assert_eq!(sh(&sandbox, &script).await, "300001\n");
        let longest = format!("#{}\ncat; exit 3", "x".repeat((4 << 20) - 13));
        let result = sandbox.run(Command::shell(longest).input("fed")).await.unwrap();
        assert_eq!((result.text().as_str(), result.exit_code()), ("fed", Some(3)));
    }
}

#[tokio::test]
async fn commands_do_not_wait_for_each_other() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let slow = sandbox.start(Command::shell("sleep 500").id("slow"), OutputMode::Detached).await.unwrap();
    sh(&sandbox, "true").await;
    let listed = sandbox.processes().await.unwrap();
    let seen: Vec<_> = listed
        .iter()
        .map(|process| (process.summary.as_str(), process.outcome.as_ref().map(|outcome| outcome.end)))
        .collect();
    assert_eq!(seen, [("sleep 500", None), ("true", Some(End::Exited(0)))]);

    slow.signal(15).await.unwrap();
    assert_eq!(slow.wait().await.unwrap().end, End::Signalled(15));
    assert_fails(slow.signal(15).await, ErrorKind::ProcessEnded, "has ended");
    assert_fails(sandbox.process("nobody").wait().await, ErrorKind::ProcessNotFound, "nobody");

    let many = (0..40).map(|number| sandbox.run(Command::shell(format!("echo {number}"))));
    for (number, result) in futures_util::future::join_all(many).await.into_iter().enumerate() {
        assert_eq!(result.unwrap().text(), format!("{number}\n"));
    }
}

#[tokio::test]
async fn the_environment_is_the_images_then_the_sandboxs_then_the_calls() {
    let service = Service::start().await;
    assert_eq!(
        sh(&service.sandbox("busybox").await, "echo $FLAVOUR $LAYER $HOME").await,
        "mint template /home/sandbox\n"
    );
    let sandbox = service
        .client()
        .acquire(Acquire::new("own").template("busybox").env("LAYER", "sandbox"))
        .await
        .unwrap();
    sandbox.stop().await.unwrap();
    assert_eq!(sh(&sandbox, "echo $FLAVOUR $FROM_TEMPLATE $LAYER; mkdir sub").await, "mint yes sandbox\n");
    let call = Command::shell("echo \"$LAYER\"; pwd").env("LAYER", "a=b $(c)").working_dir("sub");
    assert_eq!(sandbox.run(call).await.unwrap().text(), "a=b $(c)\n/workspace/sub\n");
}

#[tokio::test]
async fn a_program_that_cannot_start_is_an_error_and_leaves_its_id_free() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let command = || Command::argv(["./tool", "a b", "$HOME"]).id("tool");
    assert_fails(sandbox.run(command()).await, ErrorKind::ProgramNotFound, "./tool");
    sandbox.write("tool", "#!/bin/sh\nprintf '[%s]' \"$@\"").await.unwrap();
    assert_fails(sandbox.run(command()).await, ErrorKind::ProgramNotExecutable, "./tool");
    sh(&sandbox, "chmod +x tool").await;
    assert_eq!(sandbox.run(command()).await.unwrap().text(), "[a b][$HOME]");
    assert_fails(
        sandbox.run(Command::shell("true").working_dir("nowhere")).await,
        ErrorKind::FileNotFound,
        "/workspace/nowhere",
    );
}

#[tokio::test]
async fn stdin_takes_each_byte_once() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let process = sandbox
        .start(Command::shell("cat /dev/stdin > got").open_stdin(), OutputMode::Detached)
        .await
        .unwrap();
    let data = Seeded(1).bytes(5 << 20);
    process.stdin().write(data[..3 << 20].to_vec()).await.unwrap();
    // A second writer starts again from the first byte, as a retry would.
    let mut again = process.stdin();
    again.write(data.clone()).await.unwrap();
    again.close().await.unwrap();
    assert!(
        matches!(process.events(0).next().await.unwrap(), Event::Ended(outcome) if outcome.end == End::Exited(0))
    );
    assert!(sandbox.download("got").await.unwrap().bytes().await.unwrap() == data);

    let deaf = sandbox
        .start(Command::shell("sleep 500 <&0 & head -c 1").open_stdin(), OutputMode::Detached)
        .await
        .unwrap();
    assert_fails(deaf.stdin().write(data).await, ErrorKind::StdinClosed, "no more input");
}

#[tokio::test]
async fn a_plain_command_cannot_tell_that_no_shell_ran() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let programs = "mkdir -p ~/.local/bin sub; ln -s sub link; cd ~/.local/bin; \
        echo 'echo $BASH_VERSION' > bare; printf '#!/bin/sh\\necho $0 $1 $_' > script; echo '#!/nothing' > broken; \
        chmod +x *; touch locked; mkdir folder; echo 'echo sourced' > /workspace/rc";
    sh(&sandbox, programs).await;
    let scripts = [
        "env",
        "/usr/bin/env",
        "true",
        "false",
        "ls /proc/self/fd",
        "cat /proc/self/cmdline",
        "grep -E Sig.gn /proc/self/status",
        "script a=b",
        "bare",
        "broken",
        "locked",
        "folder",
        "nothing",
        "./sub",
        "-x",
    ];
    let variables =
        [("OWN", "1"), ("BASH_ENV", "/workspace/rc"), ("SHLVL", "4"), ("LC_ALL", "xx"), ("PS1", "a")];
    let mut cases = Vec::from_iter(scripts.map(|script| (script, variables[0], "")));
    cases.extend(variables.map(|variable| ("env", variable, "link")));
    for (script, (name, value), folder) in cases {
        let outcome = async |command: Command| {
            let result =
                sandbox.run(command.env(name, value).working_dir(folder).merge_stderr()).await.unwrap();
            // Bash passes the variables on in an order of its own.
            let mut lines = Vec::from_iter(result.text().lines().map(String::from));
            lines.sort();
            (lines, result.outcome.end)
        };
        let in_bash = outcome(Command::argv(["/usr/bin/bash", "-c", "--", script])).await;
        assert_eq!(outcome(Command::shell(script)).await, in_bash, "{script} with {name}");
    }
    assert_eq!(sh(&sandbox, "env").await.lines().last(), Some("_=/usr/bin/env"));
}

#[tokio::test]
async fn the_images_static_bash_is_bash_to_a_script() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let program = "grep -m 1 -o '/.*' /proc/$$/maps; true";
    assert_eq!(sh(&sandbox, program).await, "/usr/libexec/berth/bash\n");
    let preloading = sandbox.run(Command::shell(program).env("LD_PRELOAD", "libm.so.6")).await.unwrap();
    assert_eq!(preloading.text(), "/usr/bin/bash\n");

    // The child that becomes the shell shares its supervisor's memory, but must not share its score.
    let scores = sh(&sandbox, "cat /proc/{1,$PPID,$$}/oom_score_adj").await;
    assert!(
        matches!(Vec::from_iter(scores.lines())[..], [guest, parent, "1000"] if guest == parent),
        "{scores}"
    );

    let probe = "exec 2>&1; echo $0 $BASH $BASH_VERSION ~ ~root; ps -o comm= $$; x=漢é; echo ${#x} ${x^^}; \
        shopt; set -o; enable -a; trap; env --list-signal-handling echo none; ls /proc/self/fd; nothing; true";
    let ordinary = sandbox.run(Command::argv(["/usr/bin/bash", "-c", probe])).await.unwrap();
    assert_eq!(sh(&sandbox, probe).await, ordinary.text());
    assert_has(&ordinary.text(), "\nnone\n0\n1\n2\n3\n/usr/bin/bash: line 1");
}
