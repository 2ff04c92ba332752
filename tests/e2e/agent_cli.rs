//! `berth agent` as a person or a script uses it, against a scripted model.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{cli::*, model::*, pty::Terminal, *};

const CONFIG: &str = r#"
model = "openai-chat:m"
system_file = "prompt.md"
todos = true
skills = ["skills"]
memory = ["AGENTS.md", "/memories/AGENTS.md"]
routes = { "/memories" = "store", "/docs" = { dir = "skills", read_only = true } }
interrupt_on = { delete = { allowed_decisions = ["approve", "reject", "edit"], description = "Really?" }, ls = false }
permissions = [{ mode = "deny", paths = ["/secret"] }]
pii = [{ kind = "email" }]
call_limits = [{ tool = "glob", max_calls = 0 }]
profiles.openai-chat.prompt_suffix = "SUFFIX"

[[subagents]]
name = "critic"
description = "Finds faults."
"#;

struct Desk(TempDir, ScriptedModel);

impl Desk {
    /// Its files are as a Windows editor saves them.
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("skills/plot")).unwrap();
        let skill = "---\nname: plot\ndescription: Draws.\n---\n";
        for (name, text) in [
            ("agent.toml", CONFIG),
            ("prompt.md", "PROMPT\n"),
            ("AGENTS.md", "No tabs.\n"),
            ("skills/plot/SKILL.md", skill),
        ] {
            fs::write(folder.path().join(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
        Self(folder, ScriptedModel::start("127.0.0.1").await)
    }

    fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = berth_in(self.0.path(), &[&["agent"], args].concat());
        command.env("OPENAI_BASE_URL", self.1.url());
        command
    }

    async fn agent(&self, args: &[&str]) -> Finished {
        finish(&mut self.command(args)).await
    }

    async fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.agent(&[args, &["--json"]].concat()).await.ok()).unwrap()
    }
}

#[tokio::test]
async fn a_config_takes_effect_and_tools_prints_the_very_request() {
    let desk = Desk::new().await;
    let read = |path| json!(["read_file", {"file_path": path}]);
    let write = |path| json!(["write_file", {"file_path": path, "content": "ada at @"}]);
    let script = json!([read("/secret/a"), write("/docs/a"), ["glob", {"pattern": "*"}], write("/memories/AGENTS.md"), read("/skills/1/plot/SKILL.md")]);
    let mut printed = desk.json(&["tools", "-c", "agent.toml"]).await;
    let seen = results(&desk.agent(&["run", "-c", "agent.toml", &script.to_string()]).await.ok());
    seen.iter()
        .zip(["permission denied", "read-only", "limit of 0", "Updated", "Draws."])
        .for_each(|(result, words)| assert_has(result, words));
    printed["messages"][1]["content"] = script.to_string().into();
    assert_eq!(printed, desk.1.requests()[0]);
    assert!(
        printed["messages"][0]["content"].as_str().unwrap().starts_with("PROMPT\n\n\nSUFFIX\n\nFor work")
    );

    let shown = desk.agent(&["tools", "-c", "agent.toml"]).await.ok();
    ["No tabs.", "ada at @", "- critic: Finds faults.", "CHARACTERS", "total"]
        .iter()
        .for_each(|words| assert_has(&shown, words));
    assert!(!desk.agent(&["tools", "-c", "agent.toml", "--user=bob"]).await.ok().contains("ada at @"));
}

