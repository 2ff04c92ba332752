//! Calls on a sandbox's commands. Each is checked here and passed to the guest, which owns the processes.

use berth_proto::{limits, sandbox::capability, v1::*};

use super::{
    CallResult,
    call::{Call, with_user},
};
use crate::{
    audit::{self, command_detail},
    commands::CommandGuard,
    domain::{CallError, State, validate},
    lifecycle::{Lease, Purpose},
    link::{Bounds, GUEST_TIMEOUT, Method, Replies, UNLIMITED, within},
};

macro_rules! method {
    ($name:literal, $bounds:ident) => {
        Method {
            path: concat!("/berth.v1.ProcessService/", $name),
            capability: capability::PROCESSES,
            bounds: Bounds::$bounds,
        }
    };
}

/// Makes the method require the terminal capability if the request is about a terminal. An older guest
/// would silently ignore the fields about terminals, so it must not be sent them.
fn for_terminal(method: Method, uses_terminal: bool) -> Method {
    let capability = if uses_terminal { capability::TERMINALS } else { method.capability };
    Method { capability, ..method }
}

fn for_command(method: Method, command: Option<&Command>) -> Method {
    match command {
        Some(command) if is_cell(Some(command)) || command.no_own_group => method.for_cells(true),
        Some(command) => for_terminal(method, command.terminal.is_some()).for_user(&command.user),
        None => method,
    }
}

fn is_cell(command: Option<&Command>) -> bool {
    matches!(command, Some(Command { program: Some(command::Program::Cell(_)), .. }))
}

fn check_input(command: Option<&Command>, has_input: bool) -> CallResult<()> {
    if has_input && is_cell(command) {
        return Err(validate::invalid("a cell has no input; put the data in its code, or in a file"));
    }
    Ok(())
}

/// Whether the guest has a process with this id. It lets a caller attach only to an id that it knows.
async fn knows_process(lease: &Lease, id: &str) -> bool {
    let request = AttachRequest { process_id: id.into(), ..Default::default() };
    let attached =
        lease.link().replies::<_, AttachResponse>(method!("Attach", ATTACH), request, GUEST_TIMEOUT);
    attached.await.is_ok()
}

impl Call {
    pub(crate) async fn run_command(self, mut request: RunRequest) -> CallResult<RunResponse> {
        validate::id_or_new(&mut request.process_id)?;
        validate::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        validate::size(
            "the input",
            request.stdin.len(),
            limits::DATA_BYTES,
            "start the command and stream its input",
        )?;
        check_input(request.command.as_ref(), !request.stdin.is_empty())?;
        let timeout =
            validate::duration("timeout", request.command.as_ref().and_then(|command| command.timeout))?;
        let time_limit = timeout.map_or(UNLIMITED, |timeout| timeout.saturating_add(GUEST_TIMEOUT));
        let (lease, command_guard) =
            self.admit_command(request.sandbox.take(), &request.process_id, request.command.as_ref()).await?;
        let method = for_command(method!("Run", RUN), request.command.as_ref());
        let reply = self.call_leased_guest::<_, RunResponse>(lease, method, time_limit, request).await;
        let reply =
            reply.map(|(reply, is_first)| RunResponse { repeated: reply.repeated && is_first, ..reply });
        command_guard.settle(reply.as_ref().map(|reply| (reply.process.as_ref(), reply.repeated)));
        reply
    }

    pub(crate) async fn start_command(self, mut request: StartRequest) -> CallResult<StartResponse> {
        validate::id_or_new(&mut request.process_id)?;
        validate::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        check_input(request.command.as_ref(), request.open_stdin)?;
        validate::size("the note", request.note.len(), limits::PROCESS_NOTE_BYTES, "use a shorter one")?;
        if OutputMode::try_from(request.output_mode).is_err() {
            return Err(validate::invalid(
                "this service does not know that `output_mode`; upgrade it, or choose another",
            ));
        }
        let (lease, command_guard) =
            self.admit_command(request.sandbox.take(), &request.process_id, request.command.as_ref()).await?;
        let method = for_command(method!("Start", PROCESSES), request.command.as_ref());
        let reply = self.call_leased_guest::<_, StartResponse>(lease, method, GUEST_TIMEOUT, request).await;
        let reply =
            reply.map(|(reply, is_first)| StartResponse { repeated: reply.repeated && is_first, ..reply });
        command_guard.settle(reply.as_ref().map(|reply| (reply.process.as_ref(), reply.repeated)));
        reply
    }

    pub(crate) async fn attach_to_process(
        self,
        mut request: AttachRequest,
    ) -> CallResult<Replies<AttachResponse>> {
        validate::process_id(&request.process_id)?;
        let target = self.target(request.sandbox.take())?;
        let method = method!("Attach", ATTACH).for_cells(request.only_reader);
        self.stream_from_guest(&target, Purpose::Watch, method, UNLIMITED, request).await
    }

    pub(crate) async fn acknowledge_output(
        self,
        mut request: AcknowledgeRequest,
    ) -> CallResult<AcknowledgeResponse> {
        validate::process_id(&request.process_id)?;
        let target = self.target(request.sandbox.take())?;
        // An acknowledgement is exempt from the request rate only while it costs no more than a message on
        // an open link.
        if self.service.sandboxes.current_link(&target).is_none() {
            self.service.access.admit_call(&self.tenant).await?;
            if self.service.sandboxes.get(&target).await?.state == State::Stopped {
                return Ok(AcknowledgeResponse {});
            }
        }
        self.call_guest(&target, Purpose::Watch, method!("Acknowledge", SMALL), GUEST_TIMEOUT, request).await
    }

