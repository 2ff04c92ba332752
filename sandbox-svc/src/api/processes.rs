//! `berth.v1.ProcessService`: checks each request and passes it to the guest, which owns processes.

use berth_proto::{
    limits,
    sandbox::capability,
    v1::{process_service_server::ProcessService, *},
};
use tonic::{Request, Response};

use super::{
    Api, Replies, Reply,
    call::{GUEST_PATIENCE, UNLIMITED, within},
    check,
};
use crate::link::{Bounds, Method};

macro_rules! method {
    ($name:literal, $bounds:ident) => {
        Method {
            path: concat!("/berth.v1.ProcessService/", $name),
            capability: capability::PROCESSES,
            bounds: Bounds::$bounds,
        }
    };
}

#[tonic::async_trait]
impl ProcessService for Api {
    async fn run(&self, request: Request<RunRequest>) -> Reply<RunResponse> {
        let (call, mut request) = self.begin(request)?;
        check::id_or_new(&mut request.process_id)?;
        check::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        check::size(
            "the input",
            request.stdin.len(),
            limits::DATA_BYTES,
            "start the command and stream its input",
        )?;
        let timeout =
            check::duration("timeout", request.command.as_ref().and_then(|command| command.timeout))?;
        let patience = timeout.map_or(UNLIMITED, |timeout| timeout.saturating_add(GUEST_PATIENCE));
        call.forward(request.sandbox.take(), method!("Run", RUN), patience, request).await.map(Response::new)
    }

    async fn start(&self, request: Request<StartRequest>) -> Reply<StartResponse> {
        let (call, mut request) = self.begin(request)?;
        check::id_or_new(&mut request.process_id)?;
        check::command(request.command.as_ref(), request.max_output_bytes, request.capture.as_ref())?;
        if OutputMode::try_from(request.output_mode).is_err() {
            return Err(check::invalid(
                "this service does not know that `output_mode`; upgrade it, or choose another",
            ));
        }
        call.forward(request.sandbox.take(), method!("Start", PROCESSES), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }

    type AttachStream = Replies<AttachResponse>;

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<Self::AttachStream> {
        let (call, mut request) = self.resume(request)?;
        check::process_id(&request.process_id)?;
        call.forward_stream(request.sandbox.take(), method!("Attach", ATTACH), UNLIMITED, request)
            .await
            .map(Response::new)
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Reply<AcknowledgeResponse> {
        let (call, mut request) = self.resume(request)?;
        check::process_id(&request.process_id)?;
        call.forward(request.sandbox.take(), method!("Acknowledge", SMALL), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Reply<WriteStdinResponse> {
        let (call, mut request) = self.resume(request)?;
        check::process_id(&request.process_id)?;
        check::size("the input", request.data.len(), limits::DATA_BYTES, "send it in smaller pieces")?;
        call.forward(request.sandbox.take(), method!("WriteStdin", SMALL), UNLIMITED, request)
            .await
            .map(Response::new)
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Reply<SignalResponse> {
        let (call, mut request) = self.resume(request)?;
        check::process_id(&request.process_id)?;
        if !(1..=64).contains(&request.signal) {
            return Err(check::invalid(format!(
                "{} is not a signal; use a Linux signal number from 1 to 64",
                request.signal
            )));
        }
        // Never repeated here: a second signal can mean something else than the first.
        let lease = call.lease(request.sandbox.take()).await?;
        within(GUEST_PATIENCE, lease.link().unary(method!("Signal", SMALL), request)).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Reply<CancelResponse> {
        let (call, mut request) = self.resume(request)?;
        check::process_id(&request.process_id)?;
        call.forward(request.sandbox.take(), method!("Cancel", PROCESSES), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }

    async fn list_processes(&self, request: Request<ListProcessesRequest>) -> Reply<ListProcessesResponse> {
        let (call, mut request) = self.begin(request)?;
        call.forward(request.sandbox.take(), method!("ListProcesses", PROCESSES), GUEST_PATIENCE, request)
            .await
            .map(Response::new)
    }
}
