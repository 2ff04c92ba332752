//! Turning the settings of one agent into its tools and its stack of middleware.

use std::sync::Arc;

use super::AgentBuilder;
use crate::{
    Agent, Error, Middleware, Profile, Result, Summarization, Tool,
    agent::Parts,
    backend::Files,
    middleware::{interrupt, memory, offload, skills, summarization},
    permissions::Rules,
    run::{
        EXECUTE, Entry, PYTHON, Registry,
        guards::{GuardedFiles, Guards},
    },
    tools,
};

/// The built-in middleware outside the caller's, and inside it.
pub(super) const OUTER: [&str; 2] = [offload::NAME, summarization::NAME];
pub(super) const INNER: [&str; 3] = [skills::NAME, memory::NAME, interrupt::NAME];
const PROSE_TOOLS: [&str; 4] = ["task", "start_async_task", "update_async_task", "write_todos"];
/// How much of a command's output is kept when it can be offloaded.
const OFFLOADED_OUTPUT_BYTES: u32 = 1 << 20;

impl AgentBuilder {
    pub(super) fn assemble(mut self, task: Option<Arc<dyn Tool>>) -> Result<Agent> {
        self.backend.result_chars = tools::bound::result_chars(self.model.info().context_window);
        let profile = Profile::of(&self.model.info(), &self.profiles);
        let is_excluded = |name: &str| {
            let is_in = |names: &Vec<String>| names.iter().any(|each| each == name);
            let is_allowed = self.allowed_tools.as_ref().is_none_or(is_in)
                || self.response_format.as_ref().is_some_and(|format| format.name == name);
            profile.excluded_tools.contains(name) || is_in(&self.excluded_tools) || !is_allowed
        };
        let rules = if self.permissions.is_empty() {
            None
        } else {
            let has_sandbox = self.backend.sandbox.is_some();
            Some(Rules::new(&self.permissions, has_sandbox, |path| self.backend.shell_reaches(path))?)
        };
        // An agent with no rules of its own may be run by one that has some.
        let files: Arc<dyn Files> = Arc::new(GuardedFiles::new(self.backend.clone()));
        let mut middleware = self.stack(&profile, files.clone(), !is_excluded("read_file"))?;
        let guards = Arc::new(Guards::new(&middleware, rules));
        // The hooks of a guard fail when they are called, so only `guards` keeps it.
        middleware.retain(|each| each.guard().is_none());
        let mut prose_tools = PROSE_TOOLS.map(String::from).to_vec();
        if let Some(format) = &self.response_format {
            let respond = format.middleware(&self.model.info())?;
            prose_tools.extend(respond.tools().iter().map(|tool| tool.spec().name));
            middleware.push(respond);
        }

        let mut built_in = if self.has_file_tools { tools::file_tools(files) } else { Vec::new() };
        let offloads = middleware.iter().any(|each| each.name() == Some(offload::NAME));
        let output_bytes = offloads.then_some(OFFLOADED_OUTPUT_BYTES);
        built_in
            .extend(self.backend.sandbox.clone().map(|sandbox| tools::execute_tool(sandbox, output_bytes)));
        if let Some(sandbox) =
            self.backend.sandbox.clone().filter(|_| self.has_python && !is_excluded(PYTHON))
        {
            self.check_python_is_gated()?;
            built_in.push(tools::python_tool(sandbox, output_bytes, None));
        }
        built_in.extend(task);
        built_in.extend(self.has_todos.then(|| Arc::new(tools::WriteTodos) as _));
        let kept = |entry: &Entry| !is_excluded(&entry.tool.spec().name);
        let of_middleware = middleware.iter().flat_map(|each| each.tools()).map(Entry::from);
        let entries =
            built_in.into_iter().map(Entry::from).chain(self.tools.clone()).chain(of_middleware).filter(kept);
        let mut tools = Registry::new(entries, &profile.descriptions)?;
        let own_tools = self.tools.iter().map(|entry| &entry.tool).chain(&self.skill_tools);
        tools.business_tools = own_tools.map(|tool| tool.spec().name).collect();

        let system = self.system.into_iter().chain(profile.base_prompt).chain(profile.prompt_suffix);
        Ok(Agent(Arc::new(Parts {
            name: self.name,
            model: self.model,
            system: system.filter(|part| !part.is_empty()).collect(),
            backend: self.backend,
            tools,
            middleware,
            limits: self.limits,
            guards,
            prose_tools,
        })))
    }

    fn check_python_is_gated(&self) -> Result<()> {
        let is_gated = |tool: &str| self.interrupts.iter().any(|rule| rule.tool == tool);
        if is_gated(EXECUTE) && !is_gated(PYTHON) {
            return Err(Error::config(
                "execute needs approval, but python can run the same commands; interrupt on python too",
            ));
        }
        Ok(())
    }

    fn stack(
        &self,
        profile: &Profile,
        readable: Arc<dyn Files>,
        can_read: bool,
    ) -> Result<Vec<Arc<dyn Middleware>>> {
        let added: Vec<_> = self.middleware.iter().chain(&profile.middleware).cloned().collect();
        let named = |name: &str| added.iter().filter(|each| each.name() == Some(name)).collect::<Vec<_>>();
        if let Some(name) = added.iter().filter_map(|each| each.name()).find(|name| named(name).len() > 1) {
            return Err(Error::config(format!("two middleware are named {name:?}; remove or rename one")));
        }
        let reads_files = self.has_file_tools && can_read;
        if !self.skills.is_empty() && !reads_files {
            return Err(Error::config("skills need the tool read_file; give the agent a backend"));
        }
        let built_in = |name: &str| -> Option<Arc<dyn Middleware>> {
            Some(match name {
                _ if !named(name).is_empty() => named(name)[0].clone(),
                offload::NAME if self.is_deep && can_read => Arc::new(offload::Offload),
                summarization::NAME if self.is_deep => Arc::new(Summarization::new()),
                skills::NAME if !self.skills.is_empty() => Arc::new(skills::Skills {
                    sources: self.skills.clone(),
                    readable: readable.clone(),
                    tools: self.skill_tools.clone(),
                }),
                memory::NAME if !self.memory.is_empty() => Arc::new(memory::Memory(self.memory.clone())),
                interrupt::NAME if !self.interrupts.is_empty() => {
                    Arc::new(interrupt::Approvals(self.interrupts.clone()))
                }
                _ => return None,
            })
        };
        let own = added.iter().filter(|each| !replaces_built_in(each)).cloned();
        let stack =
            OUTER.into_iter().filter_map(built_in).chain(own).chain(INNER.into_iter().filter_map(built_in));
        let is_excluded = |name: &str| {
            profile.excluded_middleware.iter().chain(&self.excluded_middleware).any(|each| each == name)
        };
        Ok(stack.filter(|each| !each.name().is_some_and(is_excluded)).collect())
    }
}

pub(super) fn replaces_built_in(middleware: &Arc<dyn Middleware>) -> bool {
    middleware.name().is_some_and(|name| OUTER.contains(&name) || INNER.contains(&name))
}
