//! `berth completions`.

use std::path::Path;

use crate::support::{cli::*, *};

#[tokio::test]
async fn bash_completes_commands_and_flags_and_each_shell_gets_a_script() {
    let home = tempfile::tempdir().unwrap();
    let complete = async |line: &str| {
        let script = format!(
            "source <('{BERTH}' completions bash); COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _berth berth \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        finish(&mut program_in(Path::new("bash"), home.path(), &["-c", &script])).await.ok()
    };
    assert_eq!(complete("berth snap").await, "snapshot\n");
    assert_eq!(complete("berth snapshot rest").await, "restore\n");
    assert_eq!(complete("berth exec --timeo").await, "--timeout\n");

    let script = async |shell| finish(&mut berth_in(home.path(), &["completions", shell])).await;
    assert_has(&script("zsh").await.ok(), "#compdef berth");
    assert_has(&script("fish").await.ok(), "complete -c berth");
    script("csh").await.assert_fails(2, &["csh", "bash", "zsh"]);
}
