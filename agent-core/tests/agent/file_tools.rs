//! The seven file tools, on the state backend.

use agent_core::{Context, State, Status};
use serde_json::{Value, json};

use crate::server::*;

/// Makes these calls in one reply, and returns the state afterwards with the text of each result.
async fn call(files: &[(&str, &[u8])], made: &[(&str, Value)]) -> (State, Vec<String>) {
    let mut state = State::new("go");
    for (path, content) in files {
        state.write_file(path, content.to_vec()).unwrap();
    }
    let server = Server::start([calls(made), says("done")]).await;
    let state = run_to_end(server.agent(), state).await;
    let texts = result_texts(&state);
    (state, texts)
}

fn write(path: &str, content: &str) -> (&'static str, Value) {
    ("write_file", json!({"file_path": path, "content": content}))
}

fn edit(path: &str, old: &str, new: &str) -> (&'static str, Value) {
    ("edit_file", json!({"file_path": path, "old_string": old, "new_string": new}))
}

fn read(path: &str) -> (&'static str, Value) {
    ("read_file", json!({"file_path": path}))
}

#[tokio::test]
async fn all_seven_tools_work_in_the_order_of_their_calls() {
    let steps = [
        (("ls", json!({"path": "/"})), "No files found"),
        (write("src/a.py", "one\ntwo\n"), "Updated file src/a.py"),
        (write("/src/deep/../b.txt", "two two"), "Updated file /src/deep/../b.txt"),
        (write("/src.md", ""), "Updated file /src.md"),
        (edit("/src/a.py", "one", "1"), "Edited /src/a.py: replaced 1 instance(s)"),
        (edit("./src//a.py", "1", "uno"), "Edited ./src//a.py: replaced 1 instance(s)"),
        (read("/src/a.py"), "@@ lines 1-2 of 2 @@\nuno\ntwo"),
        (read("/src.md"), "/src.md exists, with empty contents"),
        (("ls", json!({"path": "."})), "/src/\n/src.md"),
        (("ls", json!({"path": "/src/"})), "/src/a.py\n/src/b.txt"),
        (("glob", json!({"pattern": "*.py", "path": null})), "/src/a.py"),
        (("glob", json!({"pattern": "/*.{md,txt}", "path": "src"})), "/src/b.txt"),
        (("grep", json!({"pattern": "two", "path": "", "glob": ""})), "/src/a.py\n/src/b.txt"),
        (
            ("grep", json!({"pattern": "two", "glob": "*.py", "output_mode": "content"})),
            "/src/a.py:\n  2: two",
        ),
        (("grep", json!({"pattern": "o", "path": "src/a.py", "output_mode": "count"})), "/src/a.py: 2"),
        (
            (
                "edit_file",
                json!({"file_path": "/src/b.txt", "old_string": "two", "new_string": "2", "replace_all": true}),
            ),
            "Edited /src/b.txt: replaced 2 instance(s)",
        ),
        (("delete", json!({"file_path": "/src"})), "Deleted /src"),
    ];
    let (made, expected): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
    let (state, texts) = call(&[], &made).await;
    assert_eq!(texts, expected);
    assert_eq!(state.file_paths(), ["/src.md"]);
}

#[tokio::test]
async fn mistakes_are_explained_and_change_nothing() {
    let mistakes = [
        (read("/none"), "not found"),
        (read("/d"), "directory"),
        (read("/d/program"), "it is binary"),
        (read("/d/fake.png"), "no image or document"),
        (("read_file", json!({"file_path": "/d/a", "offset": 5})), "exceeds file length"),
        (("read_file", json!({"file_path": "/d/a", "offset": -1})), "no lines were read"),
        (("read_file", json!({"file_path": "/d/a", "limit": 0})), "no lines were read"),
        (("read_file", json!({"file_path": {"a": 7}})), "wrong arguments for read_file"),
        (write("/d", "x"), "directory"),
        (write("/d/a/b", "x"), "not a directory"),
        (write("", "x"), "a path must have"),
        (edit("/d/a", "x", "y"), "multiple times"),
        (edit("/d/a", "z", "y"), "not found"),
        (("delete", json!({"file_path": "/d/none"})), "not found"),
        (("delete", json!({"file_path": ""})), "a path must have"),
        (("ls", json!({"path": "/none"})), "not found"),
        (("ls", json!({"path": "/d/a"})), "not a directory"),
        (("glob", json!({"pattern": "../*"})), "Pattern"),
        (("grep", json!({"pattern": "x", "path": "/none"})), "not found"),
        (("grep", json!({"pattern": "x", "max_count": 0})), "nonzero"),
        (("grep", json!({"pattern": "x", "output_mode": "lines"})), "files_with_matches"),
    ];
    let files: [(&str, &[u8]); 3] =
        [("/d/a", b"x x"), ("/d/program", b"\x7fELF\0\0\xff"), ("/d/fake.png", b"\0\0\xff")];
    let (made, complaints): (Vec<_>, Vec<_>) = mistakes.into_iter().unzip();
    let (state, texts) = call(&files, &made).await;
    for (text, complaint) in texts.iter().zip(complaints) {
        assert!(text.starts_with("Error: "), "{text}");
        assert_has(text, complaint);
    }
    assert_eq!((state.file("/d/a").unwrap(), state.file_paths().len()), ("x x".into(), 3));
}

