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
use crate::{gvisor, ledger, workdir};

const CAPABILITIES: [&str; 9] = [
    capability::PROCESSES,
    capability::FILES,
    capability::WATCH,
    capability::SNAPSHOTS,
    capability::NETWORK,
    capability::TERMINALS,
    capability::USERS,
    capability::CELLS,
    capability::WRITERS,
];

#[tonic::async_trait]
impl GuestService for Api {
    async fn hello(&self, request: Request<HelloRequest>) -> Reply<HelloResponse> {
        let HelloRequest { owner, env, certificates, ran_out_of_memory, loopback, host_disk } =
            request.into_inner();
        let failed = |cause| error(Reason::SandboxFailed, format!("cannot claim the sandbox: {cause}"));
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let mut reply = HelloResponse {
            capabilities: CAPABILITIES.map(Into::into).into(),
            kernel: Some(Kernel { release, gvisor: gvisor::is_kernel() }),
            workdir: workdir::get().to_string_lossy().into_owned(),
            ..Default::default()
        };
        let is_seeded = !self.settings.seeded_folders().is_empty();
        if let Some(owner) = owner {
            self.processes.ran_out_of_memory.store(ran_out_of_memory, Ordering::Relaxed);
            if owner::claim(&owner, is_seeded).map_err(failed)? {
                self.processes.clock.touch();
            }
            self.tunnels.network.set_loopback_rules(loopback);
            self.processes.host_disk.describe(host_disk);
            let trusting = crate::trust::install(&certificates).map_err(failed)?;
            self.processes.set_sandbox_env(trusting.into_iter().chain(env).collect());
        } else {
            reply.owner = owner::stored().map_err(failed)?;
            // Seeded folders are never empty, so there only the owner's record shows that they were in use.
            reply.pristine = reply.owner.is_none() && (is_seeded || owner::folders_are_empty());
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

    async fn kill_writers(&self, _: Request<KillWritersRequest>) -> Reply<KillWritersResponse> {
        self.disk.report_overrun();
        Ok(Response::new(KillWritersResponse {}))
    }

    async fn await_end(&self, request: Request<AwaitEndRequest>) -> Reply<AwaitEndResponse> {
        let process = self.processes.get(&request.into_inner().process_id)?;
        process.ended().await?;
        Ok(Response::new(AwaitEndResponse { process: Some(process.describe()) }))
    }

    async fn begin(&self, request: Request<BeginRequest>) -> Reply<BeginResponse> {
        self.get_ready(request.into_inner().start_command).await.map(|()| Response::new(BeginResponse {}))
    }

    async fn finish(&self, _: Request<FinishRequest>) -> Reply<FinishResponse> {
        self.get_ready_to_stop().await.map(|()| Response::new(FinishResponse {}))
    }

    async fn restart(&self, _: Request<RestartRequest>) -> Reply<RestartResponse> {
        self.restart.notify_one();
        std::future::pending().await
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

    async fn pack(&self, request: Request<PackRequest>) -> Reply<Self::PackStream> {
        self.send_snapshot(request.into_inner().image).await.map(Response::new)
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
        let RecallRequest { process_ids, request_ids, contexts } = request.into_inner();
        self.processes.recall_contexts(contexts);
        // Commands are recorded last, so that they are the last to be overwritten in the ledger's ring.
        let changes = request_ids.iter().map(|id| ledger::of_file_change(id));
        self.ledger.record_as_lost(changes.chain(process_ids.iter().map(|id| ledger::of_process(id))))?;
        Ok(Response::new(RecallResponse {}))
    }

    async fn fill(&self, request: Request<Streaming<FillRequest>>) -> Reply<FillResponse> {
        self.receive_snapshot(request.into_inner()).await.map(|()| Response::new(FillResponse {}))
    }
}
