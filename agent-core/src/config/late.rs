//! An MCP server that was down when the agent service started. Runs go on without its tools until it is up.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::schema;
use crate::{AgentBuilder, Error, McpServer, Tool};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub(super) struct LateServer {
    tools: Arc<OnceLock<Vec<Arc<dyn Tool>>>>,
    is_for_agent: bool,
    is_on_demand: bool,
    /// The subagents that name it.
    subagents: Vec<String>,
}

impl LateServer {
    /// Goes on trying to connect, for as long as the result is kept.
    pub(super) fn wait_for(server: McpServer, name: &str, keys: &schema::Agent, cause: &Error) -> Self {
        tracing::warn!("{cause}; the agent goes on without its tools until it answers");
        let tools = Arc::new(OnceLock::new());
        let (wanted, own_name) = (Arc::downgrade(&tools), name.to_owned());
        tokio::spawn(async move {
            let mut pause = FIRST_PAUSE;
            while wanted.strong_count() > 0 {
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
                if let (Ok(found), Some(tools)) = (server.clone().connect().await, wanted.upgrade()) {
                    tracing::info!("the MCP server [mcp.{own_name}] answers now");
                    tools.get_or_init(|| found);
                    return;
                }
            }
        });
        let users =
            keys.subagents.iter().filter(|table| table.mcp.iter().flatten().any(|named| named == name));
        let subagents = users.map(|table| table.name.clone()).collect();
        Self {
            tools,
            is_for_agent: !keys.mcp[name].subagents_only,
            is_on_demand: keys.mcp[name].on_demand,
            subagents,
        }
    }

    pub(super) fn add_to(&self, builder: AgentBuilder) -> AgentBuilder {
        let Some(tools) = self.tools.get() else { return builder.lacking_tools() };
        let builder = builder.subagent_tools(&self.subagents, tools);
        match (self.is_for_agent, self.is_on_demand) {
            (false, _) => builder,
            (true, false) => builder.tools(tools.clone()),
            (true, true) => builder.tools_on_demand(tools.clone()),
        }
    }
}
