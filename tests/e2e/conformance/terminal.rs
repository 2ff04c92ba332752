//! Commands with a terminal, and `berth shell`.

use berth_client::{Command, ErrorKind};

use crate::support::{pty::Terminal, *};

#[tokio::test]
async fn a_command_can_have_a_terminal() {
    let service = Service::start().await;
    for template in ["default", "busybox"] {
        let sandbox = service.sandbox(template).await;
        // The gVisor of Debian 13 has no /dev/tty.
        let terminal = if host::is_gvisor() { "/dev/stdout" } else { "/dev/tty" };
        let script = Command::shell(format!(
            "stty size; echo own > {terminal}; echo wrong >&2; seq 20000 | tail -n 20000; exit 3"
        ));
        let result = sandbox.run(script.terminal(11, 22)).await.unwrap();
        assert!(
            result.text().starts_with("11 22\r\nown\r\nwrong\r\n1\r\n")
                && result.text().ends_with("\n20000\r\n"),
            "{:.200}",
            result.text()
        );
        assert_eq!(result.exit_code(), Some(3));
        assert_fails(
            sandbox.run(Command::shell("true").terminal(0, 1)).await,
            ErrorKind::InvalidArgument,
            "rows",
        );
    }
    service.berth(&["shell", "default"]).await.assert_fails(1, &["terminal", "berth exec"]);
}

#[tokio::test]
async fn a_shell_resizes_interrupts_detaches_and_reattaches() {
    let mut service = Service::start().await;
    let mut terminal = Terminal::spawn(service.command(&["shell", "ada"]));
    terminal.expect("$ ").await;
    let sandbox = service.client().get("ada").await.unwrap();
    terminal.send("FRUIT=plum; stty size\r").await;
    terminal.expect("24 200").await;
    terminal.send("until [ \"$(stty size)\" = '40 120' ]; do sleep .02; done; echo $((6*7))\r").await;
    terminal.resize(40, 120);
    terminal.expect("42\r\n").await;

    terminal.send("sleep 600\r").await;
    until("it sleeps", async || count_processes(&sandbox, "sleep").await == 1).await;
    terminal.send("\x03").await;
    until("it is interrupted", async || count_processes(&sandbox, "sleep").await == 0).await;
    terminal.send("echo status $?\r").await;
    terminal.expect("status 130").await;
    terminal.send("\x1d").await;
    terminal.expect("detached").await;
    assert_eq!(terminal.wait().await, 0);

    let mut terminal = Terminal::spawn(service.command(&["shell", "ada"]));
    terminal.expect("status 130").await;
    service.restart().await;
    // Keys typed during an outage can be lost.
    until("it takes keys again", async || {
        terminal.send("echo $FRUIT > fruit\r").await;
        run(&sandbox, "cat fruit").await.text() == "plum\n"
    })
    .await;
    terminal.send("exit 7\r").await;
    assert_eq!(terminal.wait().await, 7);
}

#[tokio::test]
async fn each_name_has_its_own_shell_which_ends_at_its_timeout() {
    let service = Service::start().await;
    let mut lasting = Terminal::spawn(service.command(&["shell", "ada", "--name", "a/b"]));
    lasting.expect("$ ").await;
    assert_eq!(
        Terminal::spawn(service.command(&["shell", "ada", "--name", "a", "--timeout", "1s"])).wait().await,
        124
    );
    lasting.send("exit 7\r").await;
    assert_eq!(lasting.wait().await, 7);
}
