//! Serves `POST /terminal`, which runs a shell in a sandbox for as long as the page stays.
//!
//! The terminal is emulated here. The page gets lines of text with their colours, so no escape sequence reaches it.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use avt::{Color, Line, Pen, Vt};
use axum::{Json, body::Body, extract::State, response::IntoResponse};
use berth_client::{Command, Event, Events, Output, OutputMode, Process};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{Console, failure::Failure, session::Session};

const LONGEST_SHELL: Duration = Duration::from_hours(12);
/// The page keeps no more lines than this, so a frame need not have more.
const SCROLLED_LINES: usize = 1000;
/// An escape sequence can ask for thousands of lines, so the emulator is emptied after every few bytes.
const FED_BYTES: usize = 256;
/// A page that has gone without closing its connection is noticed only when something is sent to it.
const HEARTBEAT: Duration = Duration::from_secs(20);

/// The size of each open terminal, by an id that only the page which opened it knows.
#[derive(Default)]
pub(crate) struct Terminals(Mutex<HashMap<String, watch::Sender<Size>>>);

impl Terminals {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<Size>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Size {
    rows: u16,
    columns: u16,
}

impl Size {
    fn clamped(self) -> Self {
        Self { rows: self.rows.clamp(2, 200), columns: self.columns.clamp(20, 400) }
    }
}

struct Terminal {
    console: Arc<Console>,
    /// The name under which the page resizes it. The shell's own id is in listings, and so is no secret.
    id: String,
    shell: Process,
    events: Events,
    sizes: watch::Receiver<Size>,
    emulator: Vt,
    decoder: encoding_rs::Decoder,
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.console.terminals.lock().remove(&self.id);
        let shell = self.shell.clone();
        tokio::spawn(async move { shell.cancel().await });
    }
}

/// Takes `[key, size]`. It sends the ids on the first line, and then a frame on each.
pub(crate) async fn open(
    State(console): State<Arc<Console>>,
    session: Session,
    Json((key, size)): Json<(String, Size)>,
) -> Result<impl IntoResponse, Failure> {
    let size = size.clamped();
    let command = Command::shell("exec \"$SHELL\" -i").terminal(size.rows, size.columns).open_stdin();
    let sandbox = session.sandboxes.get(key).await?;
    let id = uuid::Uuid::new_v4().simple().to_string();
    let ids = |terminal: &Terminal| json!({"terminal_id": terminal.id, "process_id": terminal.shell.id()});
    // In a task of its own, a shell that has started gets its owner even if the page has gone meanwhile.
    let starting = tokio::spawn(async move {
        let shell = sandbox.start(command.timeout(LONGEST_SHELL), OutputMode::Streamed).await?;
        let (sender, sizes) = watch::channel(size);
        console.terminals.lock().insert(id.clone(), sender);
        let emulator = Vt::builder().size(size.columns.into(), size.rows.into()).scrollback_limit(0).build();
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Ok::<_, Failure>(Terminal { console, id, events: shell.events(0), shell, sizes, emulator, decoder })
    });
    let terminal = starting
        .await
        .map_err(|cause| Failure::new(berth_proto::v1::Reason::Internal, cause.to_string()))??;
    let first = stream::iter([ids(&terminal)]);
    let frames = stream::unfold(Some(terminal), async |terminal| {
        let mut terminal = terminal?;
        match terminal.next_frame().await {
            Ok(frame) => Some((frame?, Some(terminal))),
            Err(failure) => Some((failure.json(), None)),
        }
    });
    let lines = first.chain(frames).take_until(session.ended.cancelled_owned());
    let lines = lines.map(|frame| Ok::<_, Infallible>(format!("{frame}\n")));
    Ok(([("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")], Body::from_stream(lines)))
}

/// Takes `[terminal_id, size]`.
pub(crate) async fn resize(
    State(console): State<Arc<Console>>,
    _: Session,
    Json((id, size)): Json<(String, Size)>,
) -> Json<Value> {
    if let Some(sizes) = console.terminals.lock().get(&id) {
        sizes.send_replace(size.clamped());
    }
    Json(json!({}))
}

impl Terminal {
    /// Returns `None` once the shell has ended.
    async fn next_frame(&mut self) -> Result<Option<Value>, Failure> {
        let mut scrolled = Vec::new();
        tokio::select! {
            event = self.events.next() => match event? {
                Event::Output(Output::Stdout(bytes) | Output::Stderr(bytes)) => {
                    for piece in bytes.chunks(FED_BYTES) {
                        let mut text = String::with_capacity(3 * FED_BYTES + 16);
                        let _ = self.decoder.decode_to_string(piece, &mut text, false);
                        scrolled.extend(self.emulator.feed_str(&text).scrollback);
                        scrolled.drain(..scrolled.len().saturating_sub(SCROLLED_LINES));
                    }
                    tokio::task::yield_now().await;
                }
                Event::Ended(_) => return Ok(None),
                _ => {}
            },
            Ok(()) = self.sizes.changed() => {
                let Size { rows, columns } = *self.sizes.borrow_and_update();
                scrolled.extend(self.emulator.resize(columns.into(), rows.into()).scrollback);
                self.shell.resize(rows, columns).await?;
            }
            () = tokio::time::sleep(HEARTBEAT) => {}
        }
        let cursor = self.emulator.cursor();
        let cursor_in = |row| (cursor.visible && row == cursor.row).then_some(cursor.col);
        Ok(Some(json!({
            "scrolled": scrolled.iter().map(|line| spans(line, None)).collect::<Value>(),
            "screen": self.emulator.view().enumerate().map(|(row, line)| spans(line, cursor_in(row))).collect::<Value>(),
            "application_keys": self.emulator.cursor_key_app_mode(),
        })))
    }
}

/// Returns `[text, foreground, background, classes]` for each stretch of a line that looks the same.
fn spans(line: &Line, cursor: Option<usize>) -> Value {
    let used =
        line.cells().iter().rposition(|cell| !cell.is_default()).max(cursor).map_or(0, |last| last + 1);
    let mut spans: Vec<(String, Pen, bool)> = Vec::new();
    // The second half of a wide character has no width of its own.
    for (column, cell) in line.cells().iter().enumerate().take(used).filter(|(_, cell)| cell.width() > 0) {
        let has_cursor = cursor == Some(column);
        match spans.last_mut() {
            Some((text, pen, false)) if pen == cell.pen() && !has_cursor => text.push(cell.char()),
            _ => spans.push((cell.char().into(), *cell.pen(), has_cursor)),
        }
    }
    let colour = |colour| match colour {
        Some(Color::Indexed(index)) => json!(index),
        Some(Color::RGB(rgb)) => json!([rgb.r, rgb.g, rgb.b]),
        None => Value::Null,
    };
    let describe = |(text, pen, has_cursor): (String, Pen, bool)| {
        let looks = [
            ("bold", pen.is_bold()),
            ("faint", pen.is_faint()),
            ("italic", pen.is_italic()),
            ("underline", pen.is_underline()),
            ("inverse", pen.is_inverse() != has_cursor),
        ];
        let classes: Vec<_> = looks.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect();
        json!([text, colour(pen.foreground()), colour(pen.background()), classes])
    };
    spans.into_iter().map(describe).collect()
}
