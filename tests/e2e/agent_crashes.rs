//! The agent killed at every kind of step, and over a long run.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use crate::support::{cli::*, model::*, *};

fn count(name: &str) -> Value {
    json!(["execute", {"command": format!("echo {name} >> tally; echo ran {name}")}])
}

async fn kill(mut agent: Child) {
    agent.kill().await.unwrap();
}

#[tokio::test]
async fn a_long_command_is_attached_to_again() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let sandbox = service.sandbox("default").await;
    let long = json!(["execute", {"command": "echo once >> tally; echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 4"}]);
    let script =
        json!([["task", {"subagent_type": "general-purpose", "description": json!([long]).to_string()}]])
            .to_string();
    let first = model
        .agent(&service, &["run", "--model=openai-chat:m", "--sandbox=default", "--thread=t", &script])
        .spawn()
        .unwrap();
    until_exists(&sandbox, "tally").await;
    let resume = || model.agent(&service, &["resume", "--thread=t"]);
    finish(&mut resume()).await.assert_fails(1, &["running in another process"]);
    kill(first).await;

    let second = resume().spawn().unwrap();
    sh(&sandbox, "touch go").await;
    let answer = wait(second).await.ok();
    assert_eq!(results(&results(&answer)[0]), ["before\nafter\n[Command failed with exit code 4]"]);
    assert_eq!(
        (sh(&sandbox, "cat tally").await, finish(&mut resume()).await.ok()),
        ("once\n".into(), answer)
    );
}

#[tokio::test]
async fn a_command_is_not_run_again_in_another_sandbox() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let (sandbox, script) = (
        service.sandbox("default").await,
        json!([["execute", {"command": "touch begun; sleep 500"}]]).to_string(),
    );
    let agent = model
        .agent(&service, &["run", "--model=openai-chat:m", "--sandbox=default", "--thread=t", &script])
        .spawn()
        .unwrap();
    until_exists(&sandbox, "begun").await;
    kill(agent).await;
    sandbox.destroy().await.unwrap();
    finish(&mut model.agent(&service, &["resume", "--thread=t"])).await.assert_fails(1, &["not the one"]);
    assert_has(&finish(&mut model.agent(&service, &["run", "--thread=t", "go on"])).await.ok(), "unknown");
    assert_eq!(sh(&service.sandbox("default").await, "ls").await, "");
}

/// One thread is killed at each of the events that a whole run gives, and then resumed.
#[tokio::test]
async fn a_kill_after_any_event_runs_each_command_once() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let config = "model = \"openai-chat:m\"\nsandbox = \"default\"\ninterrupt_on.delete = true\nsummarization = { trigger_tokens = 50000, keep_tokens = 0 }";
    fs::write(service.path("agent.toml"), config).unwrap();
    // It goes by the last call alone, since a summary takes the earlier ones away.
    let model = ScriptedModel::answering(|request| {
        let messages = request["messages"].as_array().unwrap();
        let last = messages.iter().rev().find_map(|message| message["tool_calls"][0]["function"]["name"].as_str());
        let is_child = !request["tools"].is_null() && !tool_names(request).contains(&"task");
        Some(match (last, is_child) {
            _ if request["tools"].is_null() => json!("A summary."),
            (None, true) => count("child"),
            (_, true) => json!("The child is done."),
            (None, _) => json!([count("a"), count("b")]),
            (Some("execute"), _) => json!([["edit_file", {"file_path": "log", "old_string": ".", "new_string": "x.", "pad": "p".repeat(250_000)}], count("c")]),
            (Some("edit_file"), _) => json!(["task", {"subagent_type": "general-purpose", "description": "count"}]),
            (Some("task"), _) => json!([["delete", {"file_path": "junk"}], count("d")]),
            _ => json!("Done."),
        })
    })
    .await;
    let mut kinds = std::collections::BTreeSet::new();
    for fatal_event in 1.. {
        sh(&sandbox, "rm -f tally; printf . > log; touch junk").await;
        let (thread, mut seen, mut killed) = (format!("--thread={fatal_event}"), 0, false);
        let mut args = vec!["run", "--config=agent.toml", "--json", &thread, "go"];
        loop {
            let mut agent = model.agent(&service, &args).spawn().unwrap();
            let mut lines = BufReader::new(agent.stdout.take().unwrap()).lines();
            while let Some(line) = lines.next_line().await.unwrap() {
                let kind = serde_json::from_str::<Value>(&line).unwrap()["type"].to_string();
                seen += usize::from(kind != "\"thread\"");
                if seen == fatal_event && !std::mem::replace(&mut killed, true) {
                    agent.start_kill().unwrap();
                    kinds.insert(kind);
                    break;
                }
            }
            let end = wait(agent).await;
            args = match end.code {
                0 => break,
                3 => vec!["resume", "--json", &thread, "--approve"],
                -1 => vec!["resume", "--json", &thread],
                _ => panic!("{end:?}"),
            };
        }
        assert_eq!(
            sh(&sandbox, "sort tally | xargs").await,
            "a b c child d\n",
            "killed at event {fatal_event}"
        );
        assert!(["x.", "."].contains(&sh(&sandbox, "cat log").await.as_str()));
        if !killed {
            break;
        }
    }
    assert_eq!(
        Vec::from_iter(kinds).concat().replace('"', " "),
        " compacted  end  reply  subagent  text_delta  tool_finished  tool_started "
    );
}

#[tokio::test]
async fn five_hundred_steps_fit_a_small_window_and_can_be_searched() {
    const WINDOW_TOKENS: usize = 8000;
    let (step, largest) = (AtomicUsize::new(0), Arc::new(Mutex::new(0)));
    let measured = largest.clone();
    let model = ScriptedModel::answering(move |request| {
        let mut largest = measured.lock().unwrap();
        *largest = request.to_string().len().max(*largest);
        Some(match if request["tools"].is_null() { usize::MAX } else { step.fetch_add(1, SeqCst) } {
            usize::MAX => json!("Many commands were run."),
            // Every tenth result is too large to show at all.
            step @ ..500 => json!(["execute", {"command": format!("echo mark-$(({step} * 7))-end; seq {}", if step % 10 == 0 { 30_000 } else { 700 })}]),
            500 => json!(["grep", {"pattern": "mark-21-end", "path": "/conversation_history", "output_mode": "content"}]),
            _ => json!(results_in(request).last()),
        })
    })
    .await;
    let service = Service::start().await;
    fs::write(
        service.path("agent.toml"),
        format!(
            "sandbox = \"long\"\nmodel = {{ name = \"openai-chat:m\", context_window = {WINDOW_TOKENS} }}"
        ),
    )
    .unwrap();
    let answer = finish(&mut model.agent(&service, &["run", "--config=agent.toml", "go"])).await.ok();
    assert!(answer.contains("/0001.md:") && answer.contains(": mark-21-end"), "{answer}");
    // Four bytes a token, and a fifth for JSON's escaped line ends.
    assert!(*largest.lock().unwrap() < WINDOW_TOKENS * 5, "{largest:?}");
    let sandbox = service.client().sandbox("long").await.unwrap();
    assert_eq!(sh(&sandbox, "ls /large_tool_results | wc -l").await.trim(), "50");
    assert!(fs::metadata(service.path(".local/share/berth/agent.db")).unwrap().len() < 12 << 20);
}
