//! What a command wrote, and how it ended.

use std::{fmt, time::SystemTime};

use berth_proto::v1::{self, cell_output::Kind, output::Piece};
use bytes::Bytes;

use crate::{CellError, CellResult, Error, Result, wire::system_time};

/// A piece of output. It may end inside a character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Bytes written to stdout.
    Stdout(Bytes),
    /// Bytes written to stderr.
    Stderr(Bytes),
    /// This many bytes were not kept.
    Gap(u64),
}

impl Output {
    pub(crate) fn from_wire(output: v1::Output) -> Option<Self> {
        Some(match output.piece? {
            Piece::Stdout(data) => Self::Stdout(data),
            Piece::Stderr(data) => Self::Stderr(data),
            Piece::Gap(size) => Self::Gap(size),
        })
    }
}

/// How a command ended. `Display` gives a phrase such as "timed out".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// It exited with this code.
    Exited(i32),
    /// The Linux signal of this number ended it.
    Signalled(i32),
    /// It passed its timeout, and was killed with its descendants.
    TimedOut,
    /// It was cancelled, with its descendants.
    Cancelled,
    /// The kernel killed it at the sandbox's memory limit.
    OutOfMemory,
    /// The sandbox stopped or died while it ran.
    Lost,
    /// An end that is newer than this client.
    Unknown,
}

impl fmt::Display for End {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(formatter, "exited with code {code}"),
            Self::Signalled(signal) => write!(formatter, "was ended by signal {signal}"),
            Self::TimedOut => formatter.write_str("timed out"),
            Self::Cancelled => formatter.write_str("was cancelled"),
            Self::OutOfMemory => formatter.write_str("ran out of memory"),
            Self::Lost => formatter.write_str("was lost when its sandbox stopped"),
            Self::Unknown => formatter.write_str("ended in a way that this client does not know"),
        }
    }
}

/// A command's end, with what explains it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// How it ended.
    pub end: End,
    /// Limits that were met while it ran.
    pub notices: Vec<Notice>,
    /// The file that its output went to, if any.
    pub captured: Option<Captured>,
    /// How much it wrote, kept or not.
    pub output_bytes: u64,
}

impl Outcome {
    pub(crate) fn of(process: Option<v1::Process>) -> Result<Self> {
        process
            .and_then(|process| ProcessInfo::from_wire(process).outcome)
            .ok_or_else(|| Error::malformed("end"))
    }

    fn from_wire(end: v1::End, output_bytes: u64) -> Self {
        let kind = match (end.kind(), end.exit_code, end.signal) {
            (v1::EndKind::Exited, Some(code), _) => End::Exited(code),
            (v1::EndKind::Signalled, _, Some(signal)) => End::Signalled(signal),
            (v1::EndKind::TimedOut, ..) => End::TimedOut,
            (v1::EndKind::Cancelled, ..) => End::Cancelled,
            (v1::EndKind::OutOfMemory, ..) => End::OutOfMemory,
            (v1::EndKind::Lost, ..) => End::Lost,
            _ => End::Unknown,
        };
        Self {
            end: kind,
            notices: end.notices.into_iter().map(Notice::from_wire).collect(),
            captured: end.captured.map(|file| Captured { path: file.path, size: file.size_bytes }),
            output_bytes,
        }
    }
}

/// Something that a person or a model should know about a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// What it is about.
    pub kind: NoticeKind,
    /// One sentence that names the cause.
    pub message: String,
}

impl Notice {
    fn from_wire(notice: v1::Notice) -> Self {
        let kind = match notice.kind() {
            v1::NoticeKind::Unspecified => NoticeKind::Other,
            v1::NoticeKind::MemoryLimit => NoticeKind::MemoryLimit,
            v1::NoticeKind::ProcessLimit => NoticeKind::ProcessLimit,
            v1::NoticeKind::DiskLimit => NoticeKind::DiskLimit,
            v1::NoticeKind::CaptureFailed => NoticeKind::CaptureFailed,
            v1::NoticeKind::BackgroundEnded => NoticeKind::BackgroundEnded,
            v1::NoticeKind::Blocked => NoticeKind::Blocked,
            v1::NoticeKind::StartFailed => NoticeKind::StartFailed,
            v1::NoticeKind::UnsavedChanges => NoticeKind::UnsavedChanges,
            v1::NoticeKind::VariablesLost => NoticeKind::VariablesLost,
            v1::NoticeKind::ResultsDropped => NoticeKind::ResultsDropped,
        };
        Self { kind, message: notice.message }
    }
}

