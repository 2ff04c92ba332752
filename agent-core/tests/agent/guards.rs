//! Call limits, approvals and permissions bind every kind of subagent.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use agent_core::{
    AgentBuilder, CallLimit, Checkpoints, Context, Decision, DecisionKind, Gate, InMemory, InterruptOn,
    Message, Middleware, Permission, Profile, Result, State, Status, Subagent, Thread, ThreadInfo, ToolCall,
    async_trait, backend::DiskFiles, tool,
};
use serde_json::{Value, json};

use crate::{execute::Recorder, server::*};

const KINDS: [&str; 6] = ["general-purpose", "custom", "fork", "prebuilt", "workflow", "nested"];

fn publish() -> (&'static str, Value) {
    ("publish", json!({"text": ""}))
}

/// A model whose parent makes `first` calls, and whose subagents make `then` calls and report the results.
async fn family_model(first: Vec<(&'static str, Value)>, then: Vec<(&'static str, Value)>) -> Server {
    Server::answering(move |request| {
        let messages = request["messages"].as_array().unwrap();
        let prompt =
            messages.iter().rfind(|message| message["role"] == "user").unwrap()["content"].to_string();
        if messages.last().unwrap()["role"] == "tool" {
            says(&results_in(request).join("\n"))
        } else if prompt.contains("pass it on") {
            calls(&[task("general-purpose", "work")])
        } else if prompt.contains("work") {
            calls(&then)
        } else {
            calls(&first)
        }
    })
    .await
}

fn hand_to(kind: &str) -> (&'static str, Value) {
    task(kind, if kind == "nested" { "pass it on" } else { "work" })
}

/// An agent with a subagent of each kind, and the number of times that any of them has published.
/// `declared` and `built` give the subagents settings of their own.
fn family(
    server: &Server,
    declared: impl Fn(Subagent) -> Subagent,
    built: impl Fn(AgentBuilder) -> AgentBuilder,
) -> (AgentBuilder, Arc<AtomicUsize>) {
    let published = Arc::new(AtomicUsize::new(0));
    let count = published.clone();
    let base = server.agent().tool(tool("publish", "", move |_: Text, _| {
        count.fetch_add(1, Ordering::SeqCst);
        async { Ok("published") }
    }));
    let other = built(base.clone()).build().unwrap();
    let step = other.clone();
    let workflow = Subagent::workflow("workflow", "", move |task, context| {
        let step = step.clone();
        async move { Ok(step.delegate("step", task, &context).await?.answer().unwrap()) }
    });
    let agent = base
        .subagent(declared(Subagent::new("custom", "")))
        .subagent(declared(Subagent::new("fork", "").fork()))
        .subagent(Subagent::prebuilt("prebuilt", "", other.clone()))
        .subagent(workflow.repeatable())
        .subagent(Subagent::prebuilt("nested", "", other));
    (agent, published)
}

fn plain_family(server: &Server) -> (AgentBuilder, Arc<AtomicUsize>) {
    family(server, |subagent| subagent, |agent| agent)
}

#[tokio::test]
async fn a_tool_limit_counts_every_kind_of_subagent() {
    for kind in KINDS {
        let server = family_model(vec![publish(), hand_to(kind)], vec![publish()]).await;
        let (agent, published) = plain_family(&server);
        let state = run_to_end(agent.middleware(CallLimit::tool("publish", 1)), State::new("go")).await;
        assert_eq!(published.load(Ordering::SeqCst), 1, "{kind}");
        assert_has(&result_texts(&state)[1], "the limit of 1 calls is reached");
    }
}

#[tokio::test]
async fn parallel_subagents_share_limits_for_a_prompt_and_for_a_thread() {
    let server = family_model(KINDS.map(hand_to).into(), vec![publish(), publish()]).await;
    let (agent, published) = plain_family(&server);
    let agent = agent
        .middleware(CallLimit::tool("publish", 3))
        .middleware(CallLimit::tool("publish", 5).per_thread());
    let mut state = State::default();
    for total in [3, 5, 5] {
        state.prompt(Message::user("go"));
        state = run_to_end(agent.clone(), through_json(&state)).await;
        assert_eq!(published.load(Ordering::SeqCst), total);
    }
}

