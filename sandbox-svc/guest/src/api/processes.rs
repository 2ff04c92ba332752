//! Implements `berth.v1.ProcessService`.

use std::sync::Arc;

use berth_proto::{
    error,
    limits::CHUNK_BYTES,
    v1::{process_service_server::ProcessService, *},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tonic::{Request, Response, Status};

use super::{Api, Replies, Reply};
use crate::{
    budget::Share,
    process::{Process, State},
};

/// Readers are sent chunks of this size once there are many. A `Run` with less output is not counted.
const SMALL_CHUNK_BYTES: usize = 32 << 10;
/// A reader that has stalled holds this many chunks, in the buffers of gRPC and HTTP/2.
const CHUNKS_HELD: usize = 4;

#[tonic::async_trait]
impl ProcessService for Api {
    async fn run(&self, request: Request<RunRequest>) -> Reply<RunResponse> {
        let RunRequest { process_id, command, stdin, max_output_bytes, capture, .. } = request.into_inner();
        let output_mode = OutputMode::Buffered.into();
        let start = StartRequest {
            process_id,
            command,
            max_output_bytes,
            capture,
            output_mode,
            ..Default::default()
        };
        let (process, repeated) = self.processes.admit(start, stdin)?;
        process.ended().await?;
        // The share is twice the output, since the reply is one copy of it and its encoding is another.
        let bytes = process.state().memory();
        let share =
            if bytes > SMALL_CHUNK_BYTES { Some(self.budget.calls.wait_for(2 * bytes).await?) } else { None };
        let output = process.state().log.read(0, usize::MAX);
        let cell_output = process.state().cell.outputs.clone();
        Ok(holding(share, RunResponse { process: Some(process.describe()), output, repeated, cell_output }))
    }

    async fn start(&self, request: Request<StartRequest>) -> Reply<StartResponse> {
        let (process, repeated) = self.processes.admit(request.into_inner(), Bytes::new())?;
        process.started().await?;
        Ok(Response::new(StartResponse { process: Some(process.describe()), repeated }))
    }

    type AttachStream = Replies<AttachResponse>;

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<Self::AttachStream> {
        let AttachRequest { process_id, offset, cell_outputs_received, only_reader, .. } =
            request.into_inner();
        let process = self.processes.get(&process_id)?;
        let only_reader = only_reader.then(|| OnlyReader(process.clone()));
        let chunk_bytes = if self.budget.output.is_half_free() { CHUNK_BYTES } else { SMALL_CHUNK_BYTES };
        let share = self.budget.output.take(CHUNKS_HELD * chunk_bytes).await?;
        // The length of a lost command's output is not known.
        let lost = process.state().end().is_some_and(|end| end.kind() == EndKind::Lost);
        let length = process.state().log.length();
        if offset > length && !lost {
            let message = format!(
                "offset {offset} is past the {length} bytes written so far; attach from an earlier one"
            );
            return Err(error(Reason::OffsetPastEnd, message));
        }
        let reader = Reader {
            process,
            offset,
            cell_outputs: cell_outputs_received as usize,
            chunk_bytes,
            first: true,
            only_reader,
        };
        Ok(holding(Some(share), stream::try_unfold(Some(reader), Reader::next).boxed()))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Reply<AcknowledgeResponse> {
        let AcknowledgeRequest { process_id, offset, .. } = request.into_inner();
        self.processes.get(&process_id)?.acknowledge(offset);
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Reply<WriteStdinResponse> {
        let WriteStdinRequest { process_id, offset, data, close, append, .. } = request.into_inner();
        let offset = (!append).then_some(offset);
        let next_offset = self.processes.get(&process_id)?.write_stdin(offset, &data, close).await?;
        Ok(Response::new(WriteStdinResponse { next_offset }))
    }

    async fn signal(&self, request: Request<SignalRequest>) -> Reply<SignalResponse> {
        let SignalRequest { process_id, signal, .. } = request.into_inner();
        self.processes.get(&process_id)?.signal(signal)?;
        Ok(Response::new(SignalResponse {}))
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> Reply<ResizeResponse> {
        let ResizeRequest { process_id, size, .. } = request.into_inner();
        self.processes.get(&process_id)?.resize(size.unwrap_or_default()).await?;
        Ok(Response::new(ResizeResponse {}))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Reply<CancelResponse> {
        let CancelRequest { process_id, forestall, .. } = request.into_inner();
        if forestall {
            self.processes.forestall(&process_id)?;
        }
        let process = self.processes.get(&process_id)?;
        process.cancel().await?;
        Ok(Response::new(CancelResponse { process: Some(process.describe()) }))
    }

    async fn list_processes(&self, _: Request<ListProcessesRequest>) -> Reply<ListProcessesResponse> {
        let processes = self.processes.list().iter().map(|process| process.describe()).collect();
        Ok(Response::new(ListProcessesResponse { processes }))
    }

    async fn create_context(&self, request: Request<CreateContextRequest>) -> Reply<CreateContextResponse> {
        let context = self.processes.create_context(&request.into_inner().context.unwrap_or_default())?;
        Ok(Response::new(CreateContextResponse { context: Some(context) }))
    }

    async fn list_contexts(&self, _: Request<ListContextsRequest>) -> Reply<ListContextsResponse> {
        Ok(Response::new(ListContextsResponse { contexts: self.processes.list_contexts() }))
    }

    async fn restart_context(
        &self,
        request: Request<RestartContextRequest>,
    ) -> Reply<RestartContextResponse> {
        let existed = self.processes.end_context(&request.into_inner().name, false).await;
        Ok(Response::new(RestartContextResponse { existed }))
    }

    async fn delete_context(&self, request: Request<DeleteContextRequest>) -> Reply<DeleteContextResponse> {
        let existed = self.processes.end_context(&request.into_inner().name, true).await;
        Ok(Response::new(DeleteContextResponse { existed }))
    }
}

/// Attaches `share` to the reply, so that it stays taken until the reply has been sent.
fn holding<T>(share: Option<Share>, reply: T) -> Response<T> {
    let mut response = Response::new(reply);
    if let Some(share) = share {
        response.extensions_mut().insert(Arc::new(share));
    }
    response
}

struct Reader {
    process: Arc<Process>,
    offset: u64,
    /// How many of a cell's outputs have been sent.
    cell_outputs: usize,
    chunk_bytes: usize,
    first: bool,
    only_reader: Option<OnlyReader>,
}

/// Lets a streamed process run on without a reader, once this is dropped.
struct OnlyReader(Arc<Process>);

impl Drop for OnlyReader {
    fn drop(&mut self) {
        self.0.detach();
    }
}

impl Reader {
    async fn next(reader: Option<Self>) -> Result<Option<(AttachResponse, Option<Self>)>, Status> {
        let Some(mut reader) = reader else { return Ok(None) };
        let process = reader.process.clone();
        let first = std::mem::take(&mut reader.first);
        process.until(|state| first || reader.has_more(state) || state.end().is_some()).await?;
        let mut reply = reader.take(&process.state());
        let last = process.state().end().is_some() && !reader.has_more(&process.state());
        if reader.only_reader.is_some() && !reply.output.is_empty() {
            process.acknowledge(reader.offset);
        }
        reply.process = (first || last).then(|| {
            let mut described = process.describe();
            // A reader learns of the end only once it has all the output.
            if !last {
                described.end = None;
            }
            described
        });
        Ok(Some((reply, (!last).then_some(reader))))
    }

    fn has_more(&self, state: &State) -> bool {
        state.log.length() > self.offset || state.cell.outputs.len() > self.cell_outputs
    }

    /// Takes the next output, which stops at a cell's next result so that the two stay in order.
    fn take(&mut self, state: &State) -> AttachResponse {
        let next = state.cell.outputs.get(self.cell_outputs);
        let before_next = next.map_or(u64::MAX, |next| next.offset.saturating_sub(self.offset));
        let output = state.log.read(self.offset, before_next.min(self.chunk_bytes as u64) as usize);
        self.offset = output.last().map_or(self.offset, Output::next_offset);
        let cell_output = Vec::from_iter(next.filter(|next| next.offset <= self.offset).cloned());
        self.cell_outputs += cell_output.len();
        AttachResponse { output, process: None, cell_output }
    }
}
