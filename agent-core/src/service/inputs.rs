//! The messages and files that go with a prompt. They wait in a table of their own until the run takes them, since a
//! thread's record is rewritten at every change.

use std::ops::Range;

use berth_proto::{
    limits::ID_BYTES,
    v1::{self, Reason},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Core, Record, ServiceError, ServiceResult, json, record::Prompt};
use crate::{Agent, Attachment, Context, Message, Role, State, state::UNKNOWN_END};

pub(super) const INPUT_BYTES: usize = 32 << 20;
const PROMPT_BYTES: usize = 1 << 20;
const MOST_ATTACHMENTS: usize = 20;
/// Each run has this many numbers for its parts. The first is for its messages, and the rest for its attachments.
const PARTS_PER_RUN: u64 = 32;
/// A checkpoint adds levels to a message, and must stay within what the JSON parser reads.
const DEEPEST_MESSAGE: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Inputs {
    run_number: u64,
    /// The name of each.
    pub(super) attachments: Vec<String>,
    pub(super) bytes: u64,
}

impl Inputs {
    pub(super) fn numbers(&self) -> Range<u64> {
        self.run_number * PARTS_PER_RUN..(self.run_number + 1) * PARTS_PER_RUN
    }
}

pub(super) fn parse_messages(messages: &[String]) -> ServiceResult<Vec<Message>> {
    let invalid = |cause: &dyn std::fmt::Display| {
        ServiceError::invalid(format!("the history has something that is not a message: {cause}"))
    };
    let parse = |text: &String| {
        let value = serde_json::from_str(text).map_err(|cause| invalid(&cause))?;
        if json::depth(&value) > DEEPEST_MESSAGE {
            return Err(invalid(&"it is nested too deeply"));
        }
        serde_json::from_value(value).map_err(|cause| invalid(&cause))
    };
    json::check_values(messages.iter().map(String::as_bytes))?;
    messages.iter().map(parse).collect()
}

fn check_sizes(request: &v1::StartRunRequest) -> ServiceResult<()> {
    let files: usize = request.attachments.iter().map(|file| file.content.len()).sum();
    let messages: usize = request.messages.iter().map(String::len).sum();
    let problem = if request.prompt.len() > PROMPT_BYTES {
        "a prompt has at most 1 MiB; put the rest in a file".to_owned()
    } else if request.attachments.len() > MOST_ATTACHMENTS {
        format!("a prompt has at most {MOST_ATTACHMENTS} attachments; put them in one archive")
    } else if files + messages > INPUT_BYTES {
        format!(
            "a prompt's attachments and messages have at most {} MiB; upload larger files to the sandbox",
            INPUT_BYTES >> 20
        )
    } else if request.message_id.len() > ID_BYTES {
        format!("a message's id has at most {ID_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(ServiceError::new(Reason::TooLarge, problem))
}

impl Core {
    /// Checks and cleans a request's prompt, and has its inputs stored with the record's next commit.
    pub(super) async fn take_prompt(
        &self,
        record: &mut Record,
        request: v1::StartRunRequest,
    ) -> ServiceResult<Prompt> {
        check_sizes(&request)?;
        let mut messages = parse_messages(&request.messages)?;
        let redactor = self.redactor(record).await?;
        redactor.history(&mut messages)?;
        let has_inputs = !messages.is_empty() || !request.attachments.is_empty();
        let mut text = request.prompt;
        let mut message_id = Some(request.message_id).filter(|id| !id.is_empty());
        if !text.trim().is_empty() {
            redactor.prompt(&mut text)?;
            messages.push(Message::user(&text));
        } else if !request.attachments.is_empty() {
            messages.push(Message::new(Role::User, Vec::new()));
        } else if let Some(last) =
            messages.last().filter(|last| last.role == Role::User && !last.blocks.is_empty())
        {
            text = crate::text::first_chars(&last.text(), PROMPT_BYTES / 4).into();
            message_id = message_id.or(last.id.clone().filter(|id| id.len() <= ID_BYTES));
        } else {
            return Err(ServiceError::invalid("the prompt is empty; say what the agent is to do"));
        }

        let mut run = record.new_run(&request.request_id, json::metadata(&request.metadata)?);
        run.when_busy = request.when_busy;
        let mut inputs = Inputs { run_number: run.number, attachments: Vec::new(), bytes: 0 };
        if has_inputs {
            let mut parts = vec![json!(messages).to_string().into()];
            for v1::Attachment { mut name, content } in request.attachments {
                redactor.prompt(&mut name)?;
                let file = Attachment::new(&name, content)
                    .map_err(|error| ServiceError::invalid(error.to_string()))?;
                inputs.attachments.push(file.name);
                parts.push(file.content);
            }
            inputs.bytes = parts.iter().map(|part: &bytes::Bytes| part.len() as u64).sum();
            record.changes.inputs.extend(inputs.numbers().zip(parts));
        }
        record.changes.runs.push(run.clone());
        Ok(Prompt {
            message_id,
            inputs: has_inputs.then_some(inputs),
            run: Some(run),
            ..Prompt::new(Some(text))
        })
    }

    /// Adds a prompt to the state, after its earlier messages and with its attachments.
    pub(super) async fn give_prompt(
        &self,
        record: &Record,
        prompt: &Prompt,
        state: &mut State,
        agent: &Agent,
        context: &Context,
    ) -> ServiceResult<()> {
        let mut message = Message::user(prompt.text.clone().unwrap_or_default());
        let mut earlier: Vec<Message> = Vec::new();
        if let Some(inputs) = &prompt.inputs {
            let first = inputs.numbers().start;
            earlier =
                serde_json::from_slice(&self.table.input(&record.id, first).await?).map_err(|cause| {
                    ServiceError::new(Reason::Internal, format!("cannot read the prompt: {cause}"))
                })?;
            message = earlier.pop().unwrap_or(message);
            // Two threads that share a sandbox would otherwise both find the same name free.
            let folder = json!(["attachments", record.tenant, record.sandbox_key]).to_string();
            let is_shared = record.sandbox_key.is_some() && !inputs.attachments.is_empty();
            let _guard = if is_shared { Some(self.lock_named(&folder).await?) } else { None };
            for (number, name) in (first + 1..).zip(&inputs.attachments) {
                let attachment = Attachment::new(name, self.table.input(&record.id, number).await?)?;
                agent.attach(attachment, &mut message, state, context).await?;
            }
        }
        if !earlier.is_empty() {
            state.end_turn(UNKNOWN_END);
            earlier.into_iter().for_each(|message| state.push(message));
        }
        message.id = Some(prompt.message_id().into());
        message.created_at = None;
        state.prompt(message);
        Ok(())
    }
}