#[tokio::test]
async fn a_call_that_a_subagents_own_limit_refuses_costs_its_parent_nothing() {
    let script = [
        calls(&[task("custom", "")]),
        calls(&[publish(), publish(), publish()]),
        says("tried"),
        calls(&[publish(), publish()]),
        says("done"),
    ];
    let server = Server::start(script).await;
    let (agent, published) =
        family(&server, |subagent| subagent.middleware(CallLimit::tool("publish", 1)), |agent| agent);
    let state = run_to_end(agent.middleware(CallLimit::tool("publish", 2)), State::new("go")).await;
    assert_eq!(published.load(Ordering::SeqCst), 2);
    assert_eq!(result_texts(&state)[1], "published");
}

#[tokio::test]
async fn a_model_limit_counts_parallel_subagents() {
    let server = family_model(KINDS.map(hand_to).into(), vec![publish()]).await;
    let state = run_to_end(plain_family(&server).0.middleware(CallLimit::model(4)), State::new("go")).await;
    assert_eq!(server.requests().len(), 4);
    assert_has(state.answer().unwrap(), "limit of 4 model calls");
}

#[tokio::test]
async fn a_failed_model_call_does_not_count() {
    let server = Server::start([Scripted::body(400, "text/plain", "no"), says("done")]).await;
    let (agent, mut state) = (server.agent().middleware(CallLimit::model(1)), State::new("go"));
    agent.clone().build().unwrap().run(&mut state, &Context::new()).await.unwrap_err();
    assert_eq!(run_to_end(agent, state).await.answer().unwrap(), "done");
}

#[tokio::test]
async fn a_paused_call_counts_once_however_many_follow_it() {
    let mut many = vec![("ls", json!({"path": "/"})); 40];
    many.push(task("general-purpose", ""));
    let script = [calls(&[task("nested", "")]), calls(&many), calls(&[publish()])];
    let server = Server::start(script.into_iter().chain(["a", "b", "c"].map(says))).await;
    let (agent, published) = plain_family(&server);
    let agent = agent.interrupt_on("publish").middleware(CallLimit::tools(43));
    let mut state = State::new("go");
    let paused = agent.clone().build().unwrap().run(&mut state, &Context::new()).await.unwrap();
    assert_eq!(paused, Status::Paused);
    let mut state = through_json(&state);
    state.decide_all([Decision::Approve]).unwrap();
    assert_eq!(result_texts(&run_to_end(agent, state).await), ["b"]);
    assert_eq!(published.load(Ordering::SeqCst), 1);
}

/// A store that takes only so many writes, as if its process then died.
struct Dying(InMemory, AtomicUsize);

#[async_trait]
impl Checkpoints for Dying {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        match self.1.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)) {
            Ok(_) => self.0.append(info, records).await,
            Err(_) => Err(agent_core::Error::new(agent_core::ErrorKind::Storage, "dead")),
        }
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        self.0.records(id).await
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        self.0.threads().await
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        self.0.delete_thread(id).await
    }
}

#[tokio::test]
async fn no_crash_takes_a_family_past_its_limit() {
    let server = family_model(["general-purpose", "nested"].map(hand_to).into(), vec![publish()]).await;
    for writes in 1.. {
        let (agent, published) = plain_family(&server);
        let agent = agent.middleware(CallLimit::tool("publish", 1)).build().unwrap();
        let store = InMemory::new();
        let mut thread = Thread::open(Dying(store.clone(), writes.into()), "t").await.unwrap();
        thread.state_mut().prompt(Message::user("go"));
        if thread.run(&agent, &Context::new()).await.is_ok() {
            assert!(writes > 4 && published.load(Ordering::SeqCst) == 1);
            break;
        }
        let mut thread = Thread::open(store, "t").await.unwrap();
        assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
        assert_eq!(published.load(Ordering::SeqCst), 1, "after {writes} writes");
    }
}

/// Middleware with a name, which gates one tool.
#[derive(Clone)]
struct Gating(&'static str, &'static str);

#[async_trait]
impl Middleware for Gating {
    fn name(&self) -> Option<&str> {
        Some(self.0)
    }

    async fn gate(&self, call: &ToolCall, _: &Context) -> Result<Option<Gate>> {
        Ok((call.name == self.1).then(|| Gate::new("Sure?")))
    }
}

async fn waiting_tools(agent: AgentBuilder) -> Vec<String> {
    let mut state = State::new("go");
    assert_eq!(agent.build().unwrap().run(&mut state, &Context::new()).await.unwrap(), Status::Paused);
    state.approvals().into_iter().map(|approval| approval.call.name).collect()
}

