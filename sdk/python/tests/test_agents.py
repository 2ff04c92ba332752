"""The agent service from Python, and its console in a real browser. The model is scripted."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from berth_sandbox import AgentClient, errors
from conftest import BERTH, ROOT, listening, lose_storage
from playwright.sync_api import expect, sync_playwright

CONFIG = """
model = "openai-chat:scripted"
todos = true
interrupt_on = { delete = true }
serve = { snapshots = 5 }
"""
MARKUP = "<img src=x onerror=document.title='owned'><b>bold"
STEPS = ["Analyse the sales", "Draw a chart", "Remove the raw data"]
PLAN = [
    {"content": step, "status": status}
    for step, status in zip(STEPS, ["completed", "completed", "in_progress"], strict=True)
]
SCRIPTS = {
    "Chart this year's sales, then tidy up.": [
        ("write_todos", {"todos": PLAN}),
        (
            "execute",
            {
                "command": "python analyse.py sales.csv && cat notes.txt && until [ -e go ]; do sleep .05; done"
            },
        ),
        ("read_file", {"file_path": "chart.png"}),
        ("delete", {"file_path": "/workspace/sales.csv"}),
        f"The chart is in chart.png and evil.svg. {MARKUP}",
    ],
    "Delegate.": [("task", {"subagent_type": "general-purpose", "description": "Wait."}), "Delegated."],
    "Wait.": [("execute", {"command": "until [ -e go ]; do sleep .05; done"}), "Waited."],
    "Remove it.": [("delete", {"file_path": "/workspace/a"}), "Gone."],
}


def script(request):
    prompts = [at for at, message in enumerate(request["messages"]) if str(message["content"]) in SCRIPTS]
    since = request["messages"][prompts[-1] :]
    return SCRIPTS[since[0]["content"]][sum(message["role"] == "assistant" for message in since)]


@pytest.fixture
def stack(service, model_server, tmp_path):
    (tmp_path / "agent.toml").write_text(CONFIG)
    env = {"OPENAI_BASE_URL": model_server(script)}
    with (
        listening(service, tmp_path, ["agent", "serve", "--config=agent.toml"], env) as url,
        listening(service, tmp_path, ["console"], {"BERTH_AGENT_URL": url}) as console,
        AgentClient(url, service.token) as agents,
    ):
        yield SimpleNamespace(agents=agents, console=console)


def test_a_reply_of_40_mib_can_be_read(service, model_server, tmp_path):
    reply = "plum " * (8 << 20)
    (tmp_path / "agent.toml").write_text('model = "openai-chat:scripted"\nserve.sandbox = false')
    env = {"OPENAI_BASE_URL": model_server(lambda _: reply)}
    with (
        listening(service, tmp_path, ["agent", "serve", "--config=agent.toml"], env) as url,
        AgentClient(url, service.token) as agents,
    ):
        id = agents.create_thread("ada").id
        agents.start(id, "go")
        last_event = list(agents.events(id))[-1]
        texts = [
            last_event.data["answer"],
            agents.thread(id).answer,
            agents.messages(id)[1]["blocks"][0]["text"],
        ]
        assert [text == reply for text in texts] == [True] * 3, last_event.data["error"]

        # The command line reads it through the Rust client.
        env = {**service.env, "BERTH_AGENT_URL": url}
        shown = subprocess.run(
            [BERTH, "thread", "show", id, "--json"], env=env, capture_output=True, check=True
        )
        assert len(json.loads(shown.stdout)["messages"][1]["blocks"][0]["text"]) == len(reply)


def test_the_client_drives_a_thread(stack, sandbox):
    agents = stack.agents
    sandbox.write("a", "kept")
    id = agents.create_thread(sandbox.key).id
    agents.start(id, "Remove it.")
    [approval] = agents.wait(id).approvals
    assert (approval.tool, [thread.id for thread in agents.threads(status="waiting")]) == ("delete", [id])
    with pytest.raises(errors.InvalidRequestError, match="object"):
        agents.resume(id, {approval.id: ("edit", [])})
    resumed = agents.resume(id, {approval.id: "approve"})
    events = list(agents.events(id, resumed.run_offset))
    assert (events[0].type, events[-1].data["answer"]) == ("run_started", "Gone.")
    branch = agents.branch(id, 1)
    assert (agents.file(branch.id, "a"), agents.messages(branch.id), len(agents.messages(id))) == (
        b"kept",
        [],
        4,
    )
    assert agents.rewind(id, 1).status == agents.cancel(id).status == "idle"
    assert sandbox.download("a") == b"kept"
    for each in (id, branch.id):
        agents.delete_thread(each)
    with pytest.raises(errors.NotFoundError):
        agents.thread(id)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    assert chromium, "This test needs Chromium; run scripts/test"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        yield page
    assert faults == []


def test_a_person_watches_and_approves_in_the_console(stack, service, client, page):
    def shoot(name):
        if folder := os.environ.get("BERTH_TEST_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png")

    def follow(name):
        page.get_by_role("link", name=name).first.click()

    def press(name):
        page.get_by_role("button", name=name).first.click()

    def expect_markup_as_text(within):
        expect(within).to_contain_text(MARKUP)
        assert (page.locator("b, img[src=x]").count(), "owned" in page.title()) == (0, False)

    sandbox = client.sandbox("ada@example.com")
    for name in ("sales.csv", "analyse.py"):
        sandbox.upload(name, next((ROOT / "examples").rglob(name)))
    sandbox.write("notes.txt", MARKUP)
    sandbox.write(MARKUP, "")
    sandbox.write(
        "evil.svg",
        "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9' onload='top.document.title=`owned`'/>",
    )

    page.goto(stack.console)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("form").get_by_role("alert")).to_contain_text("token")
    page.get_by_label("Token").fill(service.token)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No threads yet")).to_be_visible()
    assert page.evaluate("document.cookie") == "" and service.token not in page.evaluate(
        "JSON.stringify(localStorage)"
    )
    page.get_by_label("User").fill(sandbox.key)
    page.get_by_label("A task for a new thread").fill(next(iter(SCRIPTS)))
    page.keyboard.press("Enter")
    expect(page.locator(".call[data-state=open]")).to_contain_text("analyse.py")
    thread_url = page.url

    follow(sandbox.key)
    follow("python analyse.py")
    expect_markup_as_text(page.get_by_label("Output"))
    shoot("processes")
    sandbox.write("go", "")
    expect(page.locator("section").get_by_text("exit 0")).to_be_visible()
    follow("files")
    expect_markup_as_text(page.get_by_role("table"))
    page.locator("input[type=file]").set_input_files(
        {"name": "up & down.txt", "mimeType": "text/plain", "buffer": b"sent"}
    )
    with page.expect_download() as download:
        page.get_by_role("row", name="up & down.txt").get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == b"sent"
    shoot("files")
    for name in ("chart.png", "evil.svg"):
        press(name)
        expect(page.get_by_role("dialog").get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
        page.keyboard.press("Escape")

    page.goto(thread_url)
    expect(page.get_by_label("Approval of delete")).to_be_visible()
    expect(page.locator(".count")).to_have_text("1")
    shoot("thread")
    follow("Approvals")
    press("Approve")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    page.goto(thread_url)
    expect_markup_as_text(page.locator(".message.assistant").first)
    expect(page.locator("figure")).to_have_count(3)
    assert not sandbox.glob("sales.csv").entries

    press("Theme")
    sandbox.run("curl -s http://blocked.berth.test/")
    follow("Audit log")
    page.get_by_label("Action").select_option("egress.blocked")
    expect(page.get_by_role("table")).to_contain_text("blocked.berth.test:80")
    shoot("audit")
    follow("Usage")
    expect(page.get_by_text("Commands so far").first).to_be_visible()
    shoot("usage")
    press("Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    sandbox.destroy()


def test_a_user_edits_rewinds_and_manages_their_own_sandbox_in_the_console(stack, client, sandbox, page):
    def press(name, then=None):
        page.get_by_role("button", name=name, exact=True).last.click()
        if then:
            page.get_by_role("dialog").get_by_role("button", name=then, exact=True).click()
            expect(page.get_by_role("dialog")).to_have_count(0)

    def say(text):
        page.get_by_label("Reply").fill(text)
        page.keyboard.press("Enter")

    for name in "ab":
        sandbox.write(name, name)
    token, secret = client.create_token(key=sandbox.key)
    page.goto(f"{stack.console}/#/threads/{stack.agents.create_thread(sandbox.key).id}")
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Threads", "Approvals", "Sandboxes"]
    )
    say("Remove it.")
    press("Edit")
    page.get_by_label("Arguments").fill('{"file_path": "b"}')
    press("Run with these")
    expect(page.locator(".message.assistant:visible")).to_have_text(["Gone."])
    assert [entry.path for entry in sandbox.glob("?").entries] == ["/workspace/a"]
    say("Delegate.")
    expect(page.locator(".subagent")).to_contain_text("execute until")
    sandbox.write("go", "")
    expect(page.locator(".message.assistant:visible")).to_have_text(["Gone.", "Delegated."])
    say("Remove it.")
    press("Reject", then="Reject the call")
    expect(page.locator(".call[data-state=failed]")).to_contain_text("User rejected")
    expect(page.locator("header")).to_contain_text("finished")
    press("Rewind", then="Rewind")
    expect(page.locator(".message:visible")).to_have_count(0)
    assert sandbox.download("b") == b"b"
    press("Delete", then="Delete")

    page.get_by_role("link", name="Sandboxes").click()
    page.get_by_role("link", name=sandbox.key).click()
    page.get_by_role("link", name="snapshots").click()
    expect(page.get_by_text("No snapshots yet")).to_be_visible()
    press("Take a snapshot")
    press("Delete", then="Delete")
    press("Stop", then="Stop")
    expect(page.get_by_role("table")).to_contain_text("stopped")
    client.revoke_token(token.id)
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_console_shows_a_loss_of_storage_and_offers_a_reset(stack, service, sandbox, page):
    lose_storage(service, sandbox)
    with pytest.raises(errors.StorageLostError):
        sandbox.ls()
    page.goto(f"{stack.console}/#/sandboxes")
    page.get_by_label("Token").fill(service.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name=sandbox.key)).to_contain_text("storage lost")
    page.get_by_role("link", name=sandbox.key).click()
    expect(page.get_by_role("link", name="Restore a snapshot")).to_be_visible()
    page.get_by_role("button", name="Reset").click()
    page.get_by_role("dialog").get_by_role("button", name="Reset").click()
    expect(page.get_by_role("link", name="Restore a snapshot")).to_have_count(0)
    assert sandbox.ls().entries == []
