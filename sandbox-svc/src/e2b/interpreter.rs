//! The interpreter's routes, which run cells and keep contexts.

use std::{collections::BTreeMap, fmt::Write, time::UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_STANDARD};
use berth_proto::{
    sandbox::DEFAULT_CONTEXT,
    v1::{cell_output::Kind, command::Program, output::Piece, *},
};
use bytes::Bytes;
use encoding_rs::{Decoder, UTF_8};
use futures_util::TryStreamExt;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    Result,
    exchange::{DATA_REQUEST_BYTES, Exchange, Reply, no_content, ok, parse},
    processes::{gap_marker, start_and_attach},
    routes::unsupported,
};
use crate::{
    RequestBody,
    domain::{CallError, validate},
    new_id,
    service::Call,
};

const LANGUAGE: &str = "python";

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

fn check_language(language: Option<&str>) -> Result<()> {
    match language.filter(|language| !language.eq_ignore_ascii_case(LANGUAGE)) {
        Some(other) => Err(unsupported(format!(
            "Berth's interpreter runs Python, and not {other:.20}; use `commands.run` for that"
        ))),
        None => Ok(()),
    }
}

pub(super) async fn execute(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Execute { code, context_id, language, env_vars } =
        parse(&exchange.read(body, DATA_REQUEST_BYTES).await?)?;
    if context_id.is_some() && language.is_some() {
        return Err(validate::invalid("give a `context_id` or a `language`, and not both"));
    }
    check_language(language.as_deref())?;
    let context = context_id.unwrap_or_else(|| DEFAULT_CONTEXT.into());
    if context != DEFAULT_CONTEXT && !contexts(&exchange).await?.iter().any(|known| known.name == context) {
        return Err(no_context(&context));
    }
    let command = Command {
        program: Some(Program::Cell(Cell { code, context })),
        env: env_vars.unwrap_or_default(),
        ..Default::default()
    };
    let process_id = new_id();
    let cancel =
        CancelRequest { sandbox: exchange.reference(), process_id: process_id.clone(), forestall: true };
    let mut interrupt = InterruptOnDrop(Some((exchange.call(), cancel)));
    let started = start_and_attach(
        &exchange,
        StartRequest { process_id, command: Some(command), ..Default::default() },
    )
    .await;
    let (_, replies) = started.inspect_err(|error| {
        if !error.may_have_run() {
            interrupt.disarm();
        }
    })?;
    let mut lines = Lines::new();
    let pieces = replies.map_ok(move |reply| {
        if reply.process.as_ref().is_some_and(|process| process.end.is_some()) {
            interrupt.disarm();
        }
        Bytes::from(lines.of(reply))
    });
    // There is no keepalive, since the SDKs' timeout is one on reading, and would then never pass.
    Ok(exchange.stream_reply(
        "application/x-ndjson",
        pieces.try_filter(|piece| std::future::ready(!piece.is_empty())),
    ))
}

/// The SDKs' only way to end a cell is to hang up.
struct InterruptOnDrop(Option<(Call, CancelRequest)>);

impl InterruptOnDrop {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        if let Some((call, request)) = self.0.take() {
            tokio::spawn(call.cancel_unless_asleep(request));
        }
    }
}

/// Turns a cell's replies into lines of JSON.
struct Lines {
    /// A piece of stdout or of stderr may end inside a character, which then waits here for its rest.
    decoders: [Decoder; 2],
    text: String,
}

impl Lines {
    fn new() -> Self {
        Self { decoders: [(); 2].map(|()| UTF_8.new_decoder_without_bom_handling()), text: String::new() }
    }

    fn of(&mut self, AttachResponse { output, cell_output, process }: AttachResponse) -> String {
        for piece in output.into_iter().filter_map(|output| output.piece) {
            match piece {
                Piece::Stdout(data) => self.print(0, &data, false),
                Piece::Stderr(data) => self.print(1, &data, false),
                Piece::Gap(bytes) => self.print(1, gap_marker(bytes).as_bytes(), false),
            }
        }
        for kind in cell_output.into_iter().filter_map(|output| output.kind) {
            match kind {
                Kind::Result(result) => self.add(&result_line(&result)),
                Kind::Error(CellError { name, value, traceback }) => {
                    self.add(
                        &json!({"type": "error", "name": name, "value": value, "traceback": traceback})
                            .to_string(),
                    );
                }
            }
        }
        if let Some(Process { end: Some(end), execution_count, .. }) = process {
            let notices: String =
                end.notices.iter().map(|notice| format!("[Berth: {}]\n", notice.message)).collect();
            self.print(0, &[], true);
            self.print(1, notices.as_bytes(), true);
            self.add(
                &json!({"type": "number_of_executions", "execution_count": execution_count}).to_string(),
            );
            self.add(r#"{"type":"end_of_execution"}"#);
        }
        std::mem::take(&mut self.text)
    }

    fn print(&mut self, stream: usize, data: &[u8], is_last: bool) {
        let decoder = &mut self.decoders[stream];
        let mut text = String::with_capacity(decoder.max_utf8_buffer_length(data.len()).unwrap_or_default());
        let _ = decoder.decode_to_string(data, &mut text, is_last);
        if is_last {
            // A decoder must not be used past its end, and a guest could send a second end.
            *decoder = UTF_8.new_decoder_without_bom_handling();
        }
        if !text.is_empty() {
            let timestamp = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            self.add(
                &json!({"type": (["stdout", "stderr"][stream]), "text": text, "timestamp": timestamp})
                    .to_string(),
            );
        }
    }

    /// Adds one line, in ASCII, since the Python SDK takes several other characters for the end of a line.
    fn add(&mut self, json: &str) {
        for character in json.chars() {
            match character {
                // In JSON these can only stand between values.
                '\n' | '\r' => self.text.push(' '),
                _ if character.is_ascii() => self.text.push(character),
                _ => character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| _ = write!(self.text, "\\u{unit:04x}")),
            }
        }
        self.text.push('\n');
    }
}