#[tokio::test]
async fn a_read_is_paged_by_lines_and_by_size() {
    let many: String = (1..=250).map(|number| format!("{number}\n")).collect();
    let wide = format!("{}\n", "界".repeat(29_999)).repeat(4);
    let long = format!("{}\nend", "x".repeat(100_000));
    let files = [("/many", many.as_bytes()), ("/wide", wide.as_bytes()), ("/long", long.as_bytes())];
    let from = |path, offset| ("read_file", json!({"file_path": path, "offset": offset, "limit": null}));
    let (_, texts) =
        call(&files, &[read("/many"), from("/many", 200), read("/wide"), from("/wide", 2), read("/long")])
            .await;
    let headers = [
        "@@ lines 1-100 of 250 | next offset 100 @@",
        "@@ lines 201-250 of 250 @@",
        "@@ lines 1-2 of 4 | next offset 2 | truncated due to size @@",
        "@@ lines 3-4 of 4 @@",
        "@@ lines 1-1 of 2 | next offset 1 | truncated mid-line; its rest is at offset 0 and column 78000 @@",
    ];
    assert_eq!(texts.iter().map(|text| text.lines().next().unwrap()).collect::<Vec<_>>(), headers);
    assert!(texts[0].ends_with("\n100") && texts.iter().all(|text| text.chars().count() <= 80_000));
    assert_eq!(texts[2].matches('界').count(), 2 * 29_999);
}

#[tokio::test]
async fn a_search_says_when_it_is_not_complete() {
    let rows = format!("row {}\n", "x".repeat(200)).repeat(1001);
    let minified = format!("{0}needle{0}", "界".repeat(5000));
    let files = [
        ("/a", &b"hit\n"[..]),
        ("/b", b"hit\n"),
        ("/rows", rows.as_bytes()),
        ("/two\nlines", minified.as_bytes()),
    ];
    let searches = [
        json!({"pattern": "hit", "max_count": 1}),
        json!({"pattern": "hit", "max_count": 2}),
        json!({"pattern": "row", "output_mode": "count"}),
        json!({"pattern": "row", "output_mode": "content"}),
        json!({"pattern": "needle", "output_mode": "content"}),
        json!({"pattern": "h.*t"}),
    ];
    let (_, texts) = call(&files, &searches.map(|search| ("grep", search))).await;
    assert!(texts[0].starts_with("/a\n[stopped early"), "{}", texts[0]);
    assert_eq!(texts[1], "/a\n/b");
    assert_eq!(texts[2], "/rows: 1001");
    assert!(texts[3].contains("x\n[results truncated") && texts[3].len() <= 80_000);
    assert!(
        texts[4].starts_with("\"/two\\nlines\":\n  1: ")
            && texts[4].contains("needle")
            && texts[4].chars().count() < 1100
    );
    assert_has(&texts[5], "not a regular expression");
}

#[tokio::test]
async fn runs_share_no_files_even_with_one_agent_and_context() {
    let server =
        Server::start([calls(&[write("/secret", "1")]), says("a"), calls(&[read("/secret")]), says("b")])
            .await;
    let (agent, context) = (server.agent().build().unwrap(), Context::new());
    let mut first = State::new("go");
    let mut second = first.clone();
    for state in [&mut first, &mut second] {
        assert_eq!(agent.run(state, &context).await.unwrap(), Status::Finished);
    }
    assert_eq!((first.file("/secret"), second.file("/secret")), (Some("1".into()), None));
    assert_has(&result_texts(&second)[0], "not found");
}
