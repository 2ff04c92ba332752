//! `berth.v1.ProcessService`: checks each request and passes it to the guest, which owns processes.

use berth_proto::{limits, sandbox::capability, v1::{*, process_service_server::ProcessService}};
use tonic::{Request, Response, Status};

use super::{Api, Reply, call::Call};
use crate::{audit::{self, command_detail}, commands::Ticket, domain::{State, validate}, lifecycle::{Lease, Use}, link::{Bounds, GUEST_PATIENCE, Method, Replies, UNLIMITED, within}};

macro_rules! method {
    ($name:literal, $bounds:ident) => {
        Method {
            path: concat!("/berth.v1.ProcessService/", $name),
            capability: capability::PROCESSES,
            bounds: Bounds::$bounds,
        }
    };
}

/// An older guest would ignore the fields about terminals, so it is not sent them.
fn for_terminal(method: Method, is_for_one: bool) -> Method {
    Method { capability: if is_for_one { capability::TERMINALS } else { method.capability }, ..method }
}

fn has_terminal(command: &Option<Command>) -> bool {
    command.as_ref().is_some_and(|command| command.terminal.is_some())
}

/// The guest opens a stream only for an id that it knows.
async fn knows_process(lease: &Lease, id: &str) -> bool {
    let request = AttachRequest { process_id: id.into(), ..Default::default() };
    let attached =
        lease.link().replies::<_, AttachResponse>(method!("Attach", ATTACH), request, GUEST_PATIENCE);
    attached.await.is_ok()
}

impl Api {
    /// Wakes the sandbox, and counts and records the command. One that is refused is recorded too.
    async fn admit(
        &self,
        call: &Call,
        sandbox: Option<SandboxRef>,
        id: &str,
        command: Option<&Command>,
    ) -> Result<(Lease, Ticket), Status> {
        let target = call.target(sandbox)?;
        let leased = call.sandboxes.lease(&target, Use::Work).await;
        let details = leased.as_ref().ok().map(|lease| &lease.record().details);
        let config = &call.sandboxes.config;
        let template = details.and_then(|details| config.templates.get(&details.template));
        let variables =
            details.map(|details| &details.env).into_iter().chain(template.map(|template| &template.env));
        // Without the sandbox's variables, the text could not be masked.
        let with_text = config.audit.command_text && details.is_some();
        let stored = call.sandboxes.network.secrets.values(&target.owner);
        let detail = command.map(|command| command_detail(command, variables.flatten(), &stored, with_text));
        let mut entry = call.entry(audit::COMMAND, &target.owner.key, id, detail.unwrap_or_default());
        let admitted = async {
            let lease = leased?;
            call.sandboxes.tell_secrets(&lease).await;
            entry.sandbox = lease.record().id.clone();
            let ticket = match self.commands.admit(&call.tenant, &entry).await {
                Err(refusal) if refusal.reason() == Reason::QuotaExceeded => {
                    if !knows_process(&lease, id).await {
                        return Err(refusal);
                    }
                    self.commands.readmit(&call.tenant, &entry)?
                }
                admitted => admitted?,
            };
            Ok((lease, ticket))
        };
        admitted.await.or_else(|refusal| self.audit.begin(entry)?.end_with(Err(refusal)))
    }
}

