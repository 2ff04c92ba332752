//! Implements `berth.guest.v1.GuestService`, the calls that only the service makes.

use std::sync::atomic::Ordering;

use berth_proto::{
    error,
    guest::{guest_service_server::GuestService, *},
    sandbox::capability,
    v1::{ForwardRequest, ForwardResponse, Reason},
};
use tonic::{Request, Response, Streaming};

use super::{Api, Replies, Reply, owner};
use crate::{gvisor, ledger};

const CAPABILITIES: [&str; 6] = [
    capability::PROCESSES,
    capability::FILES,
    capability::WATCH,
    capability::SNAPSHOTS,
    capability::NETWORK,
    capability::TERMINALS,
];

#[tonic::async_trait]
impl GuestService for Api {
    async fn hello(&self, request: Request<HelloRequest>) -> Reply<HelloResponse> {
        let HelloRequest { owner, env, certificates, ran_out_of_memory } = request.into_inner();
        let failed = |cause| error(Reason::SandboxFailed, format!("cannot claim the sandbox: {cause}"));
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let mut reply = HelloResponse {
            capabilities: CAPABILITIES.map(Into::into).into(),
            kernel: Some(Kernel { release, gvisor: gvisor::is_kernel() }),
            ..Default::default()
        };
        if let Some(owner) = owner {
            self.processes.ran_out_of_memory.store(ran_out_of_memory, Ordering::Relaxed);
            if owner::claim(&owner).map_err(failed)? {
                self.processes.clock.touch();
            }
            let trusting = crate::trust::install(&certificates).map_err(failed)?;
            self.processes.set_sandbox_env(trusting.into_iter().chain(env).collect());
        } else {
            reply.owner = owner::stored().map_err(failed)?;
            reply.pristine = reply.owner.is_none() && owner::folders_are_empty();
            if reply.pristine {
                self.processes.warm_up().await;
            }
        }
        Ok(Response::new(reply))
    }

    async fn look(&self, request: Request<LookRequest>) -> Reply<LookResponse> {
        let disk_bytes = self.disk.used(request.into_inner().measure_disk).await;
        let (idle_for, commands) = self.processes.clock.read();
        let counters = &self.processes.counters;
        Ok(Response::new(LookResponse {
            idle_for: idle_for.try_into().ok(),
            commands,
            memory_bytes: counters.memory_bytes(),
            pids: counters.pids() as u32,
            disk_bytes,
            cpu_millis: counters.cpu_millis(),
        }))
    }

    async fn await_end(&self, request: Request<AwaitEndRequest>) -> Reply<AwaitEndResponse> {
        let process = self.processes.get(&request.into_inner().process_id)?;
        process.ended().await?;
        Ok(Response::new(AwaitEndResponse { process: Some(process.describe()) }))
    }

    type AcceptStream = Replies<ForwardResponse>;

    async fn accept(&self, request: Request<Streaming<ForwardRequest>>) -> Reply<Self::AcceptStream> {
        self.tunnels.accept(request.into_inner()).await.map(Response::new)
    }

    type ConnectStream = Replies<ForwardResponse>;

    async fn connect(&self, request: Request<Streaming<ForwardRequest>>) -> Reply<Self::ConnectStream> {
        self.tunnels.connect(request.into_inner()).await.map(Response::new)
    }

    async fn tell(&self, request: Request<TellRequest>) -> Reply<TellResponse> {
        self.processes.blocked.add(request.into_inner().blocked);
        Ok(Response::new(TellResponse {}))
    }

    type PackStream = Replies<Chunk>;

    async fn pack(&self, _: Request<PackRequest>) -> Reply<Self::PackStream> {
        self.send_snapshot().await.map(Response::new)
    }

    type SealStream = Replies<Chunk>;

    async fn seal(&self, _: Request<SealRequest>) -> Reply<Self::SealStream> {
        self.processes.shut_down().await;
        Ok(Response::new(self.send_ledger()))
    }

    async fn inherit(&self, request: Request<Streaming<Chunk>>) -> Reply<InheritResponse> {
        self.receive_ledger(request.into_inner()).await.map(|()| Response::new(InheritResponse {}))
    }

    async fn recall(&self, request: Request<RecallRequest>) -> Reply<RecallResponse> {
        let RecallRequest { process_ids, request_ids } = request.into_inner();
        // Commands are recorded last, so that they are the last to be overwritten in the ledger's ring.
        let changes = request_ids.iter().map(|id| ledger::of_file_change(id));
        self.ledger.record_as_lost(changes.chain(process_ids.iter().map(|id| ledger::of_process(id))))?;
        Ok(Response::new(RecallResponse {}))
    }

    async fn fill(&self, request: Request<Streaming<FillRequest>>) -> Reply<FillResponse> {
        self.receive_snapshot(request.into_inner()).await.map(|()| Response::new(FillResponse {}))
    }
}