    pub(crate) async fn write_stdin(self, mut request: WriteStdinRequest) -> CallResult<WriteStdinResponse> {
        validate::process_id(&request.process_id)?;
        validate::size("the input", request.data.len(), limits::DATA_BYTES, "send it in smaller pieces")?;
        let target = self.target(request.sandbox.take())?;
        let method = for_terminal(method!("WriteStdin", SMALL), request.append);
        if request.append {
            // An append has no offset by which the guest could recognise a repeat, so it is sent only once.
            let lease = self.service.sandboxes.lease(&target, Purpose::Work).await?;
            return lease.link().unary(method, request).await;
        }
        self.call_guest(&target, Purpose::Work, method, UNLIMITED, request).await
    }

    pub(crate) async fn resize_terminal(self, mut request: ResizeRequest) -> CallResult<ResizeResponse> {
        validate::process_id(&request.process_id)?;
        validate::terminal(request.size.unwrap_or_default())?;
        let target = self.target(request.sandbox.take())?;
        let method = for_terminal(method!("Resize", SMALL), true);
        self.call_guest(&target, Purpose::Watch, method, GUEST_TIMEOUT, request).await
    }

    pub(crate) async fn signal_process(self, mut request: SignalRequest) -> CallResult<SignalResponse> {
        validate::process_id(&request.process_id)?;
        if !(1..=64).contains(&request.signal) {
            return Err(validate::invalid(format!(
                "{} is not a signal; use a Linux signal number from 1 to 64",
                request.signal
            )));
        }
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_audit(
            "process.signal",
            &target.owner.key,
            &request.process_id,
            &request.signal.to_string(),
        )?;
        // A signal is sent only once, because a second one can mean something different from the first.
        let sent = async {
            let lease = self.service.sandboxes.lease(&target, Purpose::Work).await?;
            within(GUEST_TIMEOUT, lease.link().unary(method!("Signal", SMALL), request)).await
        };
        audit.end_with(sent.await)
    }

    pub(crate) async fn cancel_process(self, mut request: CancelRequest) -> CallResult<CancelResponse> {
        validate::process_id(&request.process_id)?;
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_audit("process.cancel", &target.owner.key, &request.process_id, "")?;
        let method = method!("Cancel", PROCESSES);
        let reply = self.call_guest(&target, Purpose::Work, method, GUEST_TIMEOUT, request).await;
        audit.end_with(reply)
    }

    /// Cancels a command whose caller has gone. It does not wake a sandbox that has been paused or stopped meanwhile.
    pub(crate) async fn cancel_unless_asleep(self, request: CancelRequest) -> CallResult<()> {
        if self.service.sandboxes.get(&self.target(request.sandbox.clone())?).await?.state == State::Running {
            self.cancel_process(request).await?;
        }
        Ok(())
    }

    pub(crate) async fn list_processes(
        self,
        mut request: ListProcessesRequest,
    ) -> CallResult<ListProcessesResponse> {
        let target = self.target(request.sandbox.take())?;
        if self.service.sandboxes.current_link(&target).is_none()
            && self.service.sandboxes.get(&target).await?.state == State::Stopped
        {
            return Ok(ListProcessesResponse::default());
        }
        self.call_guest(&target, Purpose::Watch, method!("ListProcesses", PROCESSES), GUEST_TIMEOUT, request)
            .await
    }
}

impl Call {
    /// Wakes the sandbox, and counts and records the command. A command that is refused is recorded too.
    async fn admit_command(
        &self,
        sandbox: Option<SandboxRef>,
        id: &str,
        command: Option<&Command>,
    ) -> Result<(Lease, CommandGuard), CallError> {
        let target = self.target(sandbox)?;
        let leased = self.service.sandboxes.lease(&target, Purpose::Work).await;
        let details = leased.as_ref().ok().map(|lease| &lease.record().details);
        let config = &self.service.config;
        let template = details.and_then(|details| self.service.sandboxes.template(&details.template).ok());
        let variables = details
            .map(|details| &details.env)
            .into_iter()
            .chain(template.as_ref().map(|template| &template.env));
        // The text is left out if there is no lease, since it cannot be masked without the sandbox's
        // variables.
        let with_text = config.audit.command_text && details.is_some();
        let secrets = self.service.egress.secrets.values(&target.owner);
        let detail = command.map(|command| {
            with_user(&command_detail(command, variables.flatten(), &secrets, with_text), &command.user)
        });
        let mut entry = self.audit_entry(audit::COMMAND, &target.owner.key, id, detail.unwrap_or_default());
        let admitted = async {
            let lease = leased?;
            self.service.sandboxes.sync_secrets(&lease).await;
            entry.sandbox = lease.record().id.clone();
            let admitted = match self.service.sandboxes.check_room_for_writes(lease.record()) {
                Ok(()) => self.service.commands.admit(&self.tenant, &entry).await,
                Err(refusal) => Err(refusal),
            };
            let command_guard = match admitted {
                Err(refusal) if matches!(refusal.reason(), Reason::QuotaExceeded | Reason::HostFull) => {
                    if !knows_process(&lease, id).await {
                        return Err(refusal);
                    }
                    self.service.commands.readmit(&self.tenant, &entry)?
                }
                admitted => admitted?,
            };
            Ok((lease, command_guard))
        };
        let refusal = match admitted.await {
            Ok(admitted) => return Ok(admitted),
            Err(refusal) => refusal,
        };
        let audit = self.service.audit.begin(entry)?;
        audit.end_with(Err(refusal))
    }
}
