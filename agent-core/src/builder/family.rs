//! Building an agent together with its subagents, and the checks that need them all.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    AgentBuilder,
    assemble::{INNER, OUTER, replaces_built_in},
};
use crate::{
    Agent, Error, Profile, Result, Subagent,
    agent::Limits,
    middleware::interrupt,
    run::{EXECUTE, check_name},
    subagents::{
        GENERAL_PURPOSE, SubagentSettings,
        task::{self, Runner, Task},
    },
    tools::BUILT_IN_NAMES,
};

const GENERAL_DESCRIPTION: &str = "has your tools; for any task of many steps, such as a wide search.";
const GENERAL_PROMPT: &str = "Another agent has handed you a task. Do all of it, without asking questions. It sees only \
    your last message, so put every finding and the path of every file that it needs there.";

pub(super) fn build(parent: AgentBuilder) -> Result<Agent> {
    let mut subagents = parent.subagents.clone();
    let wants_general = Profile::of(&parent.model.info(), &parent.profiles).general_purpose;
    if wants_general.unwrap_or(parent.has_general_purpose)
        && subagents.iter().all(|each| each.name != GENERAL_PURPOSE)
    {
        subagents.insert(0, Subagent::new(GENERAL_PURPOSE, GENERAL_DESCRIPTION).system(GENERAL_PROMPT));
    }
    let mut offered = Vec::<(String, String)>::new();
    for Subagent { name, description, own, .. } in &subagents {
        check_name(name, "a subagent")?;
        if offered.iter().any(|(taken, _)| taken == name) {
            return Err(Error::config(format!("two subagents are named {name:?}; rename one")));
        }
        let note =
            if own.as_ref().is_some_and(|own| own.is_fork) { " It sees this conversation." } else { "" };
        offered.push((name.clone(), format!("{description}{note}")));
    }

    let mut runners = Vec::new();
    let mut settings = vec![parent.clone()];
    for Subagent { name, prebuilt, own, .. } in subagents {
        let in_subagent = |error: Error| error.context(format!("in the subagent {name}"));
        runners.push(match (prebuilt, own) {
            (Some(_), Some(_)) => {
                return Err(in_subagent(Error::config("it is prebuilt, so it takes no other settings")));
            }
            (Some(runner), None) => runner,
            (None, own) => {
                let own = own.unwrap_or_default();
                // A fork is offered a `task` tool that refuses, so that its requests begin as its parent's do.
                let refusing = own
                    .is_fork
                    .then(|| Arc::new(Task { offered: offered.clone(), runners: Vec::new() }) as _);
                let kind = if own.is_fork { Runner::Fork } else { Runner::Isolated };
                let child = derive(&parent, &name, own);
                settings.push(child.clone());
                // A fault that it inherits is the parent's to report.
                kind(child.assemble(refusing).map_err(|error| {
                    parent.clone().assemble(None).err().unwrap_or_else(|| in_subagent(error))
                })?)
            }
        });
    }
    check_names(&settings, &runners)?;
    parent.assemble((!runners.is_empty()).then(|| Arc::new(Task { offered, runners }) as _))
}

/// Makes a subagent's settings from its parent's and its own. The parent's guards are left out, since they
/// reach a subagent through its context.
fn derive(parent: &AgentBuilder, name: &str, own: SubagentSettings) -> AgentBuilder {
    let is_general = name == GENERAL_PURPOSE;
    let is_fork = own.is_fork;
    let parent = parent.clone();
    let inherited = parent.middleware.into_iter().filter(|each| {
        let is_replaced =
            each.name().is_some() && own.middleware.iter().any(|other| other.name() == each.name());
        let is_wanted = match each.name() {
            // It would take the place of the subagent's own approvals. Its gate binds in any case.
            Some(interrupt::NAME) => own.interrupts.is_none(),
            _ => is_fork || each.covers_subagents() || (is_general && replaces_built_in(each)),
        };
        is_wanted && !is_replaced && each.guard().is_none()
    });
    let middleware = inherited.collect::<Vec<_>>().into_iter().chain(own.middleware).collect();
    AgentBuilder {
        name: name.into(),
        model: own.model.unwrap_or(parent.model),
        system: parent.system.into_iter().filter(|_| is_fork).chain(own.system).collect(),
        has_todos: parent.has_todos && is_fork,
        // A subagent that may not run commands must not run them through Python.
        has_python: parent.has_python && !own.excluded_tools.iter().any(|name| name == EXECUTE),
        tools: own.tools.unwrap_or(parent.tools),
        allowed_tools: own.allowed_tools,
        excluded_tools: [parent.excluded_tools, own.excluded_tools].concat(),
        middleware,
        skills: parent.skills.into_iter().filter(|_| is_general || is_fork).chain(own.skills).collect(),
        memory: if is_fork { parent.memory } else { Vec::new() },
        permissions: own.permissions.unwrap_or_default(),
        interrupts: own.interrupts.unwrap_or_default(),
        response_format: own.response_format,
        // The parent's limits on tokens and time already hold its subagents.
        limits: Limits { tokens: None, time: None, ..parent.limits },
        ..parent
    }
}

/// Refuses settings that name a tool or middleware which no agent of the family has. A misspelt name would
/// otherwise leave a tool unguarded or in place, with no sign.
fn check_names(family: &[AgentBuilder], runners: &[Runner]) -> Result<()> {
    let mut tools = Vec::new();
    let mut middleware = Vec::new();
    tools.extend(BUILT_IN_NAMES.into_iter().chain([task::NAME]).map(String::from));
    middleware.extend(OUTER.into_iter().chain(INNER).map(String::from));
    for runner in runners {
        if let Runner::Isolated(agent) = runner {
            tools.extend(agent.0.tools.names().cloned());
        }
    }
    for agent in family {
        let added =
            agent.middleware.iter().chain(agent.profiles.iter().flat_map(|(_, profile)| &profile.middleware));
        let own = agent.tools.iter().map(|entry| entry.tool.clone()).chain(agent.skill_tools.clone());
        tools.extend(own.chain(added.clone().flat_map(|each| each.tools())).map(|tool| tool.spec().name));
        middleware.extend(added.filter_map(|each| each.name()).map(String::from));
    }
    let check_tool =
        |name: &String, what| if family[0].lacks_tools { Ok(()) } else { check_known(&tools, name, what) };
    for agent in family {
        for name in agent.allowed_tools.iter().flatten() {
            check_tool(name, "tool to allow named")?;
        }
        for rule in &agent.interrupts {
            check_tool(&rule.tool, "tool to interrupt on named")?;
            if rule.allowed.as_ref().is_some_and(Vec::is_empty) {
                return Err(Error::config(format!(
                    "no decision is allowed for {}; allow at least one",
                    rule.tool
                )));
            }
        }
        for name in &agent.excluded_tools {
            check_tool(name, "tool to exclude named")?;
        }
        for name in agent.middleware.iter().flat_map(|each| each.concerns()) {
            check_tool(&name, "tool named")?;
        }
        let of_profile = Profile::of(&agent.model.info(), &agent.profiles).excluded_middleware;
        for name in agent.excluded_middleware.iter().chain(&of_profile) {
            check_known(&middleware, name, "middleware to exclude named")?;
        }
    }
    Ok(())
}

fn check_known(known: &[String], name: &String, what: &str) -> Result<()> {
    if known.contains(name) {
        return Ok(());
    }
    let sorted: BTreeSet<_> = known.iter().map(String::as_str).collect();
    let names = Vec::from_iter(sorted).join(", ");
    Err(Error::config(format!("there is no {what} {name:?}; the names are: {names}")))
}
