//! The one list that gives both the schemas and the dispatch, so that they cannot disagree.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jsonschema::Validator;

use super::{EXECUTE, Output, on_demand, schema, slips};
use crate::{Context, Error, Invocation, Result, Tool, ToolCall, ToolError, ToolSpec, text::first_chars};

pub(crate) const NAME_BYTES: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct Registry {
    specs: Arc<Vec<ToolSpec>>,
    by_name: HashMap<String, Arc<dyn Tool>>,
    on_demand: Arc<Vec<ToolSpec>>,
    /// The schemas of which a model is not shown every rule, by their tools' names.
    validators: HashMap<String, Arc<Validator>>,
    /// The names of the application's own tools, whose calls a service audits.
    pub(crate) business_tools: HashSet<String>,
}

/// A tool, and how the model learns of it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) tool: Arc<dyn Tool>,
    pub(crate) on_demand: bool,
}

impl From<Arc<dyn Tool>> for Entry {
    fn from(tool: Arc<dyn Tool>) -> Self {
        Self { tool, on_demand: false }
    }
}

impl Registry {
    pub(crate) fn new(
        tools: impl IntoIterator<Item = Entry>,
        descriptions: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut registry = Self::default();
        let mut offered = Vec::new();
        let mut listed = Vec::new();
        for Entry { tool, on_demand } in tools {
            let mut spec = registry.add(tool)?;
            if let Some(description) = descriptions.get(&spec.name) {
                spec.description.clone_from(description);
            }
            if on_demand {
                listed.push(spec);
            } else {
                offered.push(spec);
            }
        }
        if !listed.is_empty() {
            registry.on_demand = Arc::new(listed.clone());
            offered.push(registry.add(Arc::new(on_demand::DescribeTools(listed)))?);
            offered.push(registry.add(Arc::new(on_demand::CallTool))?);
        }
        Ok(Self { specs: Arc::new(offered), ..registry })
    }

    fn add(&mut self, tool: Arc<dyn Tool>) -> Result<ToolSpec> {
        let spec = tool.spec();
        let name = &spec.name;
        check_name(name, "a tool")?;
        if spec.parameters["type"] != "object" {
            return Err(Error::config(format!(
                "the arguments of the tool {name:?} are not an object; use a struct"
            )));
        }
        if self.by_name.insert(name.clone(), tool).is_some() {
            return Err(Error::config(format!(
                "two tools are named {name:?}; rename one, or give its MCP server a prefix"
            )));
        }
        if *schema::portable(&spec.parameters) != spec.parameters
            && let Ok(validator) = jsonschema::validator_for(&spec.parameters)
        {
            self.validators.insert(name.clone(), Arc::new(validator));
        }
        Ok(spec)
    }

    pub(crate) fn specs(&self) -> &Arc<Vec<ToolSpec>> {
        &self.specs
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.by_name.keys()
    }

    /// The call that is really meant.
    pub(crate) fn resolve(&self, call: ToolCall) -> ToolCall {
        let is_offered = |inner: &ToolCall| self.on_demand.iter().any(|spec| spec.name == inner.name);
        let Some(mut inner) = on_demand::unwrapped(&call).filter(is_offered) else { return call };
        slips::mend(&mut inner, &self.on_demand);
        inner
    }

    pub(crate) fn runs_alone(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(|tool| tool.runs_alone())
    }

    pub(crate) fn is_repeatable(&self, call: &ToolCall) -> bool {
        self.by_name.get(&call.name).is_some_and(|tool| tool.is_repeatable(call))
    }

    pub(crate) async fn dispatch(&self, invocation: &Invocation, context: &Context) -> Output {
        let Some(host) = context.host().filter(|_| self.business_tools.contains(&invocation.call.name))
        else {
            return self.check_and_call(invocation, context).await;
        };
        let arguments = context.redactor().text(invocation.call.arguments.clone());
        let open = host.begin_call(invocation, arguments, context.reviewed_files.as_deref()).await?;
        let output = self.check_and_call(invocation, &context.clone().with(open.clone())).await;
        let outcome = match &output {
            Ok(_) => "ok",
            Err(ToolError::Paused) => "unknown",
            Err(_) => "failed",
        };
        host.end_call(&open, outcome).await;
        output
    }

    async fn check_and_call(&self, invocation: &Invocation, context: &Context) -> Output {
        let call = &invocation.call;
        let tool = self.by_name.get(&call.name).ok_or_else(|| self.missing(&call.name))?;
        if let Some(fault) = &call.malformed {
            return Err(ToolError::new(format!(
                "the call was not run, as its arguments are malformed or truncated: {fault}"
            )));
        }
        if let Some(validator) = self.validators.get(&call.name)
            && let Err(fault) = validator.validate(&call.parse()?)
        {
            let (place, fault) = (fault.instance_path().to_string(), fault.to_string());
            return Err(ToolError::new(format!(
                "wrong arguments for {} at `{place}`: {}",
                call.name,
                first_chars(&fault, 1000)
            )));
        }
        tool.call(invocation, context).await
    }

    pub(crate) async fn cancel(&self, invocation: &Invocation, context: &Context) -> Output {
        let tool = self.by_name.get(&invocation.call.name).ok_or_else(ToolError::cancelled)?;
        tool.cancel(invocation, context).await
    }

    fn missing(&self, name: &str) -> ToolError {
        let cause = match name {
            EXECUTE => "Execution not available: this agent cannot run commands".to_owned(),
            _ => format!("{name:?} is not a valid tool"),
        };
        let names: Vec<_> = self.specs.iter().map(|spec| spec.name.as_str()).collect();
        ToolError::new(format!("{cause}. The tools are: {}", names.join(", ")))
    }
}

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

pub(crate) fn check_name(name: &str, of: &str) -> Result<()> {
    if !(1..=NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_character) {
        return Err(Error::config(format!(
            "{name:?} cannot name {of}; use 1 to {NAME_BYTES} ASCII letters, digits, _ and -"
        )));
    }
    Ok(())
}