#[tonic::async_trait]
impl ProcessService for Api {
    async fn run(&self, request: Request<RunRequest>) -> Reply<RunResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::id_or_new(&mut request.process_id)?;
        validate::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        validate::size(
            "the input",
            request.stdin.len(),
            limits::DATA_BYTES,
            "start the command and stream its input",
        )?;
        let timeout =
            validate::duration("timeout", request.command.as_ref().and_then(|command| command.timeout))?;
        let patience = timeout.map_or(UNLIMITED, |timeout| timeout.saturating_add(GUEST_PATIENCE));
        let (lease, ticket) =
            self.admit(&call, request.sandbox.take(), &request.process_id, request.command.as_ref()).await?;
        let method = for_terminal(method!("Run", RUN), has_terminal(&request.command));
        let reply = call.forward_on::<_, RunResponse>(lease, method, patience, request).await;
        let reply =
            reply.map(|(reply, is_first)| RunResponse { repeated: reply.repeated && is_first, ..reply });
        ticket.settle(reply.as_ref().map(|reply| (reply.process.as_ref(), reply.repeated)));
        reply.map(Response::new)
    }

    async fn start(&self, request: Request<StartRequest>) -> Reply<StartResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::id_or_new(&mut request.process_id)?;
        validate::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        if OutputMode::try_from(request.output_mode).is_err() {
            return Err(validate::invalid(
                "this service does not know that `output_mode`; upgrade it, or choose another",
            ));
        }
        let (lease, ticket) =
            self.admit(&call, request.sandbox.take(), &request.process_id, request.command.as_ref()).await?;
        let method = for_terminal(method!("Start", PROCESSES), has_terminal(&request.command));
        let reply = call.forward_on::<_, StartResponse>(lease, method, GUEST_PATIENCE, request).await;
        let reply =
            reply.map(|(reply, is_first)| StartResponse { repeated: reply.repeated && is_first, ..reply });
        ticket.settle(reply.as_ref().map(|reply| (reply.process.as_ref(), reply.repeated)));
        reply.map(Response::new)
    }

    type AttachStream = Replies<AttachResponse>;

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<Self::AttachStream> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id)?;
        let target = call.target(request.sandbox.take())?;
        call.forward_stream(&target, Use::Watch, method!("Attach", ATTACH), UNLIMITED, request)
            .await
            .map(Response::new)
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Reply<AcknowledgeResponse> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id)?;
        let target = call.target(request.sandbox.take())?;
        // It is free of the request rate only while it costs no more than a message on an open link.
        if call.sandboxes.peek(&target).is_none() {
            call.sandboxes.access.admit_call(&call.tenant).await?;
            if call.sandboxes.get(&target).await?.state == State::Stopped {
                return Ok(Response::new(AcknowledgeResponse {}));
            }
        }
        call.forward(&target, Use::Watch, method!("Acknowledge", SMALL), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Reply<WriteStdinResponse> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id)?;
        validate::size("the input", request.data.len(), limits::DATA_BYTES, "send it in smaller pieces")?;
        let (target, method) = (
            call.target(request.sandbox.take())?,
            for_terminal(method!("WriteStdin", SMALL), request.append),
        );
        if request.append {
            // It has no offset by which a repeat could be told.
            let lease = call.sandboxes.lease(&target, Use::Work).await?;
            return lease.link().unary(method, request).await.map(Response::new);
        }
        call.forward(&target, Use::Work, method, UNLIMITED, request).await.map(Response::new)
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> Reply<ResizeResponse> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id).and(validate::terminal(request.size.unwrap_or_default()))?;
        let (target, method) =
            (call.target(request.sandbox.take())?, for_terminal(method!("Resize", SMALL), true));
        call.forward(&target, Use::Watch, method, GUEST_PATIENCE, request).await.map(Response::new)
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Reply<SignalResponse> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id)?;
        if !(1..=64).contains(&request.signal) {
            return Err(validate::invalid(format!(
                "{} is not a signal; use a Linux signal number from 1 to 64",
                request.signal
            )));
        }
        let target = call.target(request.sandbox.take())?;
        let record = call.record(
            "process.signal",
            &target.owner.key,
            &request.process_id,
            &request.signal.to_string(),
        )?;
        // Never repeated here: a second signal can mean something else than the first.
        let sent = async {
            let lease = call.sandboxes.lease(&target, Use::Work).await?;
            within(GUEST_PATIENCE, lease.link().unary(method!("Signal", SMALL), request)).await
        };
        record.end_with(sent.await).map(Response::new)
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Reply<CancelResponse> {
        let (call, mut request) = self.resume(request)?;
        validate::process_id(&request.process_id)?;
        let target = call.target(request.sandbox.take())?;
        let record = call.record("process.cancel", &target.owner.key, &request.process_id, "")?;
        record
            .end_with(
                call.forward(&target, Use::Work, method!("Cancel", PROCESSES), GUEST_PATIENCE, request).await,
            )
            .map(Response::new)
    }

    async fn list_processes(&self, request: Request<ListProcessesRequest>) -> Reply<ListProcessesResponse> {
        let (call, mut request) = self.begin(request)?;
        let target = call.target(request.sandbox.take())?;
        if call.sandboxes.peek(&target).is_none()
            && call.sandboxes.get(&target).await?.state == State::Stopped
        {
            return Ok(Response::new(ListProcessesResponse::default()));
        }
        call.forward(&target, Use::Watch, method!("ListProcesses", PROCESSES), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }
}
