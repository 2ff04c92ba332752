//! Files as people really have them, through the tools, in memory and on disk.

use agent_core::{State, backend::DiskFiles};
use serde_json::{Value, json};

use crate::server::*;

/// Makes the calls on both backends, which must agree. It returns the results, and the first file as it is afterwards.
async fn call(files: &[(&str, Vec<u8>)], made: &[(&str, Value)]) -> (Vec<String>, Vec<u8>) {
    let (folder, mut state) = (tempfile::tempdir().unwrap(), State::new("go"));
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
        state.write_file(&format!("/{name}"), content.clone()).unwrap();
    }
    let server = Server::start([calls(made), says("done"), calls(made), says("done")]).await;
    let in_memory = run_to_end(server.agent(), state).await;
    let on_disk =
        run_to_end(server.agent().files(DiskFiles::new(folder.path()).unwrap()), State::new("go")).await;
    assert_eq!(result_texts(&in_memory), result_texts(&on_disk));
    let after = std::fs::read(folder.path().join(files[0].0)).unwrap();
    assert_eq!(in_memory.file(&format!("/{}", files[0].0)).unwrap(), after);
    (result_texts(&on_disk), after)
}

fn encoded(label: &str, text: &str) -> Vec<u8> {
    let units = || "\u{feff}".encode_utf16().chain(text.encode_utf16());
    match label {
        "UTF-16LE" => units().flat_map(u16::to_le_bytes).collect(),
        "UTF-16BE" => units().flat_map(u16::to_be_bytes).collect(),
        "UTF-8 with a mark" => format!("\u{feff}{text}").into(),
        _ => encoding_rs::Encoding::for_label(label.as_bytes()).unwrap().encode(text).0.into(),
    }
}

#[tokio::test]
async fn every_tool_sees_one_text_and_an_edit_keeps_the_files_form() {
    let cases = [
        ("GBK", "华东地区的销售额", true),
        ("Shift_JIS", "東京の売り上げです", true),
        ("windows-1252", "Région de São Paulo", true),
        ("windows-1251", "Продажи в Москве", true),
        ("UTF-16LE", "华东 🙂", false),
        ("UTF-16BE", "华东 🙂", false),
        ("UTF-8 with a mark", "华东 🙂", false),
    ];
    for (label, word, is_guess) in cases {
        // With many rows, the first letter that is not ASCII is far from the start.
        for (end, rows) in [("\n", 1), ("\r\n", 1), ("\r", 1), ("\r\n", 20_000)] {
            let file = |last: &str| {
                encoded(label, &format!("{}{word},1\n{last}\n", "north,0\n".repeat(rows)).replace('\n', end))
            };
            let made = [
                ("read_file", json!({"file_path": "/a.csv", "offset": rows})),
                ("grep", json!({"pattern": word, "output_mode": "content"})),
                (
                    "edit_file",
                    json!({"file_path": "/a.csv", "old_string": format!("{word},1\nend"), "new_string": format!("{word},1\n{word},2\nend")}),
                ),
            ];
            let (results, after) = call(&[("a.csv", file("end"))], &made).await;
            assert!(results[0].ends_with(&format!("@@\n{word},1\nend")), "{label}: {}", results[0]);
            assert!(results[1].ends_with(&format!("\n  {}: {word},1", rows + 1)), "{label}: {}", results[1]);
            assert!(
                results[..2]
                    .iter()
                    .all(|result| result.contains(&format!("read as {label}, a guess")) == is_guess)
            );
            assert_eq!(results[2].contains(&format!("written as {label}, a guess")), is_guess);
            assert!(after == file(&format!("{word},2\nend")), "{label}: {}", results[2]);

            let content = format!("{}{word},1\nnew\n", "north,0\n".repeat(rows));
            let write = ("write_file", json!({"file_path": "/a.csv", "content": content}));
            let (results, after) = call(&[("a.csv", file("end"))], &[write]).await;
            assert!(after == file("new") && results[0].contains("as before"), "{label}: {}", results[0]);
        }
    }
}

#[tokio::test]
async fn an_edit_changes_no_other_byte_and_writes_no_wrong_one() {
    let edit =
        |new: &str| [("edit_file", json!({"file_path": "/a", "old_string": "old", "new_string": new}))];
    let latin = encoded("windows-1252", "Région de São Paulo, old");
    let (results, after) = call(&[("a", latin.clone())], &edit("华")).await;
    assert!(results[0].contains("windows-1252, which has no '华'") && after == latin, "{}", results[0]);

    let damaged = |word: &str| ["é è à ü ö ".as_bytes(), b"\xff\0 ", word.as_bytes()].concat();
    assert_eq!(call(&[("a", damaged("old"))], &edit("né")).await.1, damaged("né"));
}

