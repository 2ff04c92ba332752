//! `berth agent serve`: runs, rewinds and branches. The model is scripted.

use agent_core::{Agent, AgentService, ApiModel, Context, Database, HostedAgent, User, tool};
use berth_client::{AgentClient, Client, ErrorKind, NewThread, NewToken, Prompt, ThreadStatus};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::support::{agents::*, cli::finish, model::*, *};

pub(crate) const BUSYBOX: &str = "[templates.default]\nimage = 'berth-test-busybox'";

pub(crate) fn execute(command: &str) -> Value {
    json!(["execute", {"command": command}])
}

/// Notes each run of it in the file `name`, and ends once there is a file `go`.
pub(crate) fn held(name: &str) -> Value {
    execute(&format!("echo ran >> {name}; until [ -e go ]; do sleep .05; done; echo {name} is done"))
}

pub(crate) async fn until_file(client: &AgentClient, id: &str, path: &str) {
    until(path, async || client.file(id, path).await.is_ok()).await;
}

#[tokio::test]
async fn runs_queue_cancel_and_outlive_a_crash_with_gapless_events() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let mut agents = Listening::agents(&service, &model, "a", "serve.runs_per_user = 1").await;
    finish(serve(&service, &model, "a").args(["--listen", "127.0.0.1:0"]))
        .await
        .assert_fails(1, &["another agent service"]);
    let client = agents.client(&service.token);
    let (id, second) = (new_thread(&client, "ada").await, new_thread(&client, "ada").await);
    let prompt = Prompt::new(json!([held("first")]).to_string());
    client.start(&id, prompt.clone()).await.unwrap();
    client.start(&id, prompt).await.unwrap();
    assert_fails(client.start(&id, "[]").await, ErrorKind::ThreadBusy, "running");
    assert_fails(client.start(&second, "[]").await, ErrorKind::QuotaExceeded, "1 runs");
    assert_fails(client.delete_thread(&id).await, ErrorKind::ThreadBusy, "running");
    client.start(&id, Prompt::new(json!([execute("cat first")]).to_string()).enqueue()).await.unwrap();
    let mut events = client.events(&id, 0);
    let mut seen = vec![events.next().await.unwrap().unwrap()];
    until_file(&client, &id, "first").await;

    agents.kill_and_restart(&service, &model, "a").await;
    let sandbox = service.client().get("ada").await.unwrap();
    sandbox.write("go", "").await.unwrap();
    while let Some(event) = events.next().await.unwrap() {
        seen.push(event);
    }
    assert!(seen.iter().zip(0..).all(|(event, offset)| event.offset == offset));
    let ends: Vec<_> =
        seen.iter().filter(|event| event.kind == "run_ended").map(|event| &event.data).collect();
    assert!(matches!(ends[..], [first, _] if first.contains("first is done")), "{ends:?}");
    assert!(results(&client.thread(&id).await.unwrap().answer.unwrap())[0].starts_with("ran\n["));

    for interrupts in [true, false] {
        client.start(&id, json!([execute("sleep 600")]).to_string()).await.unwrap();
        until("it sleeps", async || run(&sandbox, "pidof sleep").await.exit_code() == Some(0)).await;
        if interrupts {
            client.start(&id, Prompt::new("[]").interrupt()).await.unwrap();
            assert_eq!(client.wait(&id).await.unwrap().status, ThreadStatus::Finished);
        } else {
            assert_eq!(client.cancel(&id).await.unwrap().status, ThreadStatus::Cancelled);
        }
        assert_eq!(run(&sandbox, "pidof sleep").await.text(), "");
    }
    // Snapshots are taken by default only where they are cheap.
    let rewound = client.rewind(&id, 1, false).await;
    if sandbox.info().await.unwrap().shares_blocks {
        rewound.unwrap();
        assert_fails(sandbox.stat("first").await, ErrorKind::FileNotFound, "");
    } else {
        assert_fails(rewound, ErrorKind::InvalidArgument, "no snapshot");
    }
}

