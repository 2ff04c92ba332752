//! Running the tool calls of one reply.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tracing::Instrument;

use super::{delegate::stop_children, review};
use crate::{
    Block, Context, Event, Invocation, NextTool, Result, State, ToolCall, ToolError, ToolResult,
    call_limit::Call,
    conversation::ReviewedFiles,
    run::{Output, Registry, guards::Admission, runs_code, trace},
    state::Progress,
    tools::bound,
};

const CONCURRENT_CALLS: usize = 16;
/// How long a tool has to stop its work. A service that is down must not hold up a cancel for long.
const CANCEL_GRACE: Duration = Duration::from_secs(10);

/// Gives every call a result, unless one waits for approval or fails fatally: then those with none
/// are left to a later step.
pub(crate) async fn run(state: &mut State, next: NextTool<'_>, context: &Context) -> Result<()> {
    let context = &mut context.clone();
    context.history = Some(state.messages.clone());
    if let Some(result) = context.unless_cancelled(dispatch_all(state, next, context)).await {
        return result;
    }
    // Calls that this step never reached are cancelled too: an earlier process may have begun them.
    let cancel = async |(index, invocation, gated): (usize, Invocation, bool)| {
        let unapproved = || Err(ToolError::new("the run was cancelled before this call was approved"));
        (index, if gated { unapproved() } else { stop(next.tools, &invocation, context).await })
    };
    let unfinished = state.phase.unfinished();
    let unfinished: Vec<_> = unfinished
        .map(|(index, call)| (index, call.invocation.clone(), call.progress.gate.is_some()))
        .collect();
    let mut stopping = Vec::new();
    for call in unfinished {
        stopping.push(cancel(call));
    }
    for (index, output) in join_all(stopping).await {
        record(state, index, output, context);
    }
    Ok(())
}

async fn dispatch_all(state: &mut State, next: NextTool<'_>, context: &Context) -> Result<()> {
    gate_edits(state, next.tools, context).await?;
    if !state.approvals().is_empty() {
        return Ok(());
    }
    let open: Vec<_> =
        state.phase.unfinished().map(|(index, call)| (index, call.invocation.clone())).collect();
    let shares = |(_, invocation): &(usize, Invocation)| !next.tools.runs_alone(&invocation.call.name);
    let groups: Vec<_> = open.chunk_by(|earlier, later| shares(earlier) && shares(later)).collect();
    let mut needs_save = false;
    for group in groups {
        if dispatch_group(group, &mut needs_save, state, next, context).await? == GroupEnd::Paused {
            break;
        }
    }
    Ok(())
}

/// A user must not edit a call into one that only a reviewer may allow, and a reviewer must see a file that their
/// own edit has brought in.
async fn gate_edits(state: &mut State, tools: &Registry, context: &Context) -> Result<()> {
    let is_unchecked = |progress: &Progress| progress.edited && !progress.started && progress.gate.is_none();
    let unchecked = state.phase.unfinished().filter(|(_, call)| is_unchecked(&call.progress));
    let unchecked: Vec<_> = unchecked.map(|(index, call)| (index, call.invocation.call.clone())).collect();
    for (index, call) in unchecked {
        let gate = review::gate(&call, tools, context).await?;
        let Some(gate) = gate.filter(|gate| gate.needs_reviewer) else { continue };
        let pending = &mut state.phase.calls_mut()[index];
        let has_new_files = match (&gate.files, &pending.progress.reviewed_files) {
            (Some(named), Some(reviewed)) => named.paths().any(|path| !reviewed.has(path)),
            _ => false,
        };
        if !pending.progress.approved || has_new_files {
            // With the old id, the edit would pass for this approval too if it were applied again after a crash.
            pending.invocation = Invocation::new(call);
            pending.progress.approved = false;
            pending.progress.gate = Some(gate);
        }
    }
    Ok(())
}

#[derive(PartialEq)]
enum GroupEnd {
    Complete,
    /// A subagent of one of the calls waits for approval.
    Paused,
}

/// Runs calls that may overlap, up to [`CONCURRENT_CALLS`] at a time. Each comes with its index in the turn.
///
/// `needs_save` says that the state has changes which must be durable before any more work is done.
async fn dispatch_group(
    group: &[(usize, Invocation)],
    needs_save: &mut bool,
    state: &mut State,
    next: NextTool<'_>,
    context: &Context,
) -> Result<GroupEnd> {
    let mut waiting = group.iter();
    let mut running = FuturesUnordered::new();
    let mut finished = Vec::new();
    // The rest of the group ends before a failure or a pause is raised, so that no finished work is lost.
    let mut failure = None;
    let mut end = GroupEnd::Complete;
    loop {
        let batch: Vec<_> = waiting.by_ref().take(CONCURRENT_CALLS - running.len()).collect();
        let is_busy = !running.is_empty() || !batch.is_empty();
        let starts = {
            let mut preparing = pin!(prepare_batch(&batch, is_busy, needs_save, state, next.tools, context));
            // Calls under way go on meanwhile, since one may hold something that the save needs.
            loop {
                tokio::select! {
                    biased;
                    starts = &mut preparing => break starts?,
                    Some(call) = running.next() => finished.push(call),
                }
            }
        };
        for ((index, invocation), start) in batch.into_iter().zip(starts) {
            running.push(dispatch(*index, invocation, start, next, context));
        }
        if finished.is_empty() {
            let Some(call) = running.next().await else { break };
            finished.push(call);
        }
        for (index, output) in finished.drain(..) {
            match output {
                Err(ToolError::Fatal(error)) => failure = Some(error),
                Err(ToolError::Paused) => {
                    state.phase.calls_mut()[index].progress.started = false;
                    end = GroupEnd::Paused;
                }
                output => record(state, index, output, context),
            }
        }
        *needs_save = true;
    }
    failure.map_or(Ok(end), Err)
}

