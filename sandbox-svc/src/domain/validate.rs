//! Refuses bad requests before any sandbox is woken for them.

use std::{collections::BTreeMap, time::Duration};

use berth_proto::{
    limits,
    v1::{AllowList, Capture, Command, Reason, TerminalSize, command::Program},
};

use crate::{
    FOREVER,
    domain::{CallError, Rule},
    new_id,
};

const USER_BYTES: usize = 256;

type Checked<T = ()> = Result<T, CallError>;

pub(crate) fn invalid(message: impl Into<String>) -> CallError {
    CallError::new(Reason::InvalidArgument, message)
}

pub(crate) fn size(what: &str, bytes: usize, limit: usize, remedy: &str) -> Checked {
    if bytes > limit {
        return Err(CallError::new(
            Reason::TooLarge,
            format!("{what} is {bytes} bytes, over the limit of {limit}; {remedy}"),
        ));
    }
    Ok(())
}

pub(crate) fn key(key: &str) -> Checked {
    let fault = match key.len() {
        0 => "is empty".into(),
        length if length > limits::KEY_BYTES => format!("is {length} bytes long"),
        _ if key.contains('\0') => "holds a NUL".into(),
        _ => return Ok(()),
    };
    Err(CallError::new(
        Reason::InvalidKey,
        format!(
            "the sandbox key {fault}; use any text of 1 to {} bytes, such as a user id",
            limits::KEY_BYTES
        ),
    ))
}

pub(crate) fn process_id(id: &str) -> Checked {
    if id.is_empty() {
        return Err(invalid("`process_id` is empty; use the id that the process was started with"));
    }
    size("the id", id.len(), limits::ID_BYTES, "use a shorter one, such as a UUID")
}

/// Gives a request that has no id one, so that the service itself can repeat it safely.
pub(crate) fn id_or_new(id: &mut String) -> Checked {
    if id.is_empty() {
        *id = new_id();
    }
    process_id(id)
}

/// Checks the path of a folder. An empty path passes, and means the workspace.
pub(crate) fn folder(path: &str) -> Checked {
    if path.len() > limits::PATH_BYTES || path.contains('\0') {
        return Err(CallError::new(
            Reason::InvalidPath,
            format!("a path has at most {} bytes and no NUL", limits::PATH_BYTES),
        ));
    }
    Ok(())
}

pub(crate) fn path(path: &str) -> Checked {
    if path.is_empty() {
        return Err(CallError::new(
            Reason::InvalidPath,
            "the path is empty; give an absolute one, or one relative to the working folder",
        ));
    }
    folder(path)
}

pub(crate) fn context(name: &str) -> Checked {
    if name.contains(char::is_control) {
        return Err(invalid("the context's name holds a control character; use plain text"));
    }
    size("the context's name", name.len(), limits::ID_BYTES, "use a shorter one")
}

pub(crate) fn user(user: &str) -> Checked {
    if user.len() > USER_BYTES || user.contains(char::is_control) {
        return Err(invalid("`user` is not a user; give a name such as \"root\", or a uid"));
    }
    Ok(())
}

pub(crate) fn terminal(TerminalSize { rows, columns }: TerminalSize) -> Checked {
    if [rows, columns].iter().all(|count| (1..=65535).contains(count)) {
        return Ok(());
    }
    Err(invalid(format!("a terminal cannot have {rows} rows and {columns} columns; use 1 to 65535 of each")))
}

pub(crate) fn port(port: u32) -> Checked<u16> {
    u16::try_from(port)
        .ok()
        .filter(|port| *port != 0)
        .ok_or_else(|| invalid(format!("{port} is not a port; use 1 to 65535")))
}

pub(crate) fn allow(list: Option<AllowList>) -> Checked<Option<Vec<Rule>>> {
    let Some(AllowList { hosts }) = list else { return Ok(None) };
    if hosts.len() > limits::ALLOWED_HOSTS {
        return Err(CallError::new(
            Reason::TooLarge,
            format!("a list has at most {} hosts; use wildcards", limits::ALLOWED_HOSTS),
        ));
    }
    let rule = |host: String| -> Checked<Rule> {
        size("a host", host.len(), 300, "check it")?;
        Rule::try_from(host).map_err(invalid)
    };
    hosts.into_iter().map(rule).collect::<Checked<_>>().map(Some)
}

pub(crate) fn pattern(pattern: &str) -> Checked {
    size("the pattern", pattern.len(), limits::PATH_BYTES, "use a shorter one")
}

/// Checks an optional duration, which must be more than zero if it is set.
pub(crate) fn duration(what: &str, duration: Option<prost_types::Duration>) -> Checked<Option<Duration>> {
    let positive = |duration: prost_types::Duration| {
        let converted = Duration::try_from(duration)
            .ok()
            .filter(|duration| !duration.is_zero())
            .map(|duration| duration.min(FOREVER));
        converted
            .ok_or_else(|| invalid(format!("the {what} must be more than zero; leave it out for no limit")))
    };
    duration.map(positive).transpose()
}