#[tokio::test]
async fn a_rewind_brings_files_back_and_a_branch_leaves_the_original() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "serve.snapshots = 3").await;
    let token = service.client().create_token(NewToken::new().key("ada")).await.unwrap().1;
    let client = agents.client(&token);
    let (id, other) = (new_thread(&client, "").await, new_thread(&client, "").await);
    turn(&client, &id, json!([execute("echo precious > a")])).await;
    let last = turn(&client, &id, json!([execute("rm a; echo later > b")])).await;
    let (sandbox, messages) =
        (service.client().get("ada").await.unwrap(), client.messages(&id).await.unwrap());

    let branch = client.branch(&id, Some(2), false).await.unwrap();
    let answer = turn(&client, &branch.id, json!([execute("cat a b; touch c")])).await.answer.unwrap();
    assert!(answer.contains("precious") && !answer.contains("later"), "{answer}");
    assert_eq!((sh(&sandbox, "ls ?").await, client.thread(&id).await.unwrap()), ("b\n".into(), last));

    let impostor = NewThread::new().user(branch.sandbox_key.unwrap());
    assert_fails(
        agents.client(&service.token).create_thread(impostor).await,
        ErrorKind::InvalidArgument,
        "name",
    );
    client.start(&other, json!([held("other")]).to_string()).await.unwrap();
    assert_fails(client.rewind(&id, 2, false).await, ErrorKind::ThreadBusy, "another thread");
    client.cancel(&other).await.unwrap();
    let undo = client.rewind(&id, 2, false).await.unwrap().points.pop().unwrap().number;
    assert_eq!(
        (sh(&sandbox, "cat ?").await, client.messages(&id).await.unwrap()),
        ("precious\n".into(), messages[..4].into())
    );
    let points = client.rewind(&id, undo, false).await.unwrap().points;
    assert_eq!(
        (sh(&sandbox, "cat ?").await, client.messages(&id).await.unwrap()),
        ("later\n".into(), messages)
    );
    assert_eq!(Vec::from_iter(points.iter().map(|point| point.has_files)), [false, true, true, true]);

    for id in [id, other, branch.id] {
        client.delete_thread(&id).await.unwrap();
    }
    let admin = service.client();
    assert_eq!((admin.list().await.unwrap().len(), admin.snapshots(None).await.unwrap()), (1, vec![]));
}

#[tokio::test]
async fn the_command_line_drives_it_over_tls_and_memory_is_each_users() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    crate::tls::issue(&service, "server");
    let config = "routes = { '/memories' = 'store' }\ninterrupt_on = { write_file = true }\n\
        [serve]\nsandbox = false\ntls = { cert = 'server.pem', key = 'server.key' }";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let thread = async |args: &[&str]| {
        let mut command = service.command(&[&["thread"], args].concat());
        finish(command.env("BERTH_AGENT_URL", &agents.url).env("BERTH_CA_FILE", "server-ca.pem")).await
    };
    finish(&mut cli::berth_in(service.folder(), &["thread", "ls"]))
        .await
        .assert_fails(1, &["berth agent serve"]);
    let note = json!([["write_file", {"file_path": "/memories/n", "content": "likes figs"}]]).to_string();
    thread(&["run", &note]).await.assert_fails(1, &["name the thread's user"]);
    thread(&["run", "--user", "ada", &note]).await.assert_fails(3, &["likes figs", "--approve"]);
    let waiting: Value = serde_json::from_str(&thread(&["ls", "--waiting", "--json"]).await.ok()).unwrap();
    let id = waiting[0]["id"].as_str().unwrap();
    thread(&["resume", id, "--approve"]).await.ok();
    assert_has(&thread(&["show", id]).await.ok(), "> write_file");
    let read = json!([["read_file", {"file_path": "/memories/n"}]]).to_string();
    assert_has(&thread(&["run", "--user", "ada", &read]).await.ok(), "likes figs");
    assert_has(&thread(&["run", "--user", "bob", &read]).await.ok(), "Error");
    assert!(service.made.containers().is_empty());
}

#[tokio::test]
async fn cat_gives_a_threads_file_exactly_and_its_reader_may_leave() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([execute("head -c 1000000 /dev/zero > zeros")])).await;
    let mut cat = service.command(&["thread", "cat", &id, "zeros"]);
    assert!(finish(cat.env("BERTH_AGENT_URL", &agents.url)).await.bytes == vec![0; 1_000_000]);

    let mut unread = cat.spawn().unwrap();
    unread.stdout.take().unwrap().read_exact(&mut [0; 10]).await.unwrap();
    let finished = cli::wait(unread).await;
    assert_eq!((finished.code, finished.stderr.as_str()), (0, ""));
}

#[tokio::test]
async fn a_library_user_serves_a_tool_that_knows_the_user_and_may_panic() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let whoami =
        tool("whoami", "Names the user.", async |_: serde_json::Map<String, Value>, context: Context| {
            let User { tenant, name, .. } = context.get::<User>().unwrap();
            assert_ne!(name, "unlucky", "this panic is part of the test");
            Ok(format!("{tenant} {name}"))
        });
    let agent =
        Agent::plain(ApiModel::builder("openai-chat:scripted").base_url(model.url()).build().unwrap())
            .tool(whoami);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let client = |token: &str| Client::builder().url(&url).token(token).build_agents().unwrap();
    let token = service.client().create_token(NewToken::new().tenant("home")).await.unwrap().1;
    let hosting =
        AgentService::new(Database::open(service.path("own.db")).await.unwrap(), service.client_with(&token));
    let using = async {
        assert_fails(client(&service.token).threads(None).await, ErrorKind::Forbidden, "another tenant");
        let client = client(&token);
        let ask = async |user| turn(&client, &new_thread(&client, user).await, json!([["whoami", {}]])).await;
        assert_has(&ask("unlucky").await.error.unwrap(), "panicked");
        assert_eq!(results(&ask("ada").await.answer.unwrap()), ["home ada"]);
    };
    hosting.agent("default", HostedAgent::new(agent).without_sandbox()).serve(listener, using).await.unwrap();
}

