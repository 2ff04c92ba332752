//! Skills and memory, in the forms in which people save them.

use agent_core::{Context, Event, Message, State, tool};
use serde_json::json;

use crate::server::*;

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn with_files(files: &[(&str, &[u8])]) -> State {
    let mut state = State::new("go");
    files.iter().for_each(|(path, content)| state.write_file(path, content.to_vec()).unwrap());
    state
}

#[tokio::test]
async fn broken_skills_are_named_and_the_rest_load() {
    let mut state = with_files(&[
        ("/a/plot/SKILL.md", b"---\nname: plot\ndescription: Overridden\n---\n"),
        ("/b/plot/SKILL.md", "\u{feff}---\r\nname: plot\r\ndescription: >\r\n  Draws\r\n  charts\r\nallowed-tools: [a, b]\r\n---\r\nBODY".as_bytes()),
        ("/a/报表/SKILL.md", &utf16("---\nname: 报表\ndescription: 销售\n---")),
        ("/a/odd/SKILL.md", b"\n--- \ndescription: 2024\nname: Odd One\n---\n"),
        ("/a/colon/SKILL.md", b"---\nname: colon\ndescription: Use when: asked\n---\n"),
        ("/a/bare/SKILL.md", b"# No front matter\n"),
        ("/a/mute/SKILL.md", b"---\nname: mute\ndescription:\n---\n"),
        ("/a/gbk/SKILL.md", b"---\nname: gbk\ndescription: \xcf\xfa\xca\xdb\n---\n"),
        ("/a/notes/README.md", b""),
    ]);
    let (server, (context, events)) = (Server::start([says("done")]).await, recording());
    let _ = server
        .agent()
        .skills("/a")
        .skills("/b")
        .skills("/none")
        .build()
        .unwrap()
        .run(&mut state, &context)
        .await
        .unwrap();
    let prompt = server.messages(0)[0]["content"].as_str().unwrap().to_owned();
    let listed: Vec<_> = prompt.lines().filter(|line| line.starts_with("- ")).collect();
    assert_eq!(
        listed,
        [
            "- Odd One (/a/odd/SKILL.md): 2024",
            "- colon (/a/colon/SKILL.md): Use when: asked",
            "- gbk (/a/gbk/SKILL.md): 销售",
            "- plot (/b/plot/SKILL.md): Draws charts [allowed-tools: a, b]",
            "- 报表 (/a/报表/SKILL.md): 销售"
        ]
    );
    assert!(!prompt.contains("BODY"));
    let warnings: Vec<_> = events
        .lock()
        .unwrap()
        .iter()
        .filter_map(|event| if let Event::Warning(text) = event { Some(text.clone()) } else { None })
        .collect();
    let expected =
        ["/a/odd/SKILL.md, line 4", "/a/bare/SKILL.md, line 1", "/a/mute/SKILL.md, line 3", "/none"];
    assert_eq!(warnings.len(), expected.len(), "{warnings:?}");
    warnings.iter().zip(expected).for_each(|(warning, place)| assert_has(warning, place));
}

#[tokio::test]
async fn a_skill_brings_its_tools_when_it_is_read_or_pinned() {
    let state = with_files(&[(
        "/s/mail/SKILL.md",
        b"---\nname: mail\ndescription: d\nmetadata:\n  include_tools: send\n---\nBODY\n",
    )]);
    let server = Server::start([
        calls(&[("read_file", json!({"file_path": "s/mail/SKILL.md"}))]),
        says("a"),
        says("b"),
    ])
    .await;
    let agent = || {
        server
            .agent()
            .skills("/s")
            .skill_tool(tool("send", "", async |_: Text, _| Ok(())).instructions("SEND WELL"))
    };
    run_to_end(agent(), state.clone()).await;
    let mut pinned = state;
    pinned.pin_skill("mail").unwrap();
    run_to_end(agent(), pinned).await;
    let offered = server
        .requests()
        .iter()
        .map(|request| (tool_names(request).contains(&"send"), request.to_string().contains("SEND WELL")))
        .collect::<Vec<_>>();
    assert_eq!(offered, [(false, false), (true, true), (true, true)]);
    assert!(server.messages(2)[2]["content"].as_str().unwrap().ends_with("\n\nBODY"));
}

#[tokio::test]
async fn memory_is_loaded_once_for_a_thread() {
    let state = with_files(&[(
        "/AGENTS.md",
        "\u{feff}Likes<!-- private\r\n --> quince.\r\nAnd figs.\r\n".as_bytes(),
    )]);
    let server = Server::start([calls(&[write("/AGENTS.md")]), says("a"), says("b"), says("c")]).await;
    let agent = || {
        server.agent().system("S").memory("/none.md").memory("/AGENTS.md").memory_text("house", "No tabs.")
    };
    let mut state = run_to_end(agent(), state).await;
    state.prompt(Message::user("again"));
    let mut state = run_to_end(agent(), through_json(&state)).await;
    state.reload_instructions();
    state.prompt(Message::user("afresh"));
    run_to_end(agent(), state).await;
    let prompt = |request| server.messages(request)[0]["content"].as_str().unwrap().to_owned();
    assert!(
        prompt(0).starts_with(
            "S\n\n<agent_memory>\n/AGENTS.md\nLikes quince.\nAnd figs.\n\nhouse\nNo tabs.\n</agent_memory>"
        ),
        "{}",
        prompt(0)
    );
    assert!(prompt(2) == prompt(0) && !prompt(3).contains("quince"));

    let mut garbled = with_files(&[("/AGENTS.md", b"o\0k\0\n\0")]);
    assert_has(
        agent().build().unwrap().run(&mut garbled, &Context::new()).await.unwrap_err(),
        "line 1 is not UTF-8",
    );
}

#[tokio::test]
async fn read_file_never_shows_garbage() {
    let state = with_files(&[
        ("/le", &utf16("销售\r\nb\r\n")),
        ("/be", b"\xfe\xff\0a"),
        ("/bare", b"a\0b\0\n\0"),
        ("/bom", b"\xef\xbb\xbfa"),
    ]);
    let server = Server::start([
        calls(&["/le", "/be", "/bom", "/bare"].map(|path| ("read_file", json!({"file_path": path})))),
        says("done"),
    ])
    .await;
    let texts = result_texts(&run_to_end(server.agent(), state).await);
    assert_eq!(
        texts[..3],
        ["@@ lines 1-2 of 2 @@\n销售\nb", "@@ lines 1-1 of 1 @@\na", "@@ lines 1-1 of 1 @@\na"]
    );
    assert_has(&texts[3], "UTF-16");
}
