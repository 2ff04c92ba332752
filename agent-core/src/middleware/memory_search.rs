//! The `search_memory` tool, which finds the model's notes by what they mean.

use std::{fmt::Write, sync::Arc};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use crate::{
    Context, Embedder, ErrorKind, Invocation, Middleware, Result, SearchHit, SearchResults, Tool, ToolCall,
    ToolError, ToolSpec,
    backend::{Files, StoreFiles},
    path,
    run::{Output, guards::GuardedFiles, object_schema, text_output},
};

pub(crate) const USUAL_HITS: usize = 5;
pub(crate) const MOST_HITS: usize = 50;

/// Gives an agent and its subagents the tool `search_memory`, for the routes of their backend that are in a store.
#[derive(Clone)]
#[must_use]
pub struct MemorySearch {
    embedder: Arc<dyn Embedder>,
    routes: Vec<(String, StoreFiles)>,
}

#[derive(Deserialize)]
struct Arguments {
    query: String,
    limit: Option<usize>,
}

impl MemorySearch {
    /// A search with no routes yet.
    pub fn new(embedder: Arc<dyn Embedder>) -> Self {
        Self { embedder, routes: Vec::new() }
    }

    /// Searches `files`, which the agent's backend has at `prefix`.
    pub fn route(mut self, prefix: &str, files: StoreFiles) -> Self {
        self.routes.push((prefix.trim_end_matches('/').into(), files));
        self
    }

    /// Searches every route. Each hit has its whole path as its key.
    pub(crate) async fn search(&self, query: &str, limit: usize, context: &Context) -> Result<SearchResults> {
        let mut all = SearchResults::default();
        for (prefix, files) in &self.routes {
            let found = files.search(query, limit, &*self.embedder, context).await?;
            all.unsearched += found.unsearched;
            all.hits.extend(
                found.hits.into_iter().map(|hit| SearchHit { key: path::join(prefix, &hit.key), ..hit }),
            );
        }
        all.keep_best(limit);
        Ok(all)
    }
}

impl Middleware for MemorySearch {
    fn name(&self) -> Option<&str> {
        Some("memory_search")
    }

    fn covers_subagents(&self) -> bool {
        true
    }

    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(SearchMemory(self.clone()))]
    }
}

struct SearchMemory(MemorySearch);

#[async_trait]
impl Tool for SearchMemory {
    fn spec(&self) -> ToolSpec {
        let folders: Vec<_> = self.0.routes.iter().map(|(prefix, _)| format!("{prefix}/")).collect();
        let description = format!(
            "Search the files under {}, which last from one conversation to the next, by meaning rather than by \
             exact words. Returns the closest passage of each file, even if none is relevant.",
            folders.join(" and ")
        );
        let properties = json!({
            "query": {"type": "string", "description": "A question, or a description of what to find."},
            "limit": {"type": "integer", "description": "Most files to return. Default 5."},
        });
        ToolSpec::new("search_memory", description, object_schema(properties, &["query"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { query, limit } = invocation.call.parse()?;
        let limit = limit.unwrap_or(USUAL_HITS).clamp(1, MOST_HITS);
        let has_rules = !context.scope.guards.rules().is_empty();
        // Files that the permissions hide must not use up the limit.
        let found = match self.0.search(&query, if has_rules { MOST_HITS } else { limit }, context).await {
            Ok(found) => found,
            Err(error) if matches!(error.kind(), ErrorKind::Storage | ErrorKind::BackendUnavailable) => {
                return Err(error.into());
            }
            Err(error) => {
                return Err(ToolError::new(format!("nothing was searched: {error}. grep still works")));
            }
        };
        let readable = GuardedFiles::new(context.scope.backend.clone());
        let mut text = String::new();
        let mut shown = 0;
        for SearchHit { key, line, text: passage, score } in &found.hits {
            if shown < limit && (!has_rules || readable.read(key, 0, 1, context).await.is_ok()) {
                shown += 1;
                let _ = writeln!(text, "@@ {key}, line {line}, similarity {score:.2}\n{passage}");
            }
        }
        if shown == 0 {
            text += "No files were found.\n";
        }
        if found.unsearched > 0 {
            let count = found.unsearched;
            let _ = write!(
                text,
                "[{count} files are binary, very large or not indexed yet, and were not searched in full.]"
            );
        }
        text_output(text.trim_end())
    }
}
