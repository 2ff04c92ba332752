//! Carries streamed output that nobody has read across a stop.
//!
//! Format 1 is a series of length-prefixed `AttachResponse` messages. Each command has some with its
//! output and then one that describes the process, so a truncated file yields no partial command.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Instant, SystemTime},
};

use berth_proto::{
    limits::CHUNK_BYTES,
    sandbox::PRIVATE_FOLDER,
    v1::{self, AttachResponse, CellOutput, Output, OutputMode, output::Piece},
};
use tokio::sync::{mpsc, watch};

use super::{
    Process, Processes,
    handle::{Phase, State},
    output::{OutputLog, Stream},
    table::is_promised_to_a_reader,
};
use crate::{
    frames,
    ledger::{self, Digest},
    lock,
};

/// The file's name carries the version of its format.
fn path() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join("unread.v1")
}

impl Processes {
    /// Saves unread output just before the guest exits. If the disk is full, a later reader is told of a gap.
    pub(crate) fn save_unread_output(&self) -> io::Result<()> {
        let mut unread = self.list();
        unread.retain(|process| is_promised_to_a_reader(&process.state()));
        if unread.is_empty() {
            return Ok(());
        }
        let mut file = BufWriter::new(File::create(path())?);
        for process in unread {
            write_process(&mut file, &process)?;
        }
        file.flush()
    }

    /// Loads the output that the previous guest saved, and deletes the file.
    pub(super) fn load_unread_output(&self) {
        let Ok(file) = File::open(path()) else { return };
        let mut file = BufReader::new(file);
        while let Ok((described, log, cell_outputs)) = read_process(&mut file) {
            let Ok(Some(record)) = self.ledger.find(&ledger::of_process(&described.id)) else { continue };
            let process = rebuild_process(described, log, cell_outputs, record.request);
            let mut table = lock(&self.table);
            table.add(process.clone(), 0);
            table.settle(&process, 0);
        }
        let _ = fs::remove_file(path());
    }
}

fn write_process(file: &mut impl Write, process: &Process) -> io::Result<()> {
    let mut offset = process.state().log.first_unread();
    loop {
        let output = process.state().log.read(offset, CHUNK_BYTES);
        let Some(last) = output.last() else { break };
        offset = last.next_offset();
        file.write_all(&frames::encode(&AttachResponse { output, ..AttachResponse::default() }))?;
    }
    let cell_output = process.state().cell.outputs.clone();
    let end = AttachResponse { output: Vec::new(), process: Some(process.describe()), cell_output };
    file.write_all(&frames::encode(&end))
}

fn read_process(file: &mut impl Read) -> io::Result<(v1::Process, OutputLog, Vec<CellOutput>)> {
    let mut log = None;
    loop {
        let AttachResponse { output, process, cell_output } = frames::read(file)?;
        for Output { offset, piece } in output {
            let log = log.get_or_insert_with(|| OutputLog::unread_from(offset));
            match piece {
                Some(Piece::Stdout(data)) => log.append(Stream::Stdout, &data),
                Some(Piece::Stderr(data)) => log.append(Stream::Stderr, &data),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        if let Some(process) = process {
            return Ok((process, log.ok_or(io::ErrorKind::InvalidData)?, cell_output));
        }
    }
}

fn rebuild_process(
    described: v1::Process,
    log: OutputLog,
    cell_outputs: Vec<CellOutput>,
    request: Digest,
) -> Arc<Process> {
    let end = described.end.unwrap_or_default();
    let ended_at = end.ended_at.and_then(|time| SystemTime::try_from(time).ok());
    let age = ended_at.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    let phase = Phase::Ended(end, Instant::now().checked_sub(age).unwrap_or_else(Instant::now));
    let mut state = State::new(log, phase);
    state.cell.outputs = cell_outputs;
    state.cell.execution_count = described.execution_count;
    Arc::new(Process {
        id: described.id,
        request,
        summary: described.summary,
        note: described.note,
        started_at: described
            .started_at
            .and_then(|time| time.try_into().ok())
            .unwrap_or_else(SystemTime::now),
        mode: OutputMode::Streamed,
        room: described.max_output_bytes as usize,
        state: watch::Sender::new(state),
        controls: mpsc::unbounded_channel().0,
        stdin: Default::default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_opens_and_a_cut_copy_gives_no_half_command() {
        let file =
            fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/0.2.0/unread.v1")).unwrap();
        let (process, log, _) = read_process(&mut &file[..]).unwrap();
        assert_eq!(process.end.unwrap().exit_code, Some(3));
        assert_eq!(log.read(0, 100)[0].piece, Some(Piece::Stdout("plum\n".into())));
        assert!((0..file.len()).all(|length| read_process(&mut &file[..length]).is_err()));
    }
}
