//! Starts a script that is one plain command, such as `git status`, without starting bash.
//!
//! Bash would only find the program and become it. This does the same, and leaves to bash every case in which it
//! could do anything else.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    io::ErrorKind,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use berth_proto::guest::PlainCommand;

const LONGEST_BYTES: usize = 4096;

/// The keywords and builtins that are made of a plain command's characters.
const BASH_WORDS: &str = ". alias bg bind break builtin caller case cd command compgen complete compopt continue \
    coproc declare dirs disown do done echo elif else enable esac eval exec exit export false fc fg fi for function \
    getopts hash help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly \
    return select set shift shopt source suspend test then time times trap true type typeset ulimit umask unalias \
    unset until wait while";

/// Bash acts on these variables as it starts, or passes them on with other values.
const BASH_VARIABLES: &str = "_ COMP_WORDBREAKS DIRSTACK ENV EPOCHREALTIME EPOCHSECONDS EXECIGNORE FUNCNAME GROUPS \
    HISTCMD IFS LINENO OLDPWD OPTERR OPTIND PIPESTATUS POSIXLY_CORRECT POSIX_PEDANTIC PPID PS1 PS2 PS4 RANDOM SECONDS \
    SHELLOPTS SHLVL SRANDOM SSH_CLIENT SSH2_CLIENT";

type Variables<'a> = BTreeMap<&'a [u8], &'a [u8]>;

/// Returns what bash would become for this script, if that is certain.
pub(super) fn command(script: &str, variables: &Variables, working_dir: &[u8]) -> Option<PlainCommand> {
    let words = words(script)?;
    let name = *words.first()?;
    if variables.iter().any(|(name, value)| matters_to_bash(name, value)) {
        return None;
    }
    // Bash would correct a `PWD` that is wrong or roundabout.
    let is_direct =
        working_dir.split(|&byte| byte == b'/').skip(1).all(|part| !matches!(part, b"" | b"." | b".."));
    if !is_direct || *variables.get(&b"PWD"[..])? != working_dir {
        return None;
    }
    let file = if !BASH_WORDS.split(' ').any(|word| word == name) {
        find(name, variables.get(&b"PATH"[..])?)?
    } else if matches!(words[..], ["true" | "false"]) {
        // With no arguments, the system's programs do just what these builtins do.
        Path::new("/bin").join(name)
    } else {
        return None;
    };
    let file = file.into_os_string().into_string().ok()?;
    Some(PlainCommand {
        env: vec!["SHLVL=0".into(), format!("_={file}")],
        argv: words.into_iter().map(Into::into).collect(),
        file,
    })
}

/// Splits a script in which no character means anything to the shell.
fn words(script: &str) -> Option<Vec<&str>> {
    let consists_of =
        |text: &str, marks| text.chars().all(|c| c.is_ascii_alphanumeric() || str::contains(marks, c));
    if script.len() > LONGEST_BYTES || !consists_of(script, " _-./+,:=@%") {
        return None;
    }
    let words: Vec<_> = script.split_ascii_whitespace().collect();
    consists_of(words.first()?, "_-./+").then_some(words)
}

fn matters_to_bash(name: &[u8], value: &[u8]) -> bool {
    // Bash warns of a locale that the image lacks.
    let is_uncommon_locale = name == b"LC_ALL" && !matches!(value, b"C" | b"POSIX");
    // The dynamic loader acts on its variables for bash too.
    let has_prefix = name.starts_with(b"BASH") || name.starts_with(b"LD_");
    is_uncommon_locale || has_prefix || BASH_VARIABLES.split(' ').any(|known| known.as_bytes() == name)
}

/// Returns the first file of that name. If the user cannot run it, bash is started after all, and looks further.
fn find(name: &str, path: &[u8]) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    for folder in path.split(|&byte| byte == b':') {
        let file = Path::new(OsStr::from_bytes(folder)).join(name);
        if !file.is_absolute() {
            return None;
        }
        match fs::symlink_metadata(&file) {
            Ok(_) => return Some(file),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(_) => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(script: &str, further: &[(&'static str, &'static str)]) -> Option<PlainCommand> {
        let variables = [("PATH", "/nowhere:/bin"), ("PWD", "/workspace")].iter().chain(further);
        let variables = variables.map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
        command(script, &variables, b"/workspace")
    }

    #[test]
    fn a_plain_command_is_found_on_the_path() {
        let found = plain(" ls  -l --sort=size a/b.txt", &[("OWN", "1")]).unwrap();
        assert_eq!(found.file, "/bin/ls");
        assert_eq!(found.argv, ["ls", "-l", "--sort=size", "a/b.txt"]);
        assert_eq!(plain("./run", &[]).unwrap().file, "./run");
    }

    #[test]
    fn whatever_the_shell_could_change_is_left_to_it() {
        for script in
            ["", "ls *", "ls ~", "ls $A", "ls 'a'", "ls\nls", "A=1 ls", "%1", "true --help", "nothing"]
        {
            assert_eq!(plain(script, &[]), None, "{script:?}");
        }
        for variable in [("BASH_ENV", "a"), ("BASH_FUNC_ls%%", "() { :; }"), ("PWD", "/"), ("PATH", ".:/bin")]
        {
            assert_eq!(plain("ls", &[variable]), None, "{variable:?}");
        }
    }

    #[test]
    fn every_word_of_bash_is_known() {
        let listed = std::process::Command::new("bash").args(["-c", "compgen -bk"]).output().unwrap().stdout;
        let listed = String::from_utf8(listed).unwrap();
        assert!(listed.contains("cd\n"));
        for word in listed.lines().filter(|word| words(word).is_some()) {
            assert!(BASH_WORDS.split(' ').any(|known| known == word), "{word}");
        }
    }
}