#[tokio::test]
async fn an_edit_spans_line_ends_of_several_kinds_and_keeps_them() {
    let row = "1,\"a\nb\"\r\n2,c\r\n";
    for (new, expected) in [
        ("1,\"x\ny\"\n2,z\n", "1,\"x\ny\"\r\n2,z\r\n"),
        ("1,\"a\nb\"\n3,d\n2,c\n", "1,\"a\nb\"\r\n3,d\r\n2,c\r\n"),
        ("1,ab\n2,c\n", "1,ab\r\n2,c\r\n"),
    ] {
        let edit = json!({"file_path": "/a", "old_string": row.replace('\r', ""), "new_string": new, "replace_all": true});
        let (_, after) = call(&[("a", format!("é\r\n{row}{row}end").into())], &[("edit_file", edit)]).await;
        assert_eq!(String::from_utf8(after).unwrap(), format!("é\r\n{expected}{expected}end"));
    }
}

#[tokio::test]
async fn a_search_gives_the_projects_files_first_and_names_what_it_skips() {
    let mut files = vec![
        ("src/app.py", b"import os\nimport re\n".to_vec()),
        ("log.txt", b"a line with one \0 in it\nimport this\n".to_vec()),
        ("data.xlsx", b"PK\x03\x04\0\0\xff import ".to_vec()),
        ("src/.gitignore", b"out/\n*.gen.py\n!kept.gen.py\n".to_vec()),
    ];
    for name in [".venv/lib/a.py", "node_modules/b.py", "src/out/c.py", "src/a.gen.py", "src/kept.gen.py"] {
        files.push((name, "import x\n".repeat(if name.contains("kept") { 1 } else { 1500 }).into()));
    }
    let grep = |mode: &str| ("grep", json!({"pattern": "import ", "output_mode": mode}));
    let (results, _) =
        call(&files, &[grep("count"), grep("content"), ("glob", json!({"pattern": "*.py"}))]).await;
    let counts = "/log.txt: 1\n/src/app.py: 2\n/src/kept.gen.py: 1\n[In ignored files, such as dependencies:]\n\
        /.venv/lib/a.py: 1500\n/node_modules/b.py: 1500\n/src/a.gen.py: 1500\n/src/out/c.py: 1500\n\
        [Not searched, as they are not text: /data.xlsx.";
    assert!(results[0].starts_with(counts), "{}", results[0]);
    assert!(
        results[1].contains("/src/app.py:\n  1: import os") && results[1].contains("there are more results")
    );
    assert!(results[2].starts_with("/src/app.py\n/src/kept.gen.py\n[In ignored files"), "{}", results[2]);
}

#[tokio::test]
async fn what_a_tool_cannot_see_is_said() {
    let files = [
        ("mixed", ["é è à ü ö\nS".as_bytes(), b"\xe3o"].concat()),
        ("nul", encoded("windows-1252", "Région de São Paulo\0")),
        (".gitignore", b"data/\n".to_vec()),
        ("data/sales.xlsx", b"PK\x03\x04\0\0\xff".to_vec()),
        ("data/module.pyc", b"\x03\0\0\xff".to_vec()),
        ("long", format!("plum\n{}\nplum\n", "x".repeat(9 << 20)).into()),
    ];
    let grep = |pattern: &str| ("grep", json!({"pattern": pattern, "output_mode": "count"}));
    let (results, _) =
        call(&files, &[("read_file", json!({"file_path": "/mixed"})), grep("São"), grep("plum")]).await;
    assert_has(&results[0], "damaged or in another encoding");
    assert_has(&results[1], "/nul (read as windows-1252");
    assert_has(&results[1], "not text: /data/sales.xlsx. ");
    assert_has(&results[2], "/long: at least 1");
}

#[tokio::test]
async fn memory_in_a_legacy_encoding_is_read() {
    let mut state = State::new("go");
    state.write_file("/AGENTS.md", encoded("GBK", "请总是用中文回答问题")).unwrap();
    let server = Server::start([says("done")]).await;
    run_to_end(server.agent().memory("/AGENTS.md"), state).await;
    assert_has(&server.messages(0)[0]["content"], "请总是用中文回答问题");
}

#[tokio::test]
async fn all_of_a_long_line_can_be_read() {
    let items =
        json!(Vec::from_iter((0..1500).map(|id| json!({"id": id, "note": "é".repeat(400)})))).to_string();
    let (mut whole, mut column) = (String::new(), Some(0));
    while let Some(from) = column {
        let read = ("read_file", json!({"file_path": "/result", "offset": 1, "column": from}));
        let (results, _) = call(&[("result", format!("first\n{items}").into())], &[read]).await;
        let (header, text) = results[0].split_once(" @@\n").unwrap();
        column = header.rsplit_once("column ").map(|(_, number)| number.parse::<usize>().unwrap());
        whole += text;
    }
    assert!(whole == items);
}
