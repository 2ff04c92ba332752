//! Running the tool calls of one reply.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::Semaphore;

use crate::{
    Block, Context, Event, Invocation, NextTool, Result, ToolCall, ToolError, ToolResult,
    state::PendingCall,
    tools::{Registry, bound},
};

const CONCURRENT_CALLS: usize = 16;
/// How long a tool has to stop its work. A service that is down must not hold up a cancel for long.
const CANCEL_GRACE: Duration = Duration::from_secs(10);

/// Gives every call a result, unless one fails fatally: then those with none are left to a later step.
pub(crate) async fn run(calls: &mut [PendingCall], next: NextTool<'_>, context: &Context) -> Result<()> {
    if let Some(result) = context.unless_cancelled(dispatch_all(calls, next, context)).await {
        return result;
    }
    // Calls that this step never reached are cancelled too: an earlier process may have begun them.
    let unfinished = calls.iter_mut().filter(|call| call.result.is_none());
    join_all(unfinished.map(|call| cancel(call, next, context))).await;
    Ok(())
}

async fn dispatch_all(calls: &mut [PendingCall], next: NextTool<'_>, context: &Context) -> Result<()> {
    let shares = |call: &PendingCall| !next.tools.runs_alone(&call.invocation.call.name);
    let slots = Semaphore::new(CONCURRENT_CALLS);
    for group in calls.chunk_by_mut(|earlier, later| shares(earlier) && shares(later)) {
        let unfinished = group.iter_mut().filter(|call| call.result.is_none());
        let running: FuturesUnordered<_> =
            unfinished.map(|call| dispatch(call, &slots, next, context)).collect();
        // The rest of a group ends before a failure is raised, so that no finished work is lost.
        running.collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

async fn dispatch(
    call: &mut PendingCall,
    slots: &Semaphore,
    next: NextTool<'_>,
    context: &Context,
) -> Result<()> {
    let _slot = slots.acquire().await;
    if context.is_cancelled() {
        // Calls that never wait would otherwise all run before the cancellation is noticed.
        return std::future::pending().await;
    }
    context.emit(Event::ToolStarted(call.invocation.call.clone()));
    match next.run(call.invocation.clone(), context).await {
        Err(ToolError::Fatal(error)) => return Err(error),
        output => record(call, output, context),
    }
    Ok(())
}

async fn cancel(call: &mut PendingCall, next: NextTool<'_>, context: &Context) {
    let output = stop(next.tools, &call.invocation, context).await;
    record(call, output, context);
}

pub(crate) async fn stop(
    tools: &Registry,
    invocation: &Invocation,
    context: &Context,
) -> Result<Vec<Block>, ToolError> {
    let stopping = tokio::time::timeout(CANCEL_GRACE, tools.cancel(invocation, context));
    let late = || {
        ToolError::new("the run was cancelled, but this call did not stop in time and may still be running")
    };
    stopping.await.unwrap_or_else(|_| Err(late()))
}

fn record(pending: &mut PendingCall, output: Result<Vec<Block>, ToolError>, context: &Context) {
    let result = result_of(&pending.invocation.call, output);
    context.emit(Event::ToolFinished(result.clone()));
    pending.result = Some(result);
}

pub(crate) fn result_of(call: &ToolCall, output: Result<Vec<Block>, ToolError>) -> ToolResult {
    let mut result = match output {
        Ok(blocks) => ToolResult::success(call, blocks),
        Err(error) => ToolResult::error(call, &error.to_string()),
    };
    bound::fit(&mut result);
    result
}
