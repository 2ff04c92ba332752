//! `berth agent run` in a real sandbox, against a scripted model.

use agent_core::backend::{Composite, Files as _, StateFiles, conformance};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{cli::*, model::*, *};

fn agent(service: &Service, model: &ScriptedModel, script: Value) -> Command {
    model.agent(service, &["run", "--model=openai-chat:scripted", "--sandbox=default", &script.to_string()])
}

#[tokio::test]
async fn the_file_tools_and_the_shell_see_the_same_files() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let script = json!([
        ["write_file", { "file_path": "src/a.py", "content": "print(6 * 6)\n" }],
        ["edit_file", { "file_path": "src/a.py", "old_string": "* 6", "new_string": "* 7" }],
        ["execute", { "command": "python src/a.py | tee out.txt; exit 3" }],
        ["read_file", { "file_path": "out.txt" }],
        ["ls", { "path": "." }],
        ["glob", { "pattern": "*.py" }],
        ["grep", { "pattern": "42" }],
        ["delete", { "file_path": "src" }],
        ["write_file", { "file_path": "/report.md", "content": "x" }],
        ["execute", { "command": "echo begun; sleep 500", "timeout": 4 }],
        ["execute", { "command": "seq 3000000" }],
    ]);
    let results = results(&finish(&mut agent(&service, &model, script)).await.ok());
    let expected = [
        "src/a.py",
        "replaced 1",
        "42\n",
        "42",
        "/workspace/src",
        "/workspace/src/a.py",
        "/workspace/out.txt",
        "src",
        "/workspace",
        "begun",
        "3000000",
    ];
    assert_eq!(results.len(), expected.len());
    results.iter().zip(expected).for_each(|(result, words)| assert_has(result, words));
    assert_has(&results[2], "exit code 3");
    assert_has(&results[9], "timed out");
    assert!(
        results[10].contains("/large_tool_results/")
            && results[10].contains("1: 1\n2: 2\n")
            && results[10].len() < 1000
    );
    assert_eq!(sh(&service.sandbox("default").await, "ls").await, "out.txt\n");
}

#[tokio::test]
async fn the_python_tool_keeps_a_threads_variables_and_shows_plots() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let script = json!([
        ["python", { "code": "x = 41; print('set')" }],
        ["python", { "code": "while True: pass", "timeout": 1 }],
        ["python", { "code": "x / 0" }],
        ["python", { "code": "from matplotlib import pyplot\npyplot.plot([x])\nx + 1" }],
    ]);
    finish(agent(&service, &model, script).arg("--python")).await.ok();
    let last = model.requests().pop().unwrap();
    let results = results_in(&last);
    assert_eq!(results[0], "set\n[Cell succeeded]");
    assert_has(results[1], "timed out after 1 s and was interrupted");
    assert!(results[2].ends_with("ZeroDivisionError: division by zero\n[Cell failed]"), "{}", results[2]);
    assert!(results[3].starts_with("42\n"), "{}", results[3]);
    assert_has(&last.to_string(), "data:image/png;base64,iVBOR");

    let other_thread = || agent(&service, &model, json!([["python", { "code": "x" }]]));
    assert_has(&finish(other_thread().arg("--python")).await.ok(), "NameError");
    assert_has(&finish(&mut other_thread()).await.ok(), "not a valid tool");
}

#[tokio::test]
async fn the_doctor_says_what_a_model_can_do() {
    let turn = |request: &Value| {
        let (prompt, results) = (request["messages"][0].to_string(), results_in(request));
        Some(match request["tools"][0]["function"]["name"].as_str() {
            Some("stock") if !results.is_empty() => results.join(" and ").into(),
            Some("stock") if prompt.contains("both") => {
                json!([["stock", { "fruit": "pear" }], ["stock", { "fruit": "plum" }]])
            }
            Some("stock") => json!(["stock", { "fruit": "pears" }]),
            Some(name) => json!([name, { "city": "Paris" }]),
            None => "Blue".into(),
        })
    };
    let (service, model) = (Service::start().await, ScriptedModel::answering(turn).await);
    let ended =
        finish(&mut model.agent(&service, &["doctor", "--model=openai-chat:scripted", "--json"])).await;
    let checks: Vec<Value> = serde_json::from_str(&ended.stdout).unwrap();
    let passed = Vec::from_iter(checks.iter().map(|check| check["result"] == "passed"));
    assert_eq!((ended.code, passed), (1, vec![true, true, false, false, false, true]), "{checks:?}");
    assert_has(&checks[2]["detail"].to_string(), "Blue");
}

#[tokio::test]
async fn ctrl_c_stops_the_agents_command() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let sandbox = service.sandbox("default").await;
    let running = agent(&service, &model, json!([["execute", { "command": "touch begun; sleep 500" }]]))
        .spawn()
        .unwrap();
    until_exists(&sandbox, "begun").await;
    signal(running.id().unwrap(), Signal::INT);
    assert_eq!(wait(running).await.code, 130);
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);
}

#[tokio::test]
async fn a_sandbox_conforms_alone_and_in_a_composite() {
    let service = Service::start().await;
    let (sandbox, context) = (service.sandbox("default").await, &agent_core::Context::new());
    let composite = Composite::new(sandbox.clone()).route("/memories", StateFiles).unwrap();
    assert_eq!(conformance(&sandbox, "/workspace/a/b", context).await, [""; 0]);
    assert_eq!(conformance(&composite, "/workspace/a/b", context).await, [""; 0]);
    sh(&sandbox, "ln -s a door").await;
    assert_eq!(sandbox.real_path("a/new/../x", context).await.unwrap(), "/workspace/a/x");
    assert_has(&sandbox.real_path("door/x", context).await.unwrap_err().to_string(), "link");
}

#[tokio::test]
async fn files_go_in_and_out_and_a_skills_script_runs() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let skill = service.path("skills/shout");
    std::fs::create_dir_all(skill.join("it's")).unwrap();
    std::fs::write(skill.join("SKILL.md"), "---\nname: shout\ndescription: Shouts.\n---\n").unwrap();
    std::fs::write(skill.join("it's/shout"), "#!/bin/sh\ntr a-z A-Z\n").unwrap();
    std::fs::write(service.path("agent.toml"), "skills = [\"skills\"]").unwrap();
    std::fs::write(service.path("in.txt"), "plum").unwrap();
    let script = json!([["execute", { "command": ".skills/shout/it*/shout < in.txt > out.txt" }]]);
    finish(agent(&service, &model, script).args(["--config=agent.toml", "--put=in.txt", "--get=out.txt"]))
        .await
        .ok();
    assert_eq!(std::fs::read_to_string(service.path("out.txt")).unwrap(), "PLUM");
}

#[tokio::test]
async fn a_skill_over_either_limit_is_reported() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    for (name, files, bytes) in [("many", 1000, 0), ("large", 5, 13 << 20)] {
        let skill = service.path(&format!("skills/{name}"));
        std::fs::create_dir_all(&skill).unwrap();
        std::fs::write(skill.join("SKILL.md"), format!("---\nname: {name}\ndescription: Big.\n---\n"))
            .unwrap();
        for n in 0..files {
            std::fs::File::create(skill.join(format!("f{n}"))).unwrap().set_len(bytes).unwrap();
        }
    }
    std::fs::write(service.path("agent.toml"), "skills = [\"skills\"]").unwrap();
    finish(agent(&service, &model, json!([])).arg("--config=agent.toml")).await.ok();
    assert_eq!(model.requests()[0].to_string().matches("over 1000 files or 64 MiB").count(), 2);
}