/// What a [`Notice`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoticeKind {
    /// The kernel killed some process at the memory limit.
    MemoryLimit,
    /// A stop ended the background processes of earlier commands.
    BackgroundEnded,
    /// The sandbox was at its process limit.
    ProcessLimit,
    /// The sandbox was over its disk limit.
    DiskLimit,
    /// The capture file could not be written in full.
    CaptureFailed,
    /// The template's start command failed.
    StartFailed,
    /// The latest changes outside the durable folders may be lost, or cannot be saved.
    UnsavedChanges,
    /// The proxy refused, or could not make, a connection.
    Blocked,
    /// The variables of a cell's context have gone, as after a stop or at the memory limit.
    VariablesLost,
    /// A cell had more results than are kept.
    ResultsDropped,
    /// A kind that is newer than this client.
    Other,
}

/// The file that a command's output went to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Captured {
    /// Its absolute path.
    pub path: String,
    /// How much of the output, from its start, it holds.
    pub size: u64,
}

/// A running or recently ended process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// The id that it was started with.
    pub id: String,
    /// The start of its script or arguments.
    pub summary: String,
    /// Its pid in the sandbox, if that is known. For a cell it is the interpreter's.
    pub pid: Option<u32>,
    /// When it started.
    pub started_at: SystemTime,
    /// How much it has written so far.
    pub output_bytes: u64,
    /// How it ended, or `None` while it runs.
    pub outcome: Option<Outcome>,
}

impl ProcessInfo {
    pub(crate) fn from_wire(process: v1::Process) -> Self {
        Self {
            id: process.id,
            summary: process.summary,
            pid: Some(process.pid).filter(|&pid| pid != 0),
            output_bytes: process.output_bytes,
            started_at: system_time(process.started_at).unwrap_or(SystemTime::UNIX_EPOCH),
            outcome: process.end.map(|end| Outcome::from_wire(end, process.output_bytes)),
        }
    }
}

/// A finished [`Sandbox::run`](crate::Sandbox::run). A failing command is a result, not an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunResult {
    /// How it ended.
    pub outcome: Outcome,
    /// The output that was kept, in order of arrival.
    pub output: Vec<Output>,
    /// For a cell, what it displayed, and then the value of its last expression.
    pub results: Vec<CellResult>,
    /// For a cell that did not succeed, why not.
    pub error: Option<CellError>,
}

impl RunResult {
    pub(crate) fn from_wire(reply: v1::RunResponse) -> Result<Self> {
        let mut result = Self {
            outcome: Outcome::of(reply.process)?,
            output: reply.output.into_iter().filter_map(Output::from_wire).collect(),
            results: Vec::new(),
            error: None,
        };
        for kind in reply.cell_output.into_iter().filter_map(|output| output.kind) {
            match kind {
                Kind::Result(shown) => result.results.push(CellResult::from_wire(*shown)),
                Kind::Error(error) => result.error = Some(CellError::from_wire(error)),
            }
        }
        Ok(result)
    }

    /// Returns the value of a cell's last expression, as `repr` gives it.
    pub fn value(&self) -> Option<&str> {
        self.results.iter().find(|result| result.is_main)?.text.as_deref()
    }

    /// Returns the exit code, if it exited.
    pub fn exit_code(&self) -> Option<i32> {
        match self.outcome.end {
            End::Exited(code) => Some(code),
            _ => None,
        }
    }

    /// Returns the kept bytes of stdout.
    pub fn stdout(&self) -> Vec<u8> {
        self.gather(|output| match output {
            Output::Stdout(data) => Some(data.clone()),
            _ => None,
        })
    }

    /// Returns the kept bytes of stderr.
    pub fn stderr(&self) -> Vec<u8> {
        self.gather(|output| match output {
            Output::Stderr(data) => Some(data.clone()),
            _ => None,
        })
    }

    /// Returns how many bytes were not kept.
    pub fn dropped_bytes(&self) -> u64 {
        let gaps = self.output.iter().map(|output| match output {
            Output::Gap(size) => *size,
            _ => 0,
        });
        gaps.fold(0, u64::saturating_add)
    }

    /// Returns both streams as text, with a marker line for each gap and U+FFFD for bytes that are not UTF-8.
    pub fn text(&self) -> String {
        let bytes = self.gather(|output| match output {
            Output::Stdout(data) | Output::Stderr(data) => Some(data.clone()),
            Output::Gap(size) => Some(format!("\n[... {size} bytes not kept ...]\n").into()),
        });
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn gather(&self, pick: impl Fn(&Output) -> Option<Bytes>) -> Vec<u8> {
        self.output.iter().filter_map(pick).collect::<Vec<_>>().concat()
    }
}
