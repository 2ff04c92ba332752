//! Puts the gRPC services together, each behind the gate and the budget.

use std::sync::Arc;

use berth_proto::{
    limits,
    v1::{
        admin_service_server::{self, AdminServiceServer},
        file_service_server::{self, FileServiceServer},
        monitor_service_server::{self, MonitorServiceServer},
        network_service_server::{self, NetworkServiceServer},
        process_service_server::{self, ProcessServiceServer},
        sandbox_service_server::{self, SandboxServiceServer},
        snapshot_service_server::{self, SnapshotServiceServer},
    },
};
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{Api, gate::Gate, metered::Budgeted};
use crate::{Error, service::Service};

/// Health checks and reflection need no token, and their requests are only names.
const ANONYMOUS_MESSAGE_BYTES: usize = 4 << 10;

/// Sets the status that the standard gRPC health service reports.
pub(crate) struct Health(HealthReporter);

impl Health {
    pub(crate) async fn set_serving(&self, is_serving: bool) {
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        // The empty name stands for the whole server.
        let names = [
            "",
            sandbox_service_server::SERVICE_NAME,
            process_service_server::SERVICE_NAME,
            file_service_server::SERVICE_NAME,
            snapshot_service_server::SERVICE_NAME,
            network_service_server::SERVICE_NAME,
            admin_service_server::SERVICE_NAME,
            monitor_service_server::SERVICE_NAME,
        ];
        for name in names {
            self.0.set_service_status(name, status).await;
        }
    }
}

pub(crate) fn routes(core: &Arc<Service>) -> Result<(Routes, Health), Error> {
    let api = Arc::new(Api { service: core.clone() });
    // These are macros because the generated servers share no trait for their size limit.
    macro_rules! metered {
        ($service:expr, $message_bytes:expr) => {
            Budgeted {
                service: $service.max_decoding_message_size($message_bytes),
                budget: core.budget().clone(),
                message_bytes: $message_bytes,
            }
        };
    }
    macro_rules! gated {
        ($server:ident, $message_bytes:expr) => {
            Gate { service: metered!($server::from_arc(api.clone()), $message_bytes), core: core.clone() }
        };
    }
    let (health, health_service) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(berth_proto::DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |cause: tonic_reflection::server::Error| Error(format!("cannot set up reflection: {cause}"));
    let routes = Routes::new(metered!(health_service, ANONYMOUS_MESSAGE_BYTES))
        .add_service(metered!(reflection().build_v1().map_err(broken)?, ANONYMOUS_MESSAGE_BYTES))
        .add_service(metered!(reflection().build_v1alpha().map_err(broken)?, ANONYMOUS_MESSAGE_BYTES))
        .add_service(gated!(SandboxServiceServer, limits::DATA_BYTES))
        .add_service(gated!(ProcessServiceServer, limits::MESSAGE_BYTES))
        .add_service(gated!(FileServiceServer, limits::MESSAGE_BYTES))
        .add_service(gated!(SnapshotServiceServer, 2 * limits::DATA_BYTES))
        .add_service(gated!(NetworkServiceServer, limits::CHUNK_BYTES + 1024))
        .add_service(gated!(AdminServiceServer, limits::DATA_BYTES))
        .add_service(gated!(MonitorServiceServer, limits::DATA_BYTES))
        .prepare();
    Ok((routes, Health(health)))
}
