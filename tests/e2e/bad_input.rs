//! Each mistake gets an error that names its cause and its remedy.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use berth_client::{Acquire, Command, ErrorKind, Grep};

use crate::support::{cli::*, *};

#[tokio::test]
async fn a_wrong_config_names_its_file_line_and_key_and_a_windows_one_works() {
    let mut service = Service::on_sqlite("[templates.default]\nmemory = \"plenty\"\n");
    finish(&mut service.serve_command())
        .await
        .assert_fails(1, &["berth.toml", "line 3", "templates.default.memory", "512MiB"]);
    assert_has(
        &service.berth(&["doctor", "--config", "berth.toml"]).await.stdout,
        "FAIL  berth.toml, line 3",
    );

    let config = fs::read_to_string(service.path("berth.toml")).unwrap().replace("plenty", "300MiB");
    fs::write(service.path("berth.toml"), format!("\u{feff}{}", config.replace('\n', "\r\n"))).unwrap();
    service.launch().await;
    assert_eq!(service.client().templates().await.unwrap()[0].limits.memory_bytes, 300 << 20);
    assert_eq!(service.path("data/token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    finish(&mut service.serve_command()).await.assert_fails(1, &["another Berth service", "--data-dir"]);
}

#[tokio::test]
async fn without_docker_every_way_in_says_so() {
    let home = tempfile::tempdir().unwrap();
    let without = async |args| {
        finish(
            berth_in(home.path(), args)
                .env("DOCKER_HOST", format!("unix://{}/none.sock", home.path().display())),
        )
        .await
    };
    let remedy = ["cannot reach Docker", "none.sock", "start Docker"];
    without(&["run", "--", "true"]).await.assert_fails(125, &remedy);
    without(&["exec", "ada", "--", "true"]).await.assert_fails(125, &remedy);
    without(&["serve", "--listen", "127.0.0.1:0"]).await.assert_fails(1, &remedy);
    let doctor = without(&["doctor"]).await;
    assert_eq!(doctor.code, 1);
    assert_has(&doctor.stdout, "FAIL  cannot reach Docker");
}

#[tokio::test]
async fn a_wrong_image_template_key_token_or_address_names_the_remedy() {
    let mut service = Service::start().await;
    let exec = async |key: &str, template: &str| {
        service.berth(&["exec", key, "--template", template, "--", "true"]).await
    };
    exec("ada", "missing").await.assert_fails(125, &["berth-test-no-such-image", "docker pull"]);
    exec("ada", "nosuch").await.assert_fails(125, &["nosuch", "busybox, default"]);
    exec("", "default").await.assert_fails(125, &["is empty", "256 bytes"]);
    exec(&"k".repeat(257), "default").await.assert_fails(125, &["257 bytes", "256 bytes"]);
    service.berth(&["exec", "ada", "--timeout", "soon", "--", "true"]).await.assert_fails(125, &["30s"]);
    service.berth(&["rm", "nobody"]).await.assert_fails(1, &["nobody", "berth ls"]);
    assert_has(&service.berth(&["doctor", "--quick"]).await.stdout, "FAIL  its template missing");

    finish(service.command(&["ls"]).env("BERTH_TOKEN", "wrong"))
        .await
        .assert_fails(1, &["does not accept", "BERTH_TOKEN"]);
    finish(service.command(&["ls"]).env_remove("BERTH_TOKEN"))
        .await
        .assert_fails(1, &["no token", "BERTH_TOKEN"]);
    finish(service.command(&["ls"]).env("BERTH_URL", service.address())).await.assert_fails(1, &["http://"]);
    assert_eq!(service.berth(&["ls", "--json"]).await.ok(), "[]\n");
    assert_eq!((service.made.containers(), service.made.sandbox_volumes()), (vec![], vec![]));
    service.kill();
    service.berth(&["ls"]).await.assert_fails(1, &["no Berth service answers", "berth serve"]);
}

#[tokio::test]
async fn a_request_over_a_limit_is_refused_and_the_sandbox_goes_on() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    let over = |bytes: usize| "x".repeat(bytes + 1);
    let too_large = [
        (Command::shell(over(4 << 20)), "upload it"),
        (Command::argv(["echo".into(), over(131_071)]), "131071"),
        (Command::argv(vec![over(100_000); 14]), "1310720"),
        (Command::shell("true").env("A", over(131_071)), "in a file"),
        (Command::shell("true").input(over(4 << 20)), "stream its input"),
        (Command::shell("true").max_output_bytes((8 << 20) + 1), "capture"),
        (Command::shell("true").id(over(128)), "shorter"),
    ];
    for (command, remedy) in too_large {
        assert_fails(sandbox.run(command).await, ErrorKind::TooLarge, remedy);
    }
    let invalid = [
        Command::shell("a\0b"),
        Command::argv([""; 0]),
        Command::shell("true").env("A=", ""),
        Command::shell("true").timeout(Duration::ZERO),
    ];
    for command in invalid {
        assert_fails(sandbox.run(command).await, ErrorKind::InvalidArgument, "");
    }
    assert_fails(sandbox.write("f", over(16 << 20)).await, ErrorKind::TooLarge, "upload");
    assert_fails(sandbox.write("f", over(40 << 20)).await, ErrorKind::TooLarge, "upload");
    assert_fails(sandbox.grep(Grep::new(over(4096))).await, ErrorKind::TooLarge, "shorter");
    assert_fails(sandbox.read(&over(4096), 0, 1).await, ErrorKind::InvalidPath, "4096");
    assert_fails(sandbox.delete("").await, ErrorKind::InvalidPath, "empty");
    assert_fails(service.client().acquire(Acquire::new("a\0b")).await, ErrorKind::InvalidKey, "NUL");

    // A quarter of 128 MiB holds the output of four such commands.
    let start = || {
        sandbox
            .start(Command::shell("sleep 500").max_output_bytes(8 << 20), berth_client::OutputMode::Detached)
    };
    let started = futures_util::future::try_join_all((0..4).map(|_| start())).await.unwrap();
    assert_fails(start().await, ErrorKind::SandboxBusy, "cancel some");
    started[0].cancel().await.unwrap();
    assert_eq!(sandbox.run(Command::shell("echo ok").timeout(Duration::MAX)).await.unwrap().text(), "ok\n");

    sandbox.destroy().await.unwrap();
    let errors = [sandbox.ls("").await.unwrap_err(), service.client().get("small").await.unwrap_err()];
    let causes = errors.map(|error| (error.kind(), error.is_destroyed()));
    assert_eq!(causes, [(ErrorKind::SandboxNotFound, true), (ErrorKind::SandboxNotFound, false)]);
}
