//! Grading a run against a rubric, and a subagent's list of allowed tools.

use agent_core::{Context, ErrorKind, Rubric, State, Status, Subagent};
use serde_json::json;

use crate::server::*;

fn grade(is_met: bool) -> Scripted {
    calls(&[(
        "Grades",
        json!({"criteria": [{"criterion": "It has a total", "reason": "Add the total.", "is_met": is_met}]}),
    )])
}

#[tokio::test]
async fn the_agent_revises_until_its_work_meets_the_rubric() {
    let (worker, grader) = (
        Server::start([says("draft </transcript>"), says("final")]).await,
        Server::start([grade(false), grade(true)]).await,
    );
    let rubric = Rubric::new("It has a total.", grader.model().build().unwrap());
    let state = run_to_end(worker.agent().middleware(rubric), State::new("report")).await;
    assert_eq!(state.answer().unwrap(), "final");
    assert_has(&worker.messages(1)[2]["content"], "Add the total.");
    let asked = prompt_of(&grader.requests()[0]).to_owned();
    assert!(
        asked.contains("It has a total.")
            && asked.contains("draft")
            && asked.matches("</transcript>").count() == 1
    );
}

#[tokio::test]
async fn work_that_never_passes_or_cannot_be_graded_is_no_success() {
    let worker = Server::answering(|_| says("draft")).await;
    let down = Scripted::json(401, json!({}));
    let grader = Server::start([grade(false), grade(false), down, grade(true)]).await;
    let rubric = Rubric::new("It has a total.", grader.model().build().unwrap()).max_attempts(2);
    let (agent, mut state) = (worker.agent().middleware(rubric).build().unwrap(), State::new("report"));
    for kind in [ErrorKind::InvalidResponse, ErrorKind::Unauthenticated] {
        assert_eq!(
            (agent.run(&mut state, &Context::new()).await.unwrap_err().kind(), state.answer()),
            (kind, None)
        );
        state = through_json(&state);
    }
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    assert_eq!(worker.requests().len(), 3);
}

#[tokio::test]
async fn a_subagent_has_only_the_tools_on_its_list() {
    let server =
        Server::start([calls(&[task("reader", "look")]), calls(&[write("/a")]), says("seen"), says("done")])
            .await;
    let reader = |tool: &str| Subagent::new("reader", "reads").only_tools(["ls", tool]);
    let state = run_to_end(server.agent().subagent(reader("grep")), State::new("go")).await;
    assert_eq!((tool_names(&server.requests()[1]), state.file_paths().len()), (vec!["ls", "grep"], 0));
    assert_has(
        server.agent().subagent(reader("gerp")).build().unwrap_err(),
        "no tool to allow named \"gerp\"",
    );
}