fn result_line(result: &CellResult) -> String {
    let mut line = format!(r#"{{"type":"result","is_main_result":{}"#, result.is_main);
    let encoded = [&result.png, &result.jpeg, &result.pdf].map(|data| BASE64_STANDARD.encode(data));
    // E2B gives a string without its quotes.
    let unquoted = ['\'', '"'].iter().find_map(|&quote| result.text.strip_prefix(quote)?.strip_suffix(quote));
    if !result.text.is_empty() {
        let _ = write!(line, r#","text":{}"#, json!(unquoted.unwrap_or(&result.text)));
    }
    let texts = [
        ("html", &result.html),
        ("markdown", &result.markdown),
        ("svg", &result.svg),
        ("latex", &result.latex),
        ("javascript", &result.javascript),
        ("png", &encoded[0]),
        ("jpeg", &encoded[1]),
        ("pdf", &encoded[2]),
    ];
    for (name, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
        let _ = write!(line, r#","{name}":{}"#, json!(text));
    }
    // The sandbox's JSON is checked and passed on as it is, since parsed it could take far more memory.
    for (name, json) in [("json", &result.json), ("data", &result.data), ("extra", &result.extra)] {
        if serde_json::from_str::<IgnoredAny>(json).is_ok() {
            let _ = write!(line, r#","{name}":{json}"#);
        }
    }
    line + "}"
}

fn no_context(id: &str) -> CallError {
    CallError::new(Reason::ProcessNotFound, format!("context {id:.128} was not found; create a new one"))
}

async fn contexts(exchange: &Exchange) -> Result<Vec<Context>> {
    Ok(exchange.call().list_contexts(ListContextsRequest { sandbox: exchange.reference() }).await?.contexts)
}

fn describe(context: &Context) -> Value {
    json!({"id": context.name, "language": LANGUAGE, "cwd": context.working_dir})
}

async fn make_context(exchange: &Exchange, name: String, working_dir: String) -> Result<Context> {
    let context = Some(Context { name, working_dir, ..Default::default() });
    let made = exchange
        .call()
        .create_context(CreateContextRequest { sandbox: exchange.reference(), context })
        .await?;
    Ok(made.context.unwrap_or_default())
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub(super) async fn create_context(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let NewContext { language, cwd } = exchange.json(body).await?;
    check_language(language.as_deref())?;
    ok(&describe(&make_context(&exchange, new_id(), cwd.unwrap_or_default()).await?))
}

pub(super) async fn list_contexts(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    // For E2B the default context exists before its first cell.
    make_context(&exchange, DEFAULT_CONTEXT.into(), String::new()).await?;
    let described: Vec<Value> = contexts(&exchange).await?.iter().map(describe).collect();
    exchange.large_reply(json!(described).to_string().into()).await
}

pub(super) async fn restart_context(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let request = RestartContextRequest { sandbox: exchange.reference(), name: exchange.parameter.clone() };
    let existed = exchange.call().restart_context(request).await?.existed;
    if existed || exchange.parameter == DEFAULT_CONTEXT {
        no_content()
    } else {
        Err(no_context(&exchange.parameter))
    }
}

pub(super) async fn delete_context(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let request = DeleteContextRequest { sandbox: exchange.reference(), name: exchange.parameter.clone() };
    if exchange.call().delete_context(request).await?.existed {
        no_content()
    } else {
        Err(no_context(&exchange.parameter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_whatever_a_cell_sends_stays_in_its_own_lines() {
        berth_fuzz::run(1000, |rng| {
            let text = rng.mutate_text(
                "{\"a\":\n[1, \"漢\u{2028}😀\"]}",
                &["\"", "}", "\n", ",\"type\":\"error\"", "\u{85}", "\\"],
            );
            let result = CellResult { text: text.clone(), json: text.clone(), ..Default::default() };
            let (start, rest) = text.as_bytes().split_at(rng.below(text.len() + 1));
            let output = [start, rest]
                .map(|data| Output { offset: 0, piece: Some(Piece::Stdout(data.to_vec().into())) });
            let cell_output = vec![CellOutput { offset: 0, kind: Some(Kind::Result(Box::new(result))) }];
            let written =
                Lines::new().of(AttachResponse { output: output.into(), cell_output, process: None });

            assert!(written.is_ascii());
            let (printed, result) = written.trim_end().rsplit_once('\n').unwrap_or(("", &written));
            let printed =
                printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["text"].take());
            assert_eq!(printed.map(|text| text.as_str().unwrap().to_owned()).collect::<String>(), text);
            #[derive(Deserialize)]
            struct Line {
                r#type: String,
                json: Option<IgnoredAny>,
            }
            let result: Line = serde_json::from_str(result).unwrap();
            assert_eq!(result.r#type, "result");
            result.json.is_some()
        });
    }
}
