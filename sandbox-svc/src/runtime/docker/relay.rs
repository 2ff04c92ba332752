//! One long-lived exec, whose stdio is the stream to the guest.

use std::io;

use berth_proto::{limits::CHUNK_BYTES, sandbox::GUEST_PROGRAM};
use bollard::{
    container::LogOutput,
    exec::{StartExecOptions, StartExecResults},
    models::ExecConfig,
};
use futures_util::StreamExt;
use tokio_util::io::StreamReader;

use super::engine::Engine;
use crate::runtime::{Result, RuntimeError, Stream};

pub(super) async fn open(engine: &Engine, container: &str) -> Result<Box<dyn Stream>> {
    let exec = ExecConfig {
        cmd: Some(vec![GUEST_PROGRAM.into(), "link".into()]),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        ..Default::default()
    };
    let failed = engine.failed("open a link to the sandbox");
    let created = engine.api.create_exec(container, exec).await.map_err(&failed)?;
    let options = StartExecOptions { output_capacity: Some(CHUNK_BYTES / 4), ..Default::default() };
    let StartExecResults::Attached { output, input } =
        engine.api.start_exec(&created.id, Some(options)).await.map_err(&failed)?
    else {
        return Err(RuntimeError::Refused("Docker did not attach to the sandbox's relay".into()));
    };
    let output = output.map(|frame| match frame.map_err(io::Error::other)? {
        LogOutput::StdOut { message } => Ok(message),
        // A frame that was cut short arrives as another kind, with its header still in it.
        _ => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
    });
    Ok(Box::new(tokio::io::join(StreamReader::new(output), input)))
}
