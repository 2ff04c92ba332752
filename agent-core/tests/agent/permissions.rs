//! Rules by path.

use std::{fs, os::unix::fs::symlink};

use agent_core::{
    AgentBuilder, Context, Decision, Permission, State, Status,
    backend::{Composite, DiskFiles, StateFiles},
};
use serde_json::{Value, json};

use crate::{execute::Recorder, server::*};

fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for path in ["secrets/.env", "secrets/public.txt", "work/a.txt", "work/sub/.key", "top.md"] {
        fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
        fs::write(folder.path().join(path), "plum").unwrap();
    }
    symlink("../secrets", folder.path().join("work/door")).unwrap();
    symlink("../top.md", folder.path().join("secrets/link")).unwrap();
    folder
}

fn on_disk(server: &Server, folder: &tempfile::TempDir, rules: Vec<Permission>) -> AgentBuilder {
    rules
        .into_iter()
        .fold(server.agent().files(DiskFiles::new(folder.path()).unwrap()), AgentBuilder::permission)
}

fn at(tool: &'static str, path: &str) -> (&'static str, Value) {
    (
        tool,
        json!({"file_path": path, "path": path, "content": "x", "old_string": "plum", "new_string": "x", "pattern": if tool == "glob" { "{*,.*}" } else { "plum" }}),
    )
}

#[tokio::test]
async fn the_first_match_wins_through_dots_and_links() {
    let denied = "permission denied";
    let cases = [
        (at("read_file", "/secrets/public.txt"), "plum"),
        (at("write_file", "/secrets/public.txt"), "permission denied for write on /secrets/public.txt"),
        (at("read_file", "secrets/.env"), "permission denied for read on /secrets/.env"),
        (at("read_file", "/work/../secrets//.env"), denied),
        (at("read_file", "/work/door/.env"), denied),
        (at("write_file", "/work/door/new/file"), denied),
        (at("edit_file", "/work/sub/.key"), "permission denied for read"),
        (at("ls", "/secrets"), denied),
        (at("grep", "/work/door"), denied),
        (at("delete", "/work/door/link"), denied),
        (at("delete", "/"), denied),
        (at("edit_file", "/top.md"), "replaced 1"),
    ];
    let listings = [
        at("ls", "/"),
        at("glob", "/"),
        at("grep", "/"),
        ("grep", json!({"pattern": "plum", "max_count": 2})),
        at("delete", "/work/sub"),
    ];
    let (made, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let (server, folder) = (Server::start([calls(&made), calls(&listings), says("done")]).await, folder());
    let rules = vec![
        Permission::allow(["/secrets/public.txt"]).reads(),
        Permission::deny(["/secrets/**"]),
        Permission::deny(["/**/*key"]).reads(),
    ];
    let texts = result_texts(&run_to_end(on_disk(&server, &folder, rules), State::new("go")).await);
    texts.iter().zip(&expected).for_each(|(text, expected)| assert_has(text, expected));
    let visible = "/secrets/public.txt\n/work/a.txt";
    assert_eq!(
        texts[made.len()..],
        [
            "/top.md\n/work/",
            "/secrets/public.txt\n/top.md\n/work/a.txt",
            visible,
            visible,
            "Deleted /work/sub"
        ]
    );
}

#[tokio::test]
async fn an_earlier_allow_lets_a_tree_be_deleted() {
    let (server, folder) = (
        Server::start([calls(&[at("delete", "/work/sub"), at("delete", "/secrets")]), says("done")]).await,
        folder(),
    );
    let rules = vec![Permission::allow(["/work"]), Permission::deny(["/**"]).writes()];
    let state = run_to_end(on_disk(&server, &folder, rules), State::new("go")).await;
    assert_eq!(results(&state).iter().map(|result| result.is_error).collect::<Vec<_>>(), [false, true]);
}

#[tokio::test]
async fn an_interrupt_rule_pauses_whatever_could_touch_it() {
    let made = [
        at("read_file", "/work/door/.env"),
        at("grep", "/"),
        at("ls", "/work/sub"),
        at("read_file", "/top.md"),
        at("delete", "/secrets"),
    ];
    let (server, folder) = (Server::start([calls(&made), says("done")]).await, folder());
    let (agent, mut state) = (
        on_disk(&server, &folder, vec![Permission::interrupt(["/secrets/.*"])]).build().unwrap(),
        State::new("go"),
    );
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Paused);
    assert_eq!(
        state.approvals().iter().map(|approval| &approval.call.id).collect::<Vec<_>>(),
        ["c0", "c1", "c4"]
    );
    state.decide_all(vec![Decision::Approve; 3]).unwrap();
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    assert!(!folder.path().join("secrets").exists());
}

#[tokio::test]
async fn rules_that_cannot_hold_are_refused() {
    let server = Server::start([]).await;
    let sandbox = Composite::new(Recorder::succeeding()).route("/memories/", StateFiles).unwrap();
    let build =
        |path: &str| server.agent().sandbox(sandbox.clone()).permission(Permission::deny([path])).build();
    assert!(build("/memories/**").is_ok() && build("/memories").is_ok());
    for path in ["/workspace/**", "/**/.env", "/memories*/a", "/{memories,workspace}/a"] {
        assert_has(build(path).unwrap_err(), "`execute` could reach");
    }
    for path in ["memories/a", "/memories/../a", "/memories/[a", "/memories/{..,a}/b"] {
        assert_has(build(path).unwrap_err(), "is wrong");
    }
}

#[tokio::test]
async fn a_denied_file_neither_fills_a_search_nor_shows_through_its_limit() {
    let denied = [("/a/many", "plum\n".repeat(50_000)), ("/a/long", "plum".repeat(50_000))];
    let (folder, mut state) = (tempfile::tempdir().unwrap(), State::new("go"));
    fs::create_dir(folder.path().join("a")).unwrap();
    for (path, content) in denied.into_iter().chain([("/open", "plum".into())]) {
        fs::write(folder.path().join(&path[1..]), &content).unwrap();
        state.write_file(path, content).unwrap();
    }
    let grep = || [calls(&[("grep", json!({"pattern": "plum"}))]), says("done")];
    let server = Server::start([grep(), grep()].concat()).await;
    for agent in [server.agent(), on_disk(&server, &folder, Vec::new())] {
        let state = run_to_end(agent.permission(Permission::deny(["/a"])), state.clone()).await;
        assert_eq!(result_texts(&state), ["/open"]);
    }
}
