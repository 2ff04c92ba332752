//! Restoring the pairing of calls and results, without which servers refuse a history.

use crate::{Block, Message, Role, ToolResult};

/// The history with a result for every call and a call for every result, or `None` if it has that.
pub(crate) fn repaired(messages: &[Message]) -> Option<Vec<Message>> {
    let turns = || messages.chunk_by(|_, later| later.role == Role::Tool);
    if turns().all(is_paired) {
        return None;
    }
    let mut mended = Vec::new();
    for turn in turns() {
        if is_paired(turn) {
            mended.extend_from_slice(turn);
        } else if turn[0].role != Role::Tool {
            let answer = |call: &crate::ToolCall| {
                let found =
                    turn.iter().flat_map(Message::tool_results).find(|result| result.call_id == call.id);
                let cause = match call.malformed {
                    Some(_) => "the call was not run, as its arguments are malformed or truncated",
                    None => super::UNKNOWN_END,
                };
                Block::ToolResult(found.cloned().unwrap_or_else(|| ToolResult::error(call, cause)))
            };
            let results: Vec<_> = turn[0].tool_calls().map(answer).collect();
            mended.push(turn[0].clone());
            mended.extend((!results.is_empty()).then(|| Message::new(Role::Tool, results)));
        }
    }
    Some(mended)
}

fn is_paired(turn: &[Message]) -> bool {
    let mut calls: Vec<_> = turn[0].tool_calls().map(|call| &call.id).collect();
    let mut results: Vec<_> =
        turn.iter().flat_map(Message::tool_results).map(|result| &result.call_id).collect();
    calls.sort();
    results.sort();
    calls == results
}
