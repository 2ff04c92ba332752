//! The one list that gives both the schemas and the dispatch, so that they cannot disagree.

use std::{collections::HashMap, sync::Arc};

use super::{Output, execute};
use crate::{Context, Error, ErrorKind, Invocation, Result, Tool, ToolError, ToolSpec};

const NAME_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct Registry {
    specs: Arc<Vec<ToolSpec>>,
    by_name: HashMap<String, Arc<dyn Tool>>,
}

impl Registry {
    pub(crate) fn new(tools: Vec<Arc<dyn Tool>>) -> Result<Self> {
        let (mut specs, mut by_name) = (Vec::new(), HashMap::new());
        for tool in tools {
            let spec = tool.spec();
            let name = &spec.name;
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
            if !(1..=NAME_BYTES).contains(&name.len()) || !name.bytes().all(allowed) {
                let message = format!(
                    "{name:?} cannot name a tool; use 1 to {NAME_BYTES} ASCII letters, digits, _ and -"
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
            if by_name.insert(name.clone(), tool).is_some() {
                return Err(Error::new(
                    ErrorKind::Config,
                    format!("two tools are named {name:?}; rename one"),
                ));
            }
            specs.push(spec);
        }
        Ok(Self { specs: Arc::new(specs), by_name })
    }

    pub(crate) fn specs(&self) -> &Arc<Vec<ToolSpec>> {
        &self.specs
    }

    pub(crate) fn runs_alone(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(|tool| tool.runs_alone())
    }

    pub(crate) async fn dispatch(&self, invocation: &Invocation, context: &Context) -> Output {
        let call = &invocation.call;
        let tool = self.by_name.get(&call.name).ok_or_else(|| self.missing(&call.name))?;
        if let Some(fault) = &call.malformed {
            return Err(ToolError::new(format!(
                "the call was not run, as its arguments are malformed or truncated: {fault}"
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
            execute::NAME => "Execution not available: this agent has no sandbox".to_owned(),
            _ => format!("{name:?} is not a valid tool"),
        };
        let names: Vec<_> = self.specs.iter().map(|spec| spec.name.as_str()).collect();
        ToolError::new(format!("{cause}. The tools are: {}", names.join(", ")))
    }
}
