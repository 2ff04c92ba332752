"""The console in a real browser. The model is scripted. BERTH_TEST_SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from berth_sandbox import AgentClient, Client, errors
from conftest import ROOT, free_port, listening, lose_storage, scripted, until
from playwright.sync_api import expect, sync_playwright

EXAMPLE = ROOT / "examples/sales-assistant"
CONFIG = f"""
todos = true
interrupt_on = {{ delete = true, edit_file = true, publish.decided_by = "reviewers" }}
mcp.intranet = {{ command = "{sys.executable}", args = ["{EXAMPLE}/intranet_tools.py"], files = true }}
[serve]
snapshots = 5
agents.brief = "brief.toml"
prices."openai-chat:scripted" = {{ input = 3000, output = 15000 }}
budget_per_user.cost = 20
"""
MARKUP = "<img src=x onerror=document.title='owned'><b>bold"
HOSTILE = f"""{MARKUP}

<script>document.title='owned'</script>

[one](javascript:document.title='owned') [two](&#106;avascript:alert(1)) [three](data:text/html,x) <javascript:alert(1)>
[four](//127.0.0.1:9/a.png) ![five](http://127.0.0.1:9/leak.png "x\\" onerror=\\"alert(1)") ![six](evil.svg) {"long" * 80}

```html" onclick="alert(1)
<iframe src=x>
```

| {" | ".join(f"column{n}" for n in range(30))} |
|{"---|" * 30}
"""
REPORT = """import matplotlib.pyplot, pandas
sales = pandas.read_excel("attachments/sales.xlsx")
axes = sales.pivot(index="quarter", columns="region", values="revenue").set_axis(["North", "São Paulo", "East China"], axis=1).plot.bar(rot=0, figsize=(7, 2.4), xlabel="", title="Sales")
axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
for name in ("chart.png", "report.pdf"): axes.figure.savefig(name, bbox_inches="tight")
"""
STEPS = {"Read the workbook": "completed", "Draw the chart": "completed", "Publish the report": "in_progress"}
SUMMARY = """### Sales in 2025

The full report is in report.pdf, and **revenue by region** is in `chart.png`.

| File | Holds |
| --- | --- |
| report.py | The analysis |
"""
WAIT = "until [ -e go ]; do sleep .05; done"
SCRIPTS = {
    "Report on this year": [
        ("write_todos", {"todos": [{"content": step, "status": status} for step, status in STEPS.items()]}),
        ("write_file", {"file_path": "report.py", "content": REPORT}),
        ("execute", {"command": "python report.py"}),
        SUMMARY,
    ],
    "Publish it.": [("publish", {"path": "report.pdf", "title": "Sales in 2025"}), "Published."],
    "Retitle.": [
        ("edit_file", {"file_path": "notes", "old_string": "one\ntwo\n", "new_string": "one\n2\u202e\n"}),
        "Retitled.",
    ],
    "Be hostile.": [HOSTILE],
    "Delegate.": [("task", {"subagent_type": "general-purpose", "description": "Wait."}), "Delegated."],
    "Wait.": [("execute", {"command": WAIT}), "Waited."],
    "Remove it.": [("delete", {"file_path": "/workspace/a", "order": 12345678901234567891}), "Gone."],
    "Hello.": ["Hello to you."],
}
NOTE_PRESSES = """addEventListener("click", (event) => {
  const button = event.target.closest?.("button");
  if (button) window.notePress(button.classList.contains("chip") ? "(chip)" : button.textContent || "(picture)");
}, true)"""
# It finds what reaches past the window or its own card, unless that is inside something that scrolls.
FIND_CUT_OFF = """() => [...document.querySelectorAll("#app *")].filter((element) => {
  const box = element.getBoundingClientRect();
  const limit = (element.parentElement.closest(".card, .call") ?? document.body).getBoundingClientRect().right;
  return box.width && box.right > limit + 1 && !element.parentElement.closest(".scrolls, .terminal-frame");
}).map((element) => element.outerHTML.slice(0, 100))"""


class Person:
    """Someone at a browser."""

    def __init__(self, page):
        self.page, self.pressed, self.faults = page, set(), []
        page.expose_function("notePress", lambda name: self.pressed.add(name))
        page.add_init_script(NOTE_PRESSES)
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))
        page.on("request", lambda request: ":9/" in request.url and self.faults.append(request.url))

    def sign_in(self, url, token):
        self.page.goto(url)
        self.fill("Token", token)
        self.press("Sign in")

    def fill(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()

    def press(self, name, then=None):
        self.page.get_by_role("button", name=name, exact=True).last.click()
        if then:
            self.page.get_by_role("dialog").get_by_role("button", name=then, exact=True).click()
            expect(self.page.get_by_role("dialog")).to_have_count(0)

    def download(self, name):
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path().read_bytes()

    def choose_files(self, name, files):
        with self.page.expect_file_chooser() as chooser:
            self.press(name)
        chooser.value.set_files(files)

    def say(self, text):
        self.fill("Reply", text)
        self.page.keyboard.press("Enter")
        expect(self.page.get_by_label("Reply")).to_have_value("")

    def sees(self, text, within="main"):
        expect(self.page.locator(within)).to_contain_text(text)

    def looks(self, name):
        """Checks that nothing is cut off on a phone or on a laptop."""
        for width in (390, 1300):
            self.page.set_viewport_size({"width": width, "height": 860})
            assert self.page.evaluate(FIND_CUT_OFF) == [], (name, width)
            if folder := os.environ.get("BERTH_TEST_SCREENSHOTS"):
                self.page.screenshot(path=f"{folder}/{name}-{width}.png")


@pytest.fixture
def person():
    chromium = shutil.which("chromium")
    assert chromium, "This test needs Chromium; run scripts/test"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(
            viewport={"width": 1300, "height": 860}, permissions=["clipboard-write", "clipboard-read"]
        )
        page.set_default_timeout(60_000)
        person = Person(page)
        yield person
    assert person.faults == []


@pytest.fixture
def stack(service, tenant, serve_agents, tmp_path):
    brief = "summarization = { trigger_tokens = 1500, keep_tokens = 200 }\nserve.sandbox = false"
    (tmp_path / "brief.toml").write_text(brief)

    def script(request):
        return scripted(SCRIPTS)(request) if request.get("tools") else "They counted."

    url, token = serve_agents(script, CONFIG), tenant.token()
    with listening(service, tmp_path, ["console"], {"BERTH_AGENT_URL": url}) as console:
        client = Client(service.url, token)
        yield SimpleNamespace(
            agents=AgentClient(url, token),
            client=client,
            sandbox=client.sandbox("ada"),
            console=console,
            token=token,
        )


def buttons_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "console/web").glob("*.js"))
    patterns = [
        r'\b(?:button|risky)\("([^"]+)"',
        r'h\("button[.\w]*", \{\}, "([^"]+)"',
        r'\{ title: "(\w+)", label',
        r'submit: "([^"]+)"',
    ]
    return {name for pattern in patterns for name in re.findall(pattern, source)} | {"(chip)", "(picture)"}


def test_a_person_presses_every_button(person, stack, service):
    person.sign_in(stack.console, "wrong")
    person.sees("token", "form .problem")
    person.sign_in(stack.console, stack.token)
    person.sees("No threads yet")
    assert stack.token not in person.page.evaluate("JSON.stringify(localStorage) + document.cookie")
    write_a_report(person, stack)
    read_hostile_markdown(person, stack)
    decide_and_go_back(person, stack)
    read_a_long_thread(person, stack)
    manage_a_sandbox(person, stack)
    read_the_accounts(person, stack)
    recover_from_failures(person, stack, service)
    person.press("Sign out")
    expect(person.page.get_by_label("Token")).to_be_visible()
    assert buttons_in_the_source() - person.pressed == set()


def write_a_report(person, stack):
    page = person.page
    person.fill("User", "ada")
    person.fill("A task for a new thread", "Report on this year's sales.")
    person.choose_files("Attach", [EXAMPLE / "sales.xlsx", EXAMPLE / "agent.toml"])
    person.press("Remove agent.toml")
    person.press("Send")
    expect(page.locator(".assistant h4")).to_have_text("Sales in 2025")
    expect(page.locator(".assistant").get_by_role("cell")).to_have_text(["report.py", "The analysis"])
    assert person.download("sales.xlsx") == (EXAMPLE / "sales.xlsx").read_bytes()
    assert person.download("report.pdf") == stack.sandbox.download("report.pdf")
    page.get_by_role("img", name="chart.png").click()
    expect(page.get_by_role("dialog").get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
    person.press("Close")
    person.say("Publish it.")
    expect(page.get_by_label("Approval of publish").locator("dd")).to_have_text(
        ["report.pdf", "Sales in 2025"]
    )
    expect(page.locator(".count")).to_have_text("1")
    person.looks("thread")
    page.get_by_role("link", name="Approvals").click()
    person.sees("Report on this year")
    person.looks("approvals")
    person.press("Approve")
    person.sees("Nothing waits for you")
    person.follow("Threads")
    person.sees("finished")
    person.looks("threads")


def read_hostile_markdown(person, stack):
    page = person.page
    stack.sandbox.write(
        "evil.svg",
        "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9' onload='top.document.title=`owned`'/>",
    )
    page.goto(f"{stack.console}/#/threads/{stack.agents.create_thread('ada').id}")
    person.say("Be hostile.")
    person.sees("finished", "header")
    reply = page.locator(".assistant").first
    expect(reply).to_contain_text(MARKUP)
    expect(page.locator("figure img")).to_have_count(1)
    assert reply.locator("b, img, script, iframe, [onclick], [onerror]").count() == 0
    assert [link.get_attribute("href") for link in reply.locator("a").all()] == [
        "http://127.0.0.1:9/leak.png"
    ]
    person.press("Copy")
    assert page.evaluate("navigator.clipboard.readText()") == "<iframe src=x>\n"
    assert "owned" not in page.title()
    person.looks("hostile")
    person.press("Delete", then="Keep it")
    person.press("Delete", then="Delete")


def decide_and_go_back(person, stack):
    page, sandbox = person.page, stack.sandbox
    for name in "ab":
        sandbox.write(name, name)
    sandbox.write("notes", "one\ntwo\n")
    page.goto(f"{stack.console}/#/threads/{stack.agents.create_thread('ada').id}")
    answers = page.locator(".message.assistant:visible")
    person.say("Remove it.")
    person.sees("12345678901234567891", ".approval")
    person.press("Edit", then="Back")
    person.press("Edit")
    page.get_by_label("Arguments").fill('{"file_path": "b"}')
    person.press("Run with these")
    expect(answers).to_have_text(["Gone."])
    assert [entry.path for entry in sandbox.glob("?").entries] == ["/workspace/a"]

    person.say("Retitle.")
    expect(page.locator(".approval .diff > *")).to_have_text(["one", "- two", "+ 2\\u{202e}"])
    person.looks("diff")
    person.press("Respond")
    person.fill("What the agent gets as the result", "It is fine.")
    page.get_by_role("dialog").get_by_role("button", name="Send").click()
    expect(answers).to_have_count(2)
    person.say("Remove it.")
    person.press("Reject", then="Reject the call")
    page.locator(".call[data-state=failed] summary").click()
    person.sees("User rejected", ".call[data-state=failed]")

    person.say("Delegate.")
    person.sees("execute until", ".subagent")
    person.sees("Subagent general-purpose", ".call[data-state=open]")
    person.press("Cancel run")
    person.press("Go on")
    expect(answers.last).to_have_text("Delegated.")
    person.sees("finished", "header")
    person.press("Rewind", then="Rewind")
    expect(page.locator(".message:visible")).to_have_count(0)
    assert sandbox.download("b") == b"b"
    before = page.url
    person.press("Branch")
    expect(page).not_to_have_url(before)
    person.press("Delete", then="Delete")


def read_a_long_thread(person, stack):
    page = person.page
    person.fill("User", "bob")
    page.get_by_label("Agent").select_option("brief")
    person.fill("A task for a new thread", "Hello.")
    person.press("Send")
    person.sees("brief", "aside")
    roles = ["user", "assistant"] * 75
    history = [
        {"role": role, "blocks": [{"type": "text", "text": f"Line {n}. " * 9}]}
        for n, role in enumerate(roles)
    ]
    id = stack.agents.create_thread("bob", agent="brief", history=history).id
    stack.agents.start(id, "Hello.")
    assert stack.agents.wait(id).answer == "Hello to you."
    page.goto(f"{stack.console}/#/threads/{id}")
    expect(page.locator(".message:visible")).to_have_count(100)
    expect(page.get_by_label("Reply")).to_be_in_viewport()
    page.get_by_text("Summary", exact=True).click()
    person.sees("They counted.", ".call")
    page.get_by_role("button", name="Show earlier messages (52)").click()
    expect(page.locator(".message:visible")).to_have_count(152)


def manage_a_sandbox(person, stack):
    page, sandbox = person.page, stack.sandbox
    stack.client.sandbox("grace@a-rather-long-name-of-a-company.example.com")
    sandbox.write(MARKUP, MARKUP)
    sandbox.start("cat *bold; sleep 600", mode="detached")
    person.follow("Sandboxes")
    person.follow("ada")
    person.follow("cat *bold; sleep 600")
    person.sees(MARKUP, ".screen")
    person.looks("processes")
    person.press("Kill", then="Kill")
    for label in ("team=red", "old=yes"):
        person.fill("Label", label)
        person.press("Add label")
        person.sees(label)
    person.press("Remove the label old")
    until(lambda: sandbox.info().labels == {"team": "red"})

    person.follow("terminal")
    person.press("Open a shell")
    page.keyboard.type("printf '\\e[31m%s\\e[0m\\n' r$((1+2)) é<b>x")
    for key in ["Backspace"] * 4 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".terminal span").get_by_text("r3", exact=True)).to_have_css(
        "color", "rgb(240, 113, 120)"
    )
    person.looks("terminal")
    page.keyboard.press("Control+d")
    person.press("New shell")
    page.keyboard.type("touch began; sleep 600\n")
    until(lambda: sandbox.glob("began").entries)

    person.follow("files")
    until(lambda: sandbox.run("pgrep -x sleep").exit_code == 1)
    person.sees(MARKUP, "table")
    person.choose_files("Upload", {"name": "zz & down.txt", "mimeType": "text/plain", "buffer": b"sent"})
    person.press("zz & down.txt", then="Close")
    assert person.download("Download") == b"sent"
    person.looks("files")
    person.press("Delete", then="Delete")
    sandbox.write("fresh", "")
    person.press("Refresh")
    person.sees("fresh")
    person.follow("snapshots")
    person.fill("Name", "mine")
    person.press("Take a snapshot")
    row = page.get_by_role("row", name="mine")
    row.wait_for()
    sandbox.delete("fresh")
    person.looks("snapshots")
    for name in ("Restore", "Delete"):
        row.get_by_role("button", name=name).click()
        page.get_by_role("dialog").get_by_role("button", name=name).click()
        expect(page.get_by_role("dialog")).to_have_count(0)
    assert sandbox.download("fresh") == b""

    person.press("Stop", then="Stop")
    person.sees("stopped")
    person.sees("Host's kernel")
    person.looks("sandboxes")
    person.fill("Search", "GRACE")
    person.press("Search")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^grace")])
    person.follow("Sandboxes")
    person.follow("team=red")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^ada")])
    person.follow("ada")
    person.sees("python report.py")
    assert sandbox.info().state == "stopped"


def read_the_accounts(person, stack):
    person.press("Theme")
    person.follow("Spending")
    person.sees("All users")
    person.fill("User", "ada")
    person.press("Show")
    person.sees("of 20.00")
    person.looks("spending")
    stack.sandbox.run("curl -s http://blocked.berth.test/")
    for _ in range(100):
        stack.sandbox.run("true")
    person.follow("Audit log")
    person.press("Show more")
    person.sees("python report.py")
    person.page.get_by_label("Action").select_option("egress.blocked")
    expect(person.page.locator("tbody tr")).to_have_text([re.compile("blocked.berth.test:80")])
    person.looks("audit")
    person.follow("agents")
    person.sees("(reviewer)")
    person.looks("decisions")
    person.follow("Usage")
    person.sees("Commands so far")
    person.sees("Warm pool")
    person.looks("usage")


def recover_from_failures(person, stack, service):
    page, sandbox = person.page, stack.sandbox
    lose_storage(service, sandbox)
    with pytest.raises(errors.StorageLostError):
        sandbox.ls()
    page.route("**/api/WhoAmI", lambda route: route.abort(), times=1)
    person.follow("Sandboxes")
    person.press("Try again")
    person.sees("storage lost")
    person.follow("ada")
    person.press("Reset", then="Reset")
    expect(page.get_by_role("link", name="Restore a snapshot")).to_have_count(0)
    assert sandbox.ls().entries == []
    person.press("Destroy", then="Destroy")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_a_user_sees_only_what_is_theirs_and_cannot_review(person, stack):
    token, secret = stack.client.create_token(key="ada")
    person.sign_in(f"{stack.console}/#/threads/{stack.agents.create_thread('ada').id}", secret)
    pages = person.page.get_by_role("navigation").get_by_role("link")
    expect(pages).to_have_text(["Threads", "Approvals", "Sandboxes", "Spending"])
    person.say("Publish it.")
    person.sees("This waits for a reviewer.")
    expect(person.page.get_by_role("button", name="Approve")).to_have_count(0)
    stack.client.revoke_token(token.id)
    expect(person.page.get_by_label("Token", exact=True)).to_be_visible()


def test_with_no_agent_service_it_opens_on_sandboxes(person, service, tmp_path):
    with listening(
        service, tmp_path, ["console"], {"BERTH_AGENT_URL": f"http://127.0.0.1:{free_port()}"}
    ) as url:
        person.sign_in(url, service.token)
        expect(person.page.get_by_role("heading", level=1)).to_have_text("Sandboxes")
        expect(person.page.get_by_role("link", name="Threads")).to_have_count(0)
