//! The record of who decided what, and of each call of a business tool.
//!
//! A call's record is also its right to the user's files. The right holds while the record has no outcome, so every
//! replica can check it, and it cannot outlast the call.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use berth_proto::{
    limits::KEY_BYTES,
    v1::{self, Reason},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    Caller, Core, Record, ServiceError, ServiceResult,
    threads::{page, resolve_id},
};
use crate::{
    Decision, Invocation, Result, ToolCall, conversation::ReviewedFiles, host::OpenCall, storage::micros,
    text::first_chars,
};

const KEPT_CHARS: usize = 4096;
const LONGEST_RIGHT_TO_FILES: Duration = Duration::from_mins(15);
const EXPIRE_EVERY: Duration = Duration::from_hours(1);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct AuditEntry {
    /// Ids sort by time. This and `outcome` are in columns of their own.
    #[serde(skip)]
    pub(super) id: String,
    #[serde(skip)]
    pub(super) outcome: String,
    at: Option<SystemTime>,
    call_id: String,
    tool: String,
    arguments: String,
    /// It is empty for a call.
    decided_by: String,
    token_id: String,
    person: String,
    message: String,
    run_id: String,
    /// The hash of the secret with which a call fetches files.
    secret_hash: String,
    /// A call that was reviewed may fetch only these.
    reviewed_files: Option<ReviewedFiles>,
}

/// An entry, with the user and the thread that it is about.
pub(super) struct AuditRow {
    pub(super) user: String,
    pub(super) thread: String,
    pub(super) entry: AuditEntry,
}

fn id_prefix(at: SystemTime) -> String {
    format!("{:018}", micros(at))
}

impl AuditEntry {
    fn new(call_id: &str, tool: &str, arguments: &str) -> Self {
        let at = SystemTime::now();
        Self {
            id: format!("{}-{:.8}", id_prefix(at), uuid::Uuid::new_v4().simple().to_string()),
            at: Some(at),
            call_id: call_id.into(),
            tool: tool.into(),
            arguments: first_chars(arguments, KEPT_CHARS).into(),
            ..Self::default()
        }
    }

    pub(super) fn of_decision(
        caller: &Caller,
        reviewer: &str,
        call_id: &str,
        call: &ToolCall,
        decision: &Decision,
    ) -> ServiceResult<Self> {
        if !reviewer.is_empty() {
            caller.require_application("name a reviewer")?;
        }
        if reviewer.len() > KEY_BYTES {
            return Err(ServiceError::new(
                Reason::TooLarge,
                format!("a reviewer's name has at most {KEY_BYTES} bytes"),
            ));
        }
        let (arguments, message) = match decision {
            Decision::Approve => (call.arguments.clone(), ""),
            Decision::Edit { arguments, .. } => (arguments.to_string(), ""),
            Decision::Reject { message } | Decision::Respond { message } => {
                (call.arguments.clone(), &**message)
            }
        };
        Ok(Self {
            outcome: decision.kind().to_string(),
            decided_by: if caller.is_application() { "reviewer" } else { "user" }.into(),
            token_id: caller.token_id.clone().unwrap_or_default(),
            person: caller.user.as_deref().unwrap_or(reviewer).into(),
            message: first_chars(message, KEPT_CHARS).into(),
            ..Self::new(call_id, &call.name, &arguments)
        })
    }
}

impl AuditRow {
    fn describe(self) -> v1::AgentAuditRecord {
        let Self { user, thread, entry } = self;
        v1::AgentAuditRecord {
            at: entry.at.map(Into::into),
            action: if entry.decided_by.is_empty() { "call" } else { "decision" }.into(),
            user,
            thread_id: thread,
            call_id: entry.call_id,
            tool: entry.tool,
            arguments: entry.arguments,
            outcome: entry.outcome,
            decided_by: entry.decided_by,
            token_id: entry.token_id,
            person: entry.person,
            message: entry.message,
        }
    }
}

impl Core {
    pub(super) async fn begin_call(
        &self,
        thread: &str,
        run_id: &str,
        invocation: &Invocation,
        arguments: &str,
        reviewed_files: Option<&ReviewedFiles>,
    ) -> Result<OpenCall> {
        let secret = uuid::Uuid::new_v4().simple().to_string();
        let entry = AuditEntry {
            run_id: run_id.into(),
            reviewed_files: reviewed_files.cloned(),
            secret_hash: hex::encode(Sha256::digest(&secret)),
            ..AuditEntry::new(&invocation.execution_id, &invocation.call.name, arguments)
        };
        self.table.add_audit(thread, &entry).await?;
        let files_token = format!("{}.{secret}", entry.id);
        Ok(OpenCall { audit_id: entry.id, files_url: format!("{}/tool-files", self.url), files_token })
    }

    /// Finds the thread to whose files a call's token gives the right, and the review that narrows it.
    pub(super) async fn right_of_open_call(
        &self,
        token: &str,
    ) -> ServiceResult<(Record, Option<ReviewedFiles>)> {
        let refused = || {
            let message =
                "this token is wrong, or its tool call has ended; fetch files while the call is open";
            ServiceError::new(Reason::Unauthenticated, message)
        };
        let (id, secret) = token.split_once('.').ok_or_else(refused)?;
        let AuditRow { thread, entry, .. } = self.table.audit_row(id).await?.ok_or_else(refused)?;
        let is_fresh = entry.at.is_some_and(|at| at + LONGEST_RIGHT_TO_FILES > SystemTime::now());
        let is_open =
            is_fresh && entry.outcome.is_empty() && entry.secret_hash == hex::encode(Sha256::digest(secret));
        let is_of_run = |record: &Record| {
            record.lifecycle.is_running() && !record.lifecycle.is_hidden() && record.run_id() == entry.run_id
        };
        let record = self.table.record(&thread).await?.filter(|record| is_open && is_of_run(record));
        Ok((record.ok_or_else(refused)?, entry.reviewed_files))
    }

    pub(super) async fn list_audit(
        &self,
        caller: &Caller,
        request: v1::ListAgentAuditRequest,
    ) -> ServiceResult<v1::ListAgentAuditResponse> {
        caller.require_application("read the audit records")?;
        let (size, _) = page(request.page_size, "")?;
        let user = caller.user(request.user)?;
        let thread = (!request.thread_id.is_empty()).then(|| resolve_id(&caller.tenant, &request.thread_id));
        let rows = self.table.audit(&caller.tenant, user, thread, &request.page_token, size).await?;
        let last = rows.last().filter(|_| rows.len() == size as usize);
        Ok(v1::ListAgentAuditResponse {
            next_page_token: last.map(|last| last.entry.id.clone()).unwrap_or_default(),
            records: rows.into_iter().map(AuditRow::describe).collect(),
        })
    }

    pub(super) async fn expire_audit(&self) -> Infallible {
        loop {
            let oldest = SystemTime::now().checked_sub(self.audit_period).unwrap_or(SystemTime::UNIX_EPOCH);
            if let Err(error) = self.table.delete_audit_before(&id_prefix(oldest)).await {
                tracing::warn!("cannot delete old audit records: {error}");
            }
            tokio::time::sleep(EXPIRE_EVERY.min(self.audit_period)).await;
        }
    }
}