#[tokio::test]
async fn a_script_can_follow_decide_and_fetch() {
    let desk = Desk::new().await;
    let script = json!([["delete", {"file_path": "/AGENTS.md"}], ["write_file", {"file_path": "/out/a.md", "content": "A"}]]);
    let script = script.to_string();
    let paused = desk
        .agent(&[
            "run",
            "-c",
            "agent.toml",
            "--thread=a b",
            "--put=AGENTS.md",
            "--put=prompt.md",
            "--json",
            &script,
        ])
        .await;
    let lines: Vec<Value> = paused.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.iter().map(|line| &line["type"]).collect::<Vec<_>>(), ["thread", "reply", "end"]);
    assert_eq!(lines[2]["data"]["approvals"][0]["description"], "Really?");
    paused.assert_fails(3, &["resume --thread 'a b' --approve"]);
    assert_eq!(desk.json(&["threads"]).await[0]["state"], "paused");

    desk.agent(&["resume", "--thread=a b", "--respond=x"])
        .await
        .assert_fails(1, &["choose from: approve, reject, edit"]);
    let done =
        desk.agent(&["resume", "--thread=a b", r#"--edit={"file_path":"/prompt.md"}"#, "--get=out"]).await;
    assert_has(&done.stderr, "tokens in");
    assert_has(&done.ok(), "Deleted /prompt.md");
    assert_eq!(fs::read_to_string(desk.0.path().join("out/a.md")).unwrap(), "A");
    assert_eq!(desk.json(&["show", "--thread=a b"]).await["files"], json!(["/AGENTS.md", "/out/a.md"]));
    assert_eq!(desk.json(&["show", "--thread=a b", "--history"]).await[1]["state"], "paused");
    desk.agent(&["get", "--thread=a b", "/out/a.md"]).await.ok();
    assert!(desk.0.path().join("a.md").exists());
    desk.agent(&["rm", "--thread=a b"]).await.ok();
    desk.agent(&["resume", "--thread=a b"]).await.assert_fails(1, &["no thread"]);
}

#[tokio::test]
async fn a_chat_streams_and_asks_in_a_terminal() {
    let desk = Desk::new().await;
    let mut terminal = Terminal::spawn(desk.command(&["chat", "-c", "agent.toml", "--dir=.", "--thread=t"]));
    let script = json!([["write_todos", {"todos": [{"content": "Tidy \u{1b}[2J", "status": "pending"}]}], ["delete", {"file_path": "AGENTS.md"}]]);
    terminal.expect("> ").await;
    terminal.send(&format!("{script}\r")).await;
    terminal.expect("[ ] Tidy \\u{1b}[2J").await;
    terminal.expect("Run it? [y]es, [n]o, [e]dit").await;
    terminal.send("n\r").await;
    terminal.expect("Reason").await;
    terminal.send("Keep it\r").await;
    terminal.expect("not run. Keep it\"]").await;
    terminal.expect("tokens in").await;
    terminal.expect("> ").await;
    terminal.send("\x04").await;
    assert_eq!(terminal.wait().await, 0);
    assert!(desk.0.path().join("AGENTS.md").exists());
}

#[tokio::test]
async fn a_chat_takes_attachments_and_draws_diffs_and_markdown() {
    let mut desk = Desk::new().await;
    let edit =
        json!({"file_path": "attachments/notes.txt", "old_string": "one\ntwo\n", "new_string": "one\n2\n"});
    desk.1 = ScriptedModel::answering(move |request| match results_in(request).len() {
        0 => Some(json!(["edit_file", edit])),
        _ => Some(json!("| Region | Sum |\n| --- | --: |\n| North | 5 |")),
    })
    .await;
    fs::write(desk.0.path().join("notes.txt"), "one\ntwo\n").unwrap();
    let mut terminal = Terminal::spawn(desk.command(&["chat", "-c", "agent.toml", "--dir=."]));
    for line in ["/attach notes.txt\r", "Change it.\r"] {
        terminal.expect("> ").await;
        terminal.send(line).await;
    }
    for drawn in ["- two", "+ 2", "North  │   5", "tokens in", "> "] {
        terminal.expect(drawn).await;
    }
    terminal.send("\x04").await;
    assert_eq!(terminal.wait().await, 0);
    assert_eq!(fs::read_to_string(desk.0.path().join("attachments/notes.txt")).unwrap(), "one\n2\n");
}

#[tokio::test]
async fn mistakes_name_their_place() {
    let desk = Desk::new().await;
    let cases = [
        ("modle = \"a:b\"", &["line 1", "unknown key `modle`"][..]),
        ("[model]\nname = \"ollama:m\"\ncontext_windwo = 1", &["line 3", "context_window"]),
        ("model = \"gpt\"", &["PROVIDER:NAME", "anthropic"]),
        ("model = { name = \"deepseek:m\", api_key = \"${BERTH_NO_SUCH}\" }", &["BERTH_NO_SUCH"]),
        ("model = \"ollama:m\"\nskills = [\"nowhere\"]", &["nowhere"]),
        ("model = \"ollama:m\"\ninterrupt_on.pubish = true", &["pubish"]),
        (
            "model = \"ollama:m\"\nmcp.a = { command = \"sh\", args = [\"-c\", \"echo no token >&2\"] }",
            &["[mcp.a]", "no token"],
        ),
        ("", &["--model"]),
    ];
    for (config, words) in cases {
        fs::write(desk.0.path().join("bad.toml"), config).unwrap();
        desk.agent(&["tools", "--config=bad.toml"]).await.assert_fails(1, words);
    }
}

#[tokio::test]
async fn a_put_into_a_thread_takes_at_most_64_mib() {
    let desk = Desk::new().await;
    fs::File::create(desk.0.path().join("big")).unwrap().set_len((64 << 20) + 1).unwrap();
    desk.agent(&["run", "-c", "agent.toml", "--put=big", "[]"])
        .await
        .assert_fails(1, &["64 MiB", "--sandbox"]);
    assert!(desk.1.requests().is_empty());
}
