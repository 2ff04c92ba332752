//! The agent's examples as processes of their own, against a scripted model.

use std::{fs, path::Path};

use serde_json::json;
use tokio::process::Command;

use crate::support::{cli::*, model::*, *};

fn example(name: &str, folder: &Path, model: &ScriptedModel, args: &[&str]) -> Command {
    let program = Path::new(BERTH).with_file_name("examples").join(name);
    assert!(program.exists(), "the examples are not built; run scripts/test");
    let mut command = program_in(&program, folder, args);
    command.env("MODEL", "openai-chat:scripted").env("OPENAI_BASE_URL", model.url());
    command
}

#[tokio::test]
async fn quarterly_sales_are_analysed_and_published_after_approval() {
    let model = ScriptedModel::answering(|request| {
        let (is_analyst, results) = (!tool_names(request).contains(&"task"), results_in(request));
        let plan = |status| json!(["write_todos", {"todos": [{"content": "Report on sales", "status": status}]}]);
        Some(match (is_analyst, results.len()) {
            (false, 0) => plan("in_progress"),
            (false, 1) => json!(["task", {"subagent_type": "analyst", "description": "Study sales.csv"}]),
            (true, 0) => {
                let prompt = request["messages"][0]["content"].as_str().unwrap();
                json!(["read_file", {"file_path": prompt.split_once("sales-report (").unwrap().1.split_once(')').unwrap().0}])
            }
            (true, 1) if results[0].contains("python analyse.py FILE") => {
                json!(["execute", {"command": "python .skills/sales-report/analyse.py sales.csv"}])
            }
            (false, 2) => json!(["write_file", {"file_path": "report.md", "content": format!("{}\n![](chart.png)", results[1])}]),
            (false, 3) => json!(["publish", {"paths": ["report.md", "chart.png"]}]),
            (false, 4) => plan("completed"),
            _ => json!(results[if is_analyst { 1 } else { 3 }]),
        })
    })
    .await;
    let service = Service::start().await;
    let run = async |action| {
        let mut command = example("quarterly_sales", service.folder(), &model, &[action]);
        finish(command.env("BERTH_URL", &service.url).env("BERTH_TOKEN", &service.token)).await
    };
    let started = run("start").await;
    ["[>] Report on sales", "[analyst] > execute"].iter().for_each(|line| assert_has(&started.stderr, line));
    assert_has(&started.ok(), "To approve or reject: publish");
    assert!(!service.path("published").exists());

    assert_eq!(run("approve").await.ok(), "Published 2 files.\n");
    assert_has(&fs::read_to_string(service.path("published/report.md")).unwrap(), "Best region: ");
    assert!(fs::read(service.path("published/chart.png")).unwrap().starts_with(b"\x89PNG"));
    assert_eq!(model.requests().len(), 9);
}

#[tokio::test]
async fn weather_is_reported_and_a_note_stays_with_its_user() {
    let (folder, model) = (tempfile::tempdir().unwrap(), ScriptedModel::start("127.0.0.1").await);
    let ask = async |user, script: serde_json::Value| {
        results(
            &finish(&mut example("weather", folder.path(), &model, &[user, &script.to_string()])).await.ok(),
        )
    };
    let five = ["Lagos", "Lima", "Oslo", "Osaka", "Perth"].map(|city| json!(["get_weather", {"city": city}]));
    let first =
        ask("ada", json!([five, ["write_file", {"file_path": "/report.md", "content": "Oslo is coldest."}]]))
            .await;
    assert_eq!(
        (first[2].as_str(), first.len(), model.requests().len()),
        (r#"{"celsius":-4,"sky":"snow"}"#, 6, 3)
    );
    assert_eq!(fs::read_to_string(folder.path().join("report.md")).unwrap(), "Oslo is coldest.");

    ask("ada", json!([["write_file", {"file_path": "/memories/AGENTS.md", "content": "Likes quince."}]]))
        .await;
    for (user, knows) in [("ada", true), ("bob", false)] {
        let read = |path| json!(["read_file", {"file_path": path}]);
        let seen = ask(user, json!([read("/memories/AGENTS.md"), read("/report.md")])).await;
        let prompt = model.requests().pop().unwrap()["messages"][0].to_string();
        assert_eq!((seen[0].contains("quince"), prompt.contains("quince")), (knows, knows));
        assert_has(&seen[1], "not found");
    }
}