/// Checks a duration that may be zero. One that is not set counts as zero.
pub(crate) fn delay(what: &str, duration: Option<prost_types::Duration>) -> Checked<Duration> {
    let converted = Duration::try_from(duration.unwrap_or_default());
    converted
        .map(|duration| duration.min(FOREVER))
        .map_err(|_| invalid(format!("the {what} cannot be negative")))
}

pub(crate) fn time(
    what: &str,
    time: Option<prost_types::Timestamp>,
) -> Checked<Option<std::time::SystemTime>> {
    time.map(TryInto::try_into)
        .transpose()
        .map_err(|_| invalid(format!("`{what}` is not a time that a clock can hold")))
}

/// Checks the name that a caller gives to a token or a snapshot.
pub(crate) fn note(note: &str) -> Checked {
    if note.contains('\0') {
        return Err(invalid("the name holds a NUL; use plain text"));
    }
    size("the name", note.len(), limits::NOTE_BYTES, "use a shorter one")
}

/// Checks the size of one message of an upload.
pub(crate) fn piece<M: prost::Message>(message: Checked<M>) -> Checked<M> {
    let message = message?;
    size("one message of the upload", message.encoded_len(), limits::DATA_BYTES + 16, "send smaller pieces")?;
    Ok(message)
}

pub(crate) fn labels(labels: &BTreeMap<String, String>) -> Checked {
    if labels.len() > limits::LABELS {
        return Err(CallError::new(
            Reason::TooLarge,
            format!("there are {} labels; use at most {}", labels.len(), limits::LABELS),
        ));
    }
    for (name, value) in labels {
        size("a label's name", name.len(), limits::LABEL_NAME_BYTES, "use a shorter one")?;
        size(&format!("label {name:?}"), value.len(), limits::NOTE_BYTES, "use a shorter value")?;
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(invalid(format!(
                "label {name:?} cannot be set: a name is not empty and has no `=`, and neither part has a NUL"
            )));
        }
    }
    Ok(())
}

pub(crate) fn env(env: &BTreeMap<String, String>) -> Checked {
    if env.len() > limits::VARIABLES {
        return Err(CallError::new(
            Reason::TooLarge,
            format!("there are {} variables; use at most {}, or a file", env.len(), limits::VARIABLES),
        ));
    }
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(invalid(format!(
                "variable {name:?} cannot be set: a name is not empty and has no `=`, and neither part has a NUL"
            )));
        }
        size(
            &format!("variable {name:?}"),
            name.len() + 1 + value.len(),
            limits::ARGUMENT_BYTES,
            "put the data in a file",
        )?;
    }
    let total = env.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
    size("the environment", total, limits::ENVIRONMENT_BYTES, "put the data in a file")
}

pub(crate) fn command(
    command: Option<&Command>,
    max_output_bytes: u32,
    capture: Option<&Capture>,
) -> Checked {
    let Some(Command {
        program: Some(program),
        working_dir,
        env: variables,
        timeout,
        terminal: size_of_terminal,
        user: name_of_user,
        ..
    }) = command
    else {
        return Err(invalid("the request has no command; set `command.script` or `command.argv`"));
    };
    let texts = match program {
        Program::Script(script) => {
            size("the script", script.len(), limits::SCRIPT_BYTES, "upload it as a file and run that")?;
            std::slice::from_ref(script)
        }
        Program::Cell(_) if size_of_terminal.is_some() || capture.is_some() => {
            return Err(invalid(
                "a cell can have no terminal and no capture; run Python as a command for those",
            ));
        }
        Program::Cell(cell) => {
            context(&cell.context)?;
            size("the code", cell.code.len(), limits::SCRIPT_BYTES, "upload the data as a file")?;
            std::slice::from_ref(&cell.code)
        }
        Program::Argv(argv) if argv.args.first().is_none_or(String::is_empty) => {
            return Err(invalid("the command names no program"));
        }
        Program::Argv(argv) => {
            let remedy = "put the data in a file, or use a script";
            let longest = argv.args.iter().map(String::len).max().unwrap_or(0);
            size("an argument", longest, limits::ARGUMENT_BYTES, remedy)?;
            let total = argv.args.iter().map(|arg| arg.len() + 1).sum();
            size("the argument list", total, limits::ARGUMENTS_BYTES, remedy)?;
            &argv.args
        }
    };
    if texts.iter().any(|text| text.contains('\0')) {
        return Err(invalid("a command cannot hold a NUL; pass binary data on stdin or in a file"));
    }
    if let Some(size_of_terminal) = *size_of_terminal {
        terminal(size_of_terminal)?;
    }
    folder(working_dir)?;
    user(name_of_user)?;
    env(variables)?;
    duration("timeout", *timeout)?;
    size(
        "`max_output_bytes`",
        max_output_bytes as usize,
        limits::OUTPUT_BYTES,
        "stream the output, or capture it to a file",
    )?;
    if let Some(capture) = capture {
        path(&capture.path)?;
        let room =
            if max_output_bytes == 0 { limits::DEFAULT_OUTPUT_BYTES } else { max_output_bytes as usize };
        size(
            "the capture's threshold",
            capture.threshold_bytes as usize,
            room,
            "raise `max_output_bytes`, or output below the threshold would be lost",
        )?;
    }
    Ok(())
}

pub(crate) fn no_header() -> CallError {
    invalid("an upload's first message must be its `header`")
}
