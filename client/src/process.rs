//! A started command: its output, its input, and ending it.

use std::collections::VecDeque;

use berth_proto::{
    limits,
    v1::{self, cell_output::Kind},
};
use bytes::Bytes;

use crate::{CellError, CellResult, Outcome, Output, Result, Sandbox, connection::call, retry::Resuming};

/// A handle to a command in a sandbox.
#[derive(Clone, Debug)]
pub struct Process {
    sandbox: Sandbox,
    id: String,
}

impl Process {
    pub(crate) fn new(sandbox: Sandbox, id: String) -> Self {
        Self { sandbox, id }
    }

    /// Returns the id that it was started with.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns its output from `offset`, then its end. Reading lets a streamed command go on.
    pub fn events(&self, offset: u64) -> Events {
        Events {
            process: self.clone(),
            replies: Resuming::new(),
            pending: VecDeque::new(),
            pending_of_cell: VecDeque::new(),
            received_of_cell: 0,
            ended: None,
            offset,
            acknowledged: 0,
            acknowledge_every: None,
            watching: false,
        }
    }

    /// Works like [`Self::events`], but acknowledges nothing, so it takes no output away from the main
    /// reader.
    pub fn watch(&self, offset: u64) -> Events {
        Events { watching: true, ..self.events(offset) }
    }

    /// Waits for its end, discarding its output.
    pub async fn wait(&self) -> Result<Outcome> {
        let mut events = self.events(0);
        loop {
            if let Event::Ended(outcome) = events.next().await? {
                return Ok(outcome);
            }
        }
    }

    /// Returns its input, from the first byte. Bytes that it already has are not given twice.
    pub fn stdin(&self) -> Stdin {
        Stdin { process: self.clone(), offset: 0 }
    }

    /// Types at its terminal, after whatever anyone has typed before. The call is repeated only
    /// after a refusal, so a fault can lose the keys but never doubles them.
    pub async fn send_keys(&self, keys: impl Into<Bytes>) -> Result<()> {
        let sandbox = self.sandbox.reference();
        let process_id = self.id.clone();
        let request = v1::WriteStdinRequest {
            sandbox,
            process_id,
            data: keys.into(),
            append: true,
            ..Default::default()
        };
        let connection = &self.sandbox.connection;
        let attempt = || async { connection.processes().write_stdin(request.clone()).await };
        connection.at_most_once(attempt).await.map(drop)
    }

    /// Changes the size of its terminal.
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let size = Some(v1::TerminalSize { rows: rows.into(), columns: columns.into() });
        let request =
            v1::ResizeRequest { sandbox: self.sandbox.reference(), process_id: self.id.clone(), size };
        call!(self.sandbox.connection, processes.resize(request)).map(drop)
    }

    /// Sends a Linux signal to its process group. The call is not repeated after a fault.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let request =
            v1::SignalRequest { sandbox: self.sandbox.reference(), process_id: self.id.clone(), signal };
        let connection = &self.sandbox.connection;
        let attempt = || async { connection.processes().signal(request.clone()).await };
        connection.at_most_once(attempt).await.map(drop)
    }

    /// Kills it and every descendant. If it has not started yet, it never will. A cell is interrupted instead.
    pub async fn cancel(&self) -> Result<Outcome> {
        let request = v1::CancelRequest {
            sandbox: self.sandbox.reference(),
            process_id: self.id.clone(),
            forestall: true,
        };
        Outcome::of(call!(self.sandbox.connection, processes.cancel(request))?.process)
    }
}

/// Something that a process did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The process wrote output.
    Output(Output),
    /// A cell displayed a value, or its last expression had one.
    Result(Box<CellResult>),
    /// A cell failed.
    Error(CellError),
    /// The process ended. No event follows this one.
    Ended(Outcome),
}

/// A process's output and end, resumed after any cut.
#[derive(Debug)]
pub struct Events {
    process: Process,
    replies: Resuming<v1::AttachResponse>,
    pending: VecDeque<v1::Output>,
    /// A cell's results and error, which come after the pending output.
    pending_of_cell: VecDeque<Kind>,
    received_of_cell: u32,
    ended: Option<Outcome>,
    /// The offset up to which the caller has been given the output.
    offset: u64,
    acknowledged: u64,
    /// How many bytes are acknowledged at a time. It is set once the guest has said that the process is
    /// streamed.
    acknowledge_every: Option<u64>,
    watching: bool,
}

