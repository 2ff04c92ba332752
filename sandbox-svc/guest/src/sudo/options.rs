//! Reads the command line of `sudo`.

use std::{ffi::OsString, os::unix::ffi::OsStrExt};

use lexopt::{Arg, Parser, ValueExt};

pub(super) const USAGE: &str =
    "usage: sudo [-bEHinsS] [-u USER] [-g GROUP] [-D FOLDER] [NAME=VALUE...] [COMMAND [ARGUMENT...]]";

#[derive(Debug, Default, PartialEq)]
pub(super) struct Options {
    pub(super) user: Option<String>,
    pub(super) group: Option<String>,
    pub(super) folder: Option<OsString>,
    pub(super) keeps_home: bool,
    pub(super) shell: bool,
    pub(super) login: bool,
    pub(super) background: bool,
    pub(super) variables: Vec<OsString>,
    pub(super) command: Vec<OsString>,
    /// What to print in place of running a command.
    pub(super) answer: Option<&'static str>,
}

impl Options {
    pub(super) fn parse(mut parser: Parser) -> Result<Self, lexopt::Error> {
        let mut options = Self::default();
        let mut sets_home = false;
        let mut may_lack_command = false;
        while let Some(arg) = parser.next()? {
            match arg {
                Arg::Short('u') | Arg::Long("user") => options.user = Some(id(&mut parser)?),
                Arg::Short('g') | Arg::Long("group") => options.group = Some(id(&mut parser)?),
                Arg::Short('D') | Arg::Long("chdir") => options.folder = Some(parser.value()?),
                Arg::Short('E') => options.keeps_home = true,
                Arg::Long("preserve-env") => options.keeps_home |= parser.optional_value().is_none(),
                Arg::Short('H') | Arg::Long("set-home") => sets_home = true,
                Arg::Short('s') | Arg::Long("shell") => options.shell = true,
                Arg::Short('i') | Arg::Long("login") => options.login = true,
                Arg::Short('b') | Arg::Long("background") => options.background = true,
                // The rest of these are about the password, and there is none.
                Arg::Short('p') | Arg::Long("prompt") => drop(parser.value()?),
                Arg::Short('n' | 'S' | 'A' | 'B')
                | Arg::Long("non-interactive" | "stdin" | "askpass" | "bell") => {}
                Arg::Short('v' | 'k' | 'K')
                | Arg::Long("validate" | "reset-timestamp" | "remove-timestamp") => {
                    may_lack_command = true;
                }
                Arg::Short('l') | Arg::Long("list") => options.answer = Some("(ALL : ALL) NOPASSWD: ALL"),
                Arg::Short('V') | Arg::Long("version") => options.answer = Some("Berth's sudo"),
                Arg::Short('h') | Arg::Long("help") => options.answer = Some(USAGE),
                Arg::Value(word) if is_assignment(&word) => options.variables.push(word),
                Arg::Value(program) => {
                    options.command = [program].into_iter().chain(parser.raw_args()?).collect()
                }
                _ => return Err(arg.unexpected()),
            }
        }
        options.keeps_home &= !sets_home && !options.login;
        if options.command.is_empty() && !options.shell && !options.login && options.answer.is_none() {
            if !may_lack_command {
                return Err("name a command".into());
            }
            options.answer = Some("");
        }
        Ok(options)
    }
}

/// Reads a user or a group, whose number is written after `#`.
fn id(parser: &mut Parser) -> Result<String, lexopt::Error> {
    Ok(parser.value()?.string()?.trim_start_matches('#').into())
}

fn is_assignment(word: &OsString) -> bool {
    let bytes = word.as_bytes();
    let name = bytes.iter().position(|&byte| byte == b'=').map(|end| &bytes[..end]);
    name.is_some_and(|name| !name.is_empty() && !name.contains(&b'/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options, lexopt::Error> {
        Options::parse(Parser::from_args(line.split(' ')))
    }

    #[test]
    fn options_end_at_the_command() {
        let options = parse("-nEu postgres A=b=c -- psql -u X=y").unwrap();
        assert_eq!((options.user.as_deref(), options.keeps_home), (Some("postgres"), true));
        assert_eq!(
            (options.variables, options.command),
            (vec!["A=b=c".into()], ["psql", "-u", "X=y"].map(Into::into).into())
        );
        assert_eq!(parse("-u #0 ./a=b").unwrap().command, ["./a=b"]);
        assert_eq!(parse("-v").unwrap().answer, Some(""));
        assert!(parse("-n").is_err() && parse("-Z ls").is_err());
    }
}