#[tokio::test]
async fn a_subagent_adds_gates_and_drops_none() {
    for kind in &KINDS[1..] {
        let server = family_model(vec![hand_to(kind)], vec![publish(), write("/a")]).await;
        let own_gates = || {
            family(
                &server,
                |subagent| subagent.interrupt_on(["write_file"]),
                |agent| agent.interrupt_on("write_file"),
            )
            .0
        };
        let replacement = Gating("approvals", "write_file");
        let own_middleware = family(
            &server,
            |subagent| subagent.middleware(replacement.clone()),
            |agent| agent.middleware(replacement.clone()),
        );
        for agent in [
            own_gates().interrupt_on("publish"),
            own_gates().middleware(Gating("mine", "publish")),
            own_middleware.0.interrupt_on("publish"),
        ] {
            assert_eq!(waiting_tools(agent).await, ["publish", "write_file"], "{kind}");
        }
    }
}

#[tokio::test]
async fn the_profile_of_a_subagents_model_drops_no_gate() {
    let server = family_model(vec![hand_to("custom")], vec![publish()]).await;
    let other = agent_core::ApiModel::builder("openai-chat:other").base_url(&server.url).build().unwrap();
    let (agent, _) = family(&server, |subagent| subagent.model(other.clone()), |agent| agent);
    let agent = agent.profile("openai-chat:other", Profile::new().without_middleware("approvals"));
    assert_eq!(waiting_tools(agent.interrupt_on("publish")).await, ["publish"]);
}

#[tokio::test]
async fn a_subagent_can_only_narrow_the_decisions() {
    use DecisionKind::*;
    let server = family_model(vec![hand_to("custom")], vec![publish()]).await;
    let cases: [(&[_], &[_], &[_]); 3] = [
        (&[Approve, Reject], &[Approve, Edit, Reject, Respond], &[Approve, Reject]),
        (&[Approve, Edit, Reject], &[Approve], &[Approve, Reject]),
        (&[Approve], &[Edit], &[Reject]),
    ];
    let rule = |allowed: &[DecisionKind]| InterruptOn::new("publish").allow(allowed.to_vec());
    for (parents, own, allowed) in cases {
        let (agent, _) = family(&server, |subagent| subagent.interrupt_on([rule(own)]), |agent| agent);
        let mut state = State::new("go");
        let _ = agent
            .interrupt_on(rule(parents))
            .build()
            .unwrap()
            .run(&mut state, &Context::new())
            .await
            .unwrap();
        assert_eq!(state.approvals()[0].gate.allowed, allowed);
    }
}

#[tokio::test]
async fn a_subagent_adds_permissions_and_drops_none() {
    let folder = tempfile::tempdir().unwrap();
    let own = || [Permission::deny(["/own"]), Permission::allow(["/**"])];
    for kind in &KINDS[1..] {
        let made = ["/parents", "/own", "/asked"].map(write);
        let server = family_model(vec![hand_to(kind)], made.into()).await;
        let on_disk = |agent: AgentBuilder| agent.files(DiskFiles::new(folder.path()).unwrap());
        let (agent, _) = family(
            &server,
            |subagent| subagent.permissions(own()),
            |agent| own().into_iter().fold(on_disk(agent), AgentBuilder::permission),
        );
        let agent =
            agent.permission(Permission::deny(["/parents"])).permission(Permission::interrupt(["/asked"]));
        let mut state = State::new("go");
        let _ = agent.clone().build().unwrap().run(&mut state, &Context::new()).await.unwrap();
        state.decide_all([Decision::Approve]).unwrap();
        let report = result_texts(&run_to_end(agent, state).await).remove(0);
        for part in ["denied for write on /parents", "denied for write on /own", "Updated file /asked"] {
            assert_has(&report, part);
        }
    }
}

#[tokio::test]
async fn a_subagents_shell_cannot_get_round_a_rule() {
    let command = ("execute", json!({"command": "cat /workspace/secret"}));
    let server = family_model(vec![hand_to("prebuilt")], vec![command]).await;
    let sandbox = Recorder::succeeding();
    let (agent, _) = family(&server, |subagent| subagent, |agent| agent.sandbox(sandbox.clone()));
    let agent = agent.files(sandbox.clone()).permission(Permission::deny(["/workspace/secret"]));
    assert_has(&result_texts(&run_to_end(agent, State::new("go")).await)[0], "could get round a permission");
    assert!(sandbox.commands().is_empty());
}
