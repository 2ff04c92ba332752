//! A template's start command, which starts the image's services.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use berth_proto::v1::{Command, NoticeKind, OutputMode, StartRequest, command::Program, output::Piece};
use bytes::Bytes;
use tonic::Status;

use super::{Origin, Processes};

/// Commands wait this long for the start command to end. After that it runs on beside them.
const WAIT: Duration = Duration::from_secs(30);
const OUTPUT_BYTES: u32 = 64 << 10;
const QUOTED_BYTES: usize = 1000;

impl Processes {
    /// A failure is only reported, so that a broken service cannot lock its user out of the sandbox.
    pub(crate) async fn run_start_command(self: &Arc<Self>, script: String) {
        let processes = self.clone();
        let running = tokio::spawn(async move {
            let failure = match processes.run_to_end(script).await {
                Ok(None) => return,
                Ok(Some(failure)) => failure,
                Err(refusal) => refusal.message().into(),
            };
            processes
                .pending
                .add(NoticeKind::StartFailed, format!("The template's start command failed: {failure}"));
        });
        let _ = tokio::time::timeout(WAIT, running).await;
    }

    /// Returns how the command failed, if it did.
    async fn run_to_end(self: &Arc<Self>, script: String) -> Result<Option<String>, Status> {
        let user = if self.settings.can_be_root() { "root".into() } else { String::new() };
        let command = Command {
            program: Some(Program::Script(script)),
            user,
            merge_stderr: true,
            ..Default::default()
        };
        let request = StartRequest {
            process_id: format!("start-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()),
            command: Some(command),
            max_output_bytes: OUTPUT_BYTES,
            output_mode: OutputMode::Detached.into(),
            ..Default::default()
        };
        let (process, _) = self.admit_from(Origin::Template, request, Bytes::new(), None)?;
        process.ended().await?;
        let state = process.state();
        let how = match state.end().and_then(|end| end.exit_code) {
            Some(0) => return Ok(None),
            Some(code) => format!("it exited with code {code}"),
            None => "it was killed".into(),
        };
        let last = state.log.read(state.log.length().saturating_sub(QUOTED_BYTES as u64), QUOTED_BYTES);
        let mut output = Vec::new();
        for piece in last.into_iter().filter_map(|output| output.piece) {
            if let Piece::Stdout(data) = piece {
                output.extend(data);
            }
        }
        Ok(Some(format!("{how}. Its output ends: {}", String::from_utf8_lossy(&output).trim())))
    }
}
