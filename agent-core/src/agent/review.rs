//! Finds out whether a call must wait for a person, and which files a reviewer of it would be shown.

use serde_json::Value;

use crate::{
    Context, Gate, Result, ToolCall,
    backend::Files,
    conversation::ReviewedFiles,
    error::BackendErrorKind,
    path,
    run::{Registry, guards::GuardedFiles},
};

/// Each text that may be a path costs a call to the backend.
const MOST_PATHS: usize = 256;

pub(super) async fn gate(call: &ToolCall, tools: &Registry, context: &Context) -> Result<Option<Gate>> {
    let Some(mut gate) = context.scope.guards.gate(call, context).await? else { return Ok(None) };
    if gate.needs_reviewer && tools.business_tools.contains(&call.name) {
        gate.files = Some(named_files(call, context).await?);
    }
    Ok(Some(gate))
}

async fn named_files(call: &ToolCall, context: &Context) -> Result<ReviewedFiles> {
    // The user sees the hashes, so a file that the permissions hide gets none.
    let files = GuardedFiles::new(context.scope.backend.clone());
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    let mut texts: Vec<_> = texts(&arguments).collect();
    // A long list of recipients must not crowd out the attachment.
    texts.sort_by_key(|text| (text.contains(['@', '\n']), !text.contains(['/', '.'])));
    let paths = texts.into_iter().filter_map(|text| path::absolute(files.working_directory(), text).ok());
    let mut named = ReviewedFiles::default();
    for path in paths.take(MOST_PATHS).collect::<Vec<_>>() {
        match files.download(&path, context).await {
            Ok(content) => named.add(path, &content),
            Err(error) if error.kind() == BackendErrorKind::Unavailable => return Err(error.into()),
            // Most arguments are not paths.
            Err(_) => {}
        }
    }
    Ok(named)
}

fn texts(value: &Value) -> Box<dyn Iterator<Item = &str> + Send + '_> {
    match value {
        Value::Array(items) => Box::new(items.iter().flat_map(texts)),
        Value::Object(fields) => Box::new(fields.values().flat_map(texts)),
        other => Box::new(other.as_str().into_iter()),
    }
}
