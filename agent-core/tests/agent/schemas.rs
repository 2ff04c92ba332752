//! Tools' schemas that providers refuse, and the slips that models make in calls.

use agent_core::{Agent, Block, Context, Invocation, State, Status, Tool, ToolError, ToolSpec};
use serde_json::{Value, json};

use crate::{replies::*, server::*};

/// Returns the arguments that it gets.
struct Echo(Value);

#[agent_core::async_trait]
impl Tool for Echo {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new("echo", "", self.0.clone())
    }

    async fn call(&self, invocation: &Invocation, _: &Context) -> Result<Vec<Block>, ToolError> {
        Ok(vec![Block::text(invocation.call.parse::<Value>()?.to_string())])
    }
}

#[tokio::test]
async fn a_schema_is_adapted_and_calls_are_checked_against_the_original() {
    let by_name =
        json!({"properties": {"name": {"type": "string", "pattern": "^\\p{L}+$"}}, "required": ["name"]});
    let by_id = json!({"properties": {"id": {"type": "integer"}}, "required": ["id"]});
    let schema =
        json!({"type": "object", "oneOf": [{"$ref": "#/$defs/name"}, by_id], "$defs": {"name": by_name}});
    for provider in PROVIDERS {
        let tried = [json!({"name": "Zoë"}), json!({"name": "R2"}), json!({"name": "a", "id": 1}), json!({})];
        let calls = tried.map(|arguments| reply(provider, "", Some(("c", "echo", arguments)), Stop::Normal));
        let server = Server::start(calls.into_iter().chain([answer(provider, "done")])).await;
        let agent = Agent::plain(server.of(provider).build().unwrap()).tool(Echo(schema.clone()));
        let state = run_to_end(agent, State::new("go")).await;
        assert_eq!(
            Vec::from_iter(results(&state).iter().map(|result| result.is_error)),
            [false, true, true, true]
        );
        let offered = server.requests()[0]["tools"].to_string();
        ["\"id\":{\"type\":\"integer\"}", "It must match", "one of these sets"]
            .into_iter()
            .for_each(|part| assert_has(&offered, part));
    }
}

#[tokio::test]
async fn alternatives_of_any_kind_and_depth_keep_their_properties() {
    let with = |name: &str| json!({"properties": {name: {"type": "string"}}, "required": [name]});
    for (outer, inner, required) in [("allOf", "oneOf", json!(["a"])), ("anyOf", "allOf", json!([]))] {
        let schema = json!({"type": "object", outer: [with("a"), {inner: [with("b"), with("c")]}]});
        let server = Server::start([says("done")]).await;
        run_to_end(Agent::plain(server.model().build().unwrap()).tool(Echo(schema)), State::new("go")).await;
        let sent = &server.requests()[0]["tools"][0]["function"]["parameters"];
        assert_eq!(Vec::from_iter(sent["properties"].as_object().unwrap().keys()), ["a", "b", "c"]);
        assert_eq!(sent["required"], required);
    }
}

#[tokio::test]
async fn a_schema_is_made_plain_for_a_server_that_refuses_its_keywords() {
    let node = json!({"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}});
    let schema = json!({"type": "object", "properties": {"kind": {"type": "string", "const": "a"}, "node": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}});
    let server = Server::answering(|request| match request.to_string().contains("$ref") {
        true => refusal(400, "Unknown name \"$ref\" at 'tools[0].function_declarations[0].parameters'"),
        false => says("done"),
    })
    .await;
    run_to_end(Agent::plain(server.of("gemini").build().unwrap()).tool(Echo(schema)), State::new("go")).await;
    let sent = &server.requests()[1]["tools"][0]["function"]["parameters"]["properties"];
    assert_eq!(
        (&sent["kind"]["enum"], &sent["node"]["properties"]["next"]["type"]),
        (&json!(["a"]), &json!("object"))
    );
}

#[tokio::test]
async fn harmless_slips_are_mended_and_nothing_else_is_changed() {
    let properties = json!({
        "n": {"type": "integer"}, "on": {"type": ["boolean", "null"]}, "text": {"type": "string"},
        "mode": {"type": "string", "enum": ["count"]}, "list": {"type": "array", "items": {"type": "integer"}},
    });
    let cases = [
        ("echo", r#"{"n": "1", "on": "True", "text": 7}"#, r#"{"n":1,"on":true,"text":"7"}"#),
        (
            "echo",
            r#"{"n": 30.0, "mode": "Count", "list": "[1, \"2.0\"]"}"#,
            r#"{"n":30,"mode":"count","list":[1,2]}"#,
        ),
        ("echo", r#"{"n": "", "text": null, "on": null}"#, r#"{"on":null}"#),
        ("echo", r#"{"text": "007", "n": 1.5, "other": "1"}"#, r#"{"text":"007","n":1.5,"other":"1"}"#),
        ("echo", r#"{"text": ""}"#, r#"{"text":""}"#),
        ("functions.echo", r#""{\"n\": 1}""#, r#"{"n":1}"#),
        ("Echo<|channel|>commentary", "```json\n{\"text\": \"a\nb\"}\n```", r#"{"text":"a\nb"}"#),
        ("default_api:echo", r#"{}{"n": 1}"#, r#"{"n":1}"#),
        ("echo", "null", "{}"),
    ];
    for (name, arguments, expected) in cases {
        let call =
            fragment(json!({"index": 0, "id": "a", "function": {"name": name, "arguments": arguments}}));
        let server = Server::start([Scripted::chunks([call, finish("tool_calls")]), says("done")]).await;
        let agent = server.agent().tool(Echo(json!({"type": "object", "properties": properties})));
        assert_eq!(result_texts(&run_to_end(agent, State::new("go")).await), [expected], "{arguments}");
    }
}

#[tokio::test]
async fn a_slip_in_a_name_gets_past_no_approval() {
    let server = Server::start([calls(&[("functions.write_file", write("/a").1)])]).await;
    let agent = server.agent().interrupt_on("write_file").build().unwrap();
    assert_eq!(agent.run(&mut State::new("go"), &Context::new()).await.unwrap(), Status::Paused);
}
