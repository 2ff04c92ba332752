//! envd's service for commands and terminals. E2B names a command by its pid, and Berth by its id.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use berth_proto::{
    limits::{DATA_BYTES, PROCESS_NOTE_BYTES},
    v1::{command::Program, output::Piece, *},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Result,
    connect::{self, Item, Requests},
    exchange::{DATA_REQUEST_BYTES, Exchange, Reply, ok, parse},
};
use crate::{
    RequestBody,
    domain::{CallError, validate},
    link::Replies,
    new_id,
};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// What a listing says of a command. It is kept as the note of Berth's process.
#[derive(Serialize, Deserialize)]
struct Note {
    config: Config,
    tag: Option<String>,
    has_terminal: bool,
}

impl Note {
    /// A long command loses its variables, and then the end of its arguments.
    fn fitted(mut self) -> Result<String> {
        let fits =
            |note: &Self| Some(json!(note).to_string()).filter(|text| text.len() <= PROCESS_NOTE_BYTES);
        if let Some(text) = fits(&self) {
            return Ok(text);
        }
        self.config.envs.clear();
        self.config.args.truncate(64);
        for most in [PROCESS_NOTE_BYTES, 1024, 128, 16, 0] {
            let texts = self.config.args.iter_mut().chain(&mut self.config.cwd).chain([&mut self.config.cmd]);
            texts.for_each(|text| text.truncate(text.floor_char_boundary(most)));
            if let Some(text) = fits(&self) {
                return Ok(text);
            }
        }
        Err(validate::invalid("the command's `tag` is too long; use a shorter one"))
    }
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    #[serde(default)]
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

/// The fields of the calls about a command that is running.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    process: Selector,
    input: Input,
    pty: Option<Terminal>,
    signal: String,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

pub(super) async fn start(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let began = std::time::Instant::now();
    let Start { process: config, pty, tag, stdin } = connect::request(&exchange, body).await?;
    let has_terminal = pty.is_some();
    let note = Note { config: config.clone(), tag, has_terminal }.fitted()?;
    let cwd = config.cwd.unwrap_or_default();
    let command = Command {
        program: Some(Program::Argv(Argv { args: [config.cmd].into_iter().chain(config.args).collect() })),
        working_dir: exchange.path(&cwd),
        env: config.envs,
        timeout: connect::time_allowed(&exchange).and_then(|time| time.try_into().ok()),
        terminal: pty.map(Into::into),
        user: exchange.user(),
        // Programs for E2B start `setsid`, which would fork and return at once if it led a process group.
        no_own_group: true,
        ..Default::default()
    };
    let request =
        StartRequest { command: Some(command), open_stdin: stdin != Some(false), note, ..Default::default() };
    let (process, replies) =
        start_and_attach(&exchange, request).await.map_err(|error| match error.reason() {
            Reason::FileNotFound | Reason::NotADirectory => {
                validate::invalid(format!("cwd '{cwd}' does not exist; make it first, or choose another"))
            }
            _ => error,
        })?;
    // An older SDK raises its HTTP library's error if the stream waits for the command to be killed.
    let time_left = connect::time_allowed(&exchange).map(|time| time.saturating_sub(began.elapsed()));
    Ok(connect::reply(&exchange, events(process.pid, has_terminal, replies), keepalive(), time_left))
}

/// Starts a command that waits for this reader while it is there, and runs on once it has gone.
pub(super) async fn start_and_attach(
    exchange: &Exchange,
    mut request: StartRequest,
) -> Result<(Process, Replies<AttachResponse>)> {
    request.sandbox = exchange.reference();
    request.output_mode = OutputMode::Streamed.into();
    if request.process_id.is_empty() {
        request.process_id = new_id();
    }
    let process_id = request.process_id.clone();
    let cancel =
        CancelRequest { sandbox: exchange.reference(), process_id: process_id.clone(), forestall: false };
    let attach =
        AttachRequest { sandbox: exchange.reference(), process_id, only_reader: true, ..Default::default() };
    let (starting, attaching, cancelling) = (exchange.call(), exchange.call(), exchange.call());
    // Both steps are taken even if the caller hangs up, or the command would wait for a reader for ever.
    let steps = tokio::spawn(async move {
        let process = starting.start_command(request).await?.process.unwrap_or_default();
        let replies = attaching.attach_to_process(attach).await;
        if replies.is_err() {
            // The caller learns no pid, and so could neither read it nor end it.
            let _ = cancelling.cancel_process(cancel).await;
        }
        Ok((process, replies?))
    });
    steps.await.unwrap_or_else(|_| Err(CallError::shutting_down()))
}

fn keepalive() -> Value {
    json!({"event": {"keepalive": {}}})
}

pub(super) fn gap_marker(bytes: u64) -> String {
    format!("\n[Berth: {bytes} bytes of output were not kept]\n")
}

fn events(
    pid: u32,
    has_terminal: bool,
    replies: Replies<AttachResponse>,
) -> impl stream::Stream<Item = Item> + Send {
    let data = move |piece| {
        let (name, data) = match piece {
            Piece::Stdout(data) => ("stdout", data),
            Piece::Stderr(data) => ("stderr", data),
            Piece::Gap(bytes) => ("stderr", gap_marker(bytes).into()),
        };
        Ok(
            json!({"event": {"data": {(if has_terminal { "pty" } else { name }): BASE64_STANDARD.encode(data)}}}),
        )
    };
    let translate = move |reply: Result<AttachResponse>| match reply {
        Ok(AttachResponse { output, process, .. }) => {
            let pieces = output.into_iter().filter_map(|output| output.piece).map(data);
            stream::iter(pieces.chain(process.and_then(|process| process.end).map(end_event))).left_stream()
        }
        Err(error) => stream::iter([connect::item(Err(error))]).right_stream(),
    };
    stream::iter([Ok(json!({"event": {"start": {"pid": pid}}}))]).chain(replies.flat_map(translate))
}

fn end_event(end: End) -> Item {
    let status = match (end.kind(), end.exit_code, end.signal) {
        (EndKind::TimedOut, ..) => return Err(connect::deadline_exceeded()),
        (EndKind::Lost, ..) => {
            return Err(
                json!({"code": "unavailable", "message": "the sandbox stopped while the command ran"}),
            );
        }
        (_, Some(code), _) => format!("exit status {code}"),
        (.., Some(libc::SIGTERM)) => "signal: terminated".into(),
        (.., Some(signal)) if signal != libc::SIGKILL => format!("signal: {signal}"),
        _ => "signal: killed".into(),
    };
    let mut event =
        json!({"exitCode": end.exit_code.unwrap_or(-1), "exited": end.exit_code.is_some(), "status": status});
    if end.exit_code != Some(0) {
        // This is the only place where the SDKs can show a notice, such as that a host was blocked.
        let notices = end.notices.into_iter().map(|notice| notice.message);
        event["error"] = [status].into_iter().chain(notices).collect::<Vec<_>>().join("\n").into();
    }
    Ok(json!({"event": {"end": event}}))
}

/// Lists the running commands that were started through this front door.
async fn running(exchange: &Exchange) -> Result<impl Iterator<Item = (Process, Note)>> {
    let listed =
        exchange.call().list_processes(ListProcessesRequest { sandbox: exchange.reference() }).await?;
    let running = listed.processes.into_iter().filter(|process| process.end.is_none());
    Ok(running.filter_map(|process| serde_json::from_str(&process.note).ok().map(|note| (process, note))))
}

async fn find(exchange: &Exchange, wanted: &Selector) -> Result<(Process, Note)> {
    let is_wanted = |(process, note): &(Process, Note)| {
        wanted.pid == Some(process.pid) || (wanted.tag.is_some() && wanted.tag == note.tag)
    };
    let missing = || {
        CallError::new(
            Reason::ProcessNotFound,
            "no command with that pid or tag is running; list them to see which are",
        )
    };
    running(exchange).await?.find(is_wanted).ok_or_else(missing)
}

pub(super) async fn connect(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: About = connect::request(&exchange, body).await?;
    let (process, note) = find(&exchange, &request.process).await?;
    let attach = AttachRequest {
        sandbox: exchange.reference(),
        process_id: process.id,
        offset: process.output_bytes,
        ..Default::default()
    };
    let replies = exchange.call().attach_to_process(attach).await?;
    let events = events(process.pid, note.has_terminal, replies);
    Ok(connect::reply(&exchange, events, keepalive(), connect::time_allowed(&exchange)))
}

pub(super) async fn list(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let describe = |(process, note): (Process, Note)| json!({"pid": process.pid, "tag": note.tag, "config": note.config});
    let processes: Vec<Value> = running(&exchange).await?.map(describe).collect();
    exchange.large_reply(json!({"processes": processes}).to_string().into()).await
}

async fn write(exchange: &Exchange, process_id: &str, input: Input) -> Result<()> {
    let decoded = BASE64_STANDARD.decode(input.stdin.or(input.pty).unwrap_or_default());
    let mut data = Bytes::from(decoded.map_err(|_| validate::invalid("the input is not base64; encode it"))?);
    while !data.is_empty() {
        let data = data.split_to(data.len().min(DATA_BYTES / 4));
        let request = WriteStdinRequest {
            sandbox: exchange.reference(),
            process_id: process_id.into(),
            data,
            append: true,
            ..Default::default()
        };
        exchange.call().write_stdin(request).await?;
    }
    Ok(())
}

pub(super) async fn send_input(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: About = parse(&exchange.read(body, DATA_REQUEST_BYTES).await?)?;
    let (process, _) = find(&exchange, &request.process).await?;
    write(&exchange, &process.id, request.input).await?;
    ok(&json!({}))
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<About>,
    data: Option<About>,
}

pub(super) async fn stream_input(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let mut requests = Requests::new(&exchange, body, DATA_REQUEST_BYTES)?;
    let mut process_id = None;
    while let Some(InputEvent { start, data }) = requests.next(&exchange).await? {
        if let Some(start) = start {
            process_id = Some(find(&exchange, &start.process).await?.0.id);
        }
        if let Some(data) = data {
            let process_id =
                process_id.as_ref().ok_or_else(|| validate::invalid("the first message must be `start`"))?;
            write(&exchange, process_id, data.input).await?;
        }
    }
    Ok(connect::single(&json!({})))
}

pub(super) async fn close_stdin(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let (process, _) = find(&exchange, &exchange.json::<About>(body).await?.process).await?;
    let request = WriteStdinRequest {
        sandbox: exchange.reference(),
        process_id: process.id,
        close: true,
        append: true,
        ..Default::default()
    };
    exchange.call().write_stdin(request).await?;
    ok(&json!({}))
}

pub(super) async fn update(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: About = exchange.json(body).await?;
    let (process, _) = find(&exchange, &request.process).await?;
    if let Some(terminal) = request.pty {
        let resize = ResizeRequest {
            sandbox: exchange.reference(),
            process_id: process.id,
            size: Some(terminal.into()),
        };
        exchange.call().resize_terminal(resize).await?;
    }
    ok(&json!({}))
}

pub(super) async fn send_signal(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: About = exchange.json(body).await?;
    let (sandbox, process_id) = (exchange.reference(), find(&exchange, &request.process).await?.0.id);
    match request.signal.as_str() {
        "SIGNAL_SIGKILL" => drop(
            exchange.call().cancel_process(CancelRequest { sandbox, process_id, forestall: false }).await?,
        ),
        "SIGNAL_SIGTERM" => {
            _ = exchange
                .call()
                .signal_process(SignalRequest { sandbox, process_id, signal: libc::SIGTERM })
                .await?
        }
        _ => return Err(validate::invalid("`signal` must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
    }
    ok(&json!({}))
}