impl Events {
    /// Returns the next event. After the end, it returns the end again. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            while let Some(output) = self.pending.pop_front() {
                self.offset = output.next_offset();
                if let Some(output) = Output::from_wire(output) {
                    return Ok(Event::Output(output));
                }
            }
            match self.pending_of_cell.pop_front() {
                Some(Kind::Result(result)) => {
                    return Ok(Event::Result(CellResult::from_wire(*result).into()));
                }
                Some(Kind::Error(error)) => return Ok(Event::Error(CellError::from_wire(error))),
                None => {}
            }
            if let Some(outcome) = self.ended.clone() {
                if let Some(request) = self.acknowledgement(1) {
                    // This only frees the guest's memory sooner, so failing to is no loss.
                    let _ = self.process.sandbox.connection.processes().acknowledge(request).await;
                    self.acknowledged = self.offset;
                }
                return Ok(Event::Ended(outcome));
            }
            self.receive().await?;
        }
    }

    /// Returns the offset of the first byte that [`Self::next`] has not yet returned.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    async fn receive(&mut self) -> Result<()> {
        let Process { sandbox, id } = &self.process;
        let connection = &sandbox.connection;
        let offset = self.offset;
        if let Some(request) = self.acknowledge_every.and_then(|min_bytes| self.acknowledgement(min_bytes)) {
            call!(connection, processes.acknowledge(request))?;
            self.acknowledged = offset;
        }
        let cell_outputs_received = self.received_of_cell;
        let attach = || async {
            let request = v1::AttachRequest {
                sandbox: sandbox.reference(),
                process_id: id.clone(),
                offset,
                cell_outputs_received,
                only_reader: false,
            };
            connection.once(connection.processes().attach(request)).await
        };
        let message = self.replies.next(connection, false, attach).await?.unwrap_or_default();
        self.pending.extend(message.output);
        self.received_of_cell += message.cell_output.len() as u32;
        self.pending_of_cell.extend(message.cell_output.into_iter().filter_map(|output| output.kind));
        let Some(process) = message.process else { return Ok(()) };
        if process.output_mode() == v1::OutputMode::Streamed && !self.watching {
            self.acknowledge_every = Some(u64::from(process.max_output_bytes / 16).max(1));
        }
        if process.end.is_some() {
            self.ended = Some(Outcome::of(Some(process))?);
            self.replies = Resuming::new();
        }
        Ok(())
    }

    /// Returns the request that frees what the caller has taken, if that is at least `min_bytes` bytes.
    fn acknowledgement(&self, min_bytes: u64) -> Option<v1::AcknowledgeRequest> {
        let is_due =
            self.acknowledge_every.is_some() && self.offset.saturating_sub(self.acknowledged) >= min_bytes;
        is_due.then(|| v1::AcknowledgeRequest {
            sandbox: self.process.sandbox.reference(),
            process_id: self.process.id.clone(),
            offset: self.offset,
        })
    }
}

/// A process's input.
#[derive(Debug)]
pub struct Stdin {
    process: Process,
    offset: u64,
}

impl Stdin {
    /// Writes `data`, and returns when the process's pipe has taken all of it.
    pub async fn write(&mut self, data: impl Into<Bytes>) -> Result<()> {
        let mut data = data.into();
        while !data.is_empty() {
            self.send(data.split_to(data.len().min(limits::DATA_BYTES / 4)), false).await?;
        }
        Ok(())
    }

    /// Gives the process end of file.
    pub async fn close(mut self) -> Result<()> {
        self.send(Bytes::new(), true).await
    }

    async fn send(&mut self, data: Bytes, close: bool) -> Result<()> {
        let Process { sandbox, id } = &self.process;
        let offset = self.offset;
        let length = data.len() as u64;
        let request = v1::WriteStdinRequest {
            sandbox: sandbox.reference(),
            process_id: id.clone(),
            offset,
            data,
            close,
            append: false,
        };
        call!(sandbox.connection, processes.write_stdin(request))?;
        self.offset += length;
        Ok(())
    }
}
