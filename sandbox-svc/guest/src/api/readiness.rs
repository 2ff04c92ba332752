//! The steps that come before a sandbox's first command, and after its last.

use std::{io, sync::Arc};

use berth_proto::{error, v1::Reason};
use tonic::Status;

use super::Api;
use crate::{root::Saver, system, user};

impl Api {
    pub(super) async fn get_ready(&self, start_command: String) -> Result<(), Status> {
        let steps = async || {
            self.with_saver("bring back", Saver::replay).await?;
            if self.settings.can_be_root() {
                system::add_sudo();
            }
            if !start_command.is_empty() {
                self.processes.run_start_command(start_command).await;
            }
            Ok(())
        };
        self.begun.get_or_try_init(steps).await.map(drop)
    }

    pub(super) async fn get_ready_to_stop(&self) -> Result<(), Status> {
        self.processes.shut_down().await;
        self.processes.all_gone().await;
        self.with_saver("save", |saver| saver.save(true)).await
    }

    /// Runs `work` as root, if the guest saves the changes to the image.
    async fn with_saver(&self, verb: &'static str, work: fn(&Saver) -> io::Result<()>) -> Result<(), Status> {
        let Some(saver) = self.saver.as_ref().map(Arc::clone) else { return Ok(()) };
        let failed = move |cause| {
            let remedy = "check the free space of the host's disk, or restore a snapshot";
            error(
                Reason::SandboxFailed,
                format!("cannot {verb} the sandbox's changes to its image ({cause}); {remedy}"),
            )
        };
        self.threads.run_as(&user::root(), move || work(&saver).map_err(failed)).await
    }
}