/// Prepares each call of a batch, and saves the state if it needs that. If no call runs or is about to,
/// the save is left to the next group or to the end of the step.
async fn prepare_batch(
    batch: &[&(usize, Invocation)],
    is_busy: bool,
    needs_save: &mut bool,
    state: &mut State,
    tools: &Registry,
    context: &Context,
) -> Result<Vec<Start>> {
    let mut starts = Vec::new();
    for (index, invocation) in batch {
        let progress = &mut state.phase.calls_mut()[*index].progress;
        starts.push(prepare(invocation, progress, tools, context).await?);
        *needs_save |= progress.counted || !tools.is_repeatable(&invocation.call);
    }
    if is_busy && *needs_save {
        *needs_save = false;
        context.save(state).await?;
    }
    Ok(starts)
}

/// How a call begins.
enum Start {
    Run {
        is_approved: bool,
        reviewed_files: Option<ReviewedFiles>,
    },
    /// An earlier run began it, and it cannot be repeated.
    Lost,
    Refused(ToolError),
}

/// Has the guards admit a call, and marks it as started if they do.
async fn prepare(
    invocation: &Invocation,
    progress: &mut Progress,
    tools: &Registry,
    context: &Context,
) -> Result<Start> {
    let name = &invocation.call.name;
    if runs_code(name)
        && !progress.started
        && let Err(refusal) = context.scope.guards.check_shell(&context.scope.backend)
    {
        return Ok(Start::Refused(refusal));
    }
    if !progress.counted {
        match context.scope.guards.admit(&Call::tool(invocation)).await? {
            Admission::Counted => progress.counted = true,
            Admission::Refused(limit) if !progress.started => {
                let most = limit.most();
                let message =
                    format!("the limit of {most} calls is reached, so {name} was not run; go on without it");
                return Ok(Start::Refused(ToolError::new(message)));
            }
            // A call that began before its limit was set may have run, so it cannot be refused now.
            Admission::Refused(_) | Admission::Unlimited => {}
        }
    }
    let was_started = std::mem::replace(&mut progress.started, true);
    if was_started && !tools.is_repeatable(&invocation.call) {
        return Ok(Start::Lost);
    }
    let is_approved = progress.approved || progress.edited;
    Ok(Start::Run { is_approved, reviewed_files: progress.reviewed_files.clone() })
}

async fn dispatch(
    index: usize,
    invocation: &Invocation,
    start: Start,
    next: NextTool<'_>,
    context: &Context,
) -> (usize, Output) {
    if context.is_cancelled() {
        // Calls that never wait would otherwise all run before the cancellation is noticed.
        return std::future::pending().await;
    }
    let mut context = for_call(context, invocation);
    let next = NextTool { is_lost: matches!(start, Start::Lost), ..next };
    match start {
        Start::Run { is_approved, reviewed_files } => {
            context.reviewed_files = reviewed_files.map(Arc::new);
            context.is_unapproved = !is_approved;
            context.emit(Event::ToolStarted(invocation.call.clone()));
        }
        Start::Lost => {}
        Start::Refused(refusal) => return (index, Err(refusal)),
    }
    let span = trace::tool(&invocation.call);
    let output = next.run(invocation.clone(), &context).instrument(span.clone()).await;
    trace::end_tool(&span, output.as_ref().err());
    (index, output)
}

fn for_call(context: &Context, invocation: &Invocation) -> Context {
    let mut context = context.clone();
    context.execution_id = Some(invocation.execution_id.as_str().into());
    context
}

pub(crate) async fn stop(tools: &Registry, invocation: &Invocation, context: &Context) -> Output {
    let context = &for_call(context, invocation);
    let stopping = async {
        let output = tools.cancel(invocation, context).await;
        stop_children(context).await;
        output
    };
    let late = || {
        ToolError::new("the run was cancelled, but this call did not stop in time and may still be running")
    };
    tokio::time::timeout(CANCEL_GRACE, stopping).await.unwrap_or_else(|_| Err(late()))
}

fn record(state: &mut State, index: usize, output: Output, context: &Context) {
    let pending = &mut state.phase.calls_mut()[index];
    let call = &pending.invocation.call;
    // Middleware and cancelled calls give results that no tool call has cleaned.
    let mut result = result_of(call, context.redactor().output(output));
    if pending.progress.edited {
        let notice =
            format!("[The user edited this call. What ran instead: {} {}]", call.name, call.arguments);
        result.blocks.insert(0, Block::text(notice));
    }
    context.emit(Event::ToolFinished(result.clone()));
    pending.progress.result = Some(result);
    state.retire_children();
}

pub(crate) fn result_of(call: &ToolCall, output: Output) -> ToolResult {
    let mut result = match output {
        Ok(blocks) => ToolResult::success(call, blocks),
        Err(error) => ToolResult::error(call, &error.to_string()),
    };
    bound::fit(&mut result);
    result
}