#[tokio::test]
async fn a_users_threads_branches_and_prompts_are_limited() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "").await;
    let id = new_thread(&agents.client(&service.token), "ada").await;
    agents.signal(rustix::process::Signal::TERM);
    agents.ended().await;

    // Making so many one by one would take minutes. Ten of them stand for branches.
    let file = service.path("a/agent-service.db");
    let database = sqlx::SqlitePool::connect(file.to_str().unwrap()).await.unwrap();
    let copies = "WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 9998) \
        INSERT INTO served (id, tenant, user, sandbox_key, status, has_work, record) \
        SELECT 'copy' || n, tenant, user, iif(n <= 10, 'branch' || n, sandbox_key), status, 0, record \
        FROM counter, (SELECT * FROM served LIMIT 1); \
        INSERT OR IGNORE INTO sizes SELECT id, tenant, user, 0, 0 FROM served";
    sqlx::raw_sql(copies).execute(&database).await.unwrap();
    database.close().await;

    let agents = Listening::agents(&service, &model, "a", "").await;
    let client = agents.client(&service.token);
    assert_fails(client.branch(&id, None, false).await, ErrorKind::QuotaExceeded, "10 branches");
    new_thread(&client, "ada").await;
    let one_more = client.create_thread(NewThread::new().user("ada")).await;
    assert_fails(one_more, ErrorKind::QuotaExceeded, "10000 threads");
    new_thread(&client, "bob").await;
    assert_fails(client.start(&id, "x".repeat((1 << 20) + 1)).await, ErrorKind::TooLarge, "prompt");
}

#[tokio::test]
async fn a_thread_keeps_its_last_two_hundred_points() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "serve.sandbox = false").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    for _ in 0..201 {
        turn(&client, &id, json!([])).await;
    }
    assert!(client.thread(&id).await.unwrap().points.iter().map(|point| point.number).eq(2..=201));
    assert_fails(client.rewind(&id, 1, false).await, ErrorKind::InvalidArgument, "no point 1");
}

#[tokio::test]
async fn sixteen_prompts_wait_and_a_cancel_drops_those_behind_a_failure() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config = "pii = [{ kind = 'email', strategy = 'block', in_replies = true }]";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    // The answer has an address, which fails the run, and the prompt has none.
    let script = json!([held("first"), "ada@berth.test"]).to_string().replace('@', r"\u0040");
    client.start(&id, script).await.unwrap();
    let queue = || client.start(&id, Prompt::new(r#"["queued"]"#).enqueue());
    for _ in 0..16 {
        queue().await.unwrap();
    }
    assert_fails(queue().await, ErrorKind::ThreadBusy, "16 prompts");
    until_file(&client, &id, "first").await;
    let sandbox = service.client().get("ada").await.unwrap();
    sh(&sandbox, "truncate -s 16777217 big; touch go").await;
    assert_eq!(client.wait(&id).await.unwrap().status, ThreadStatus::Failed);
    assert_fails(client.file(&id, "big").await, ErrorKind::TooLarge, "16 MiB");

    client.cancel(&id).await.unwrap();
    turn(&client, &id, json!([])).await;
    assert!(!model.requests().iter().any(|request| request.to_string().contains("queued")));
}

#[tokio::test]
async fn it_starts_no_sandbox_service_that_would_take_its_database() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = cli::berth_in(folder.path(), &["agent", "serve", "--model=openai-chat:m"]);
    finish(command.env("BERTH_DATABASE", "postgres://"))
        .await
        .assert_fails(1, &["start `berth serve` first"]);
}

#[tokio::test]
async fn a_further_agents_file_cannot_set_up_the_service() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    std::fs::write(service.path("main.toml"), "serve.agents.other = 'other.toml'").unwrap();
    std::fs::write(service.path("other.toml"), "serve.runs_per_user = 1").unwrap();
    let args =
        ["serve", "--config=main.toml", "--data-dir=a", "--listen=127.0.0.1:0", "--model=openai-chat:m"];
    finish(&mut model.agent(&service, &args)).await.assert_fails(1, &["other.toml", "main config"]);
}
