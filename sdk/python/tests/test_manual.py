"""Runs the README and the tutorial as they are written, and checks the links of every Markdown file.

Each `sh` and `python` block is run. A `text` block that follows one is what it must print, and there `...`
stands for any part of a line. A block that cannot run in a test has `<!-- not run: REASON -->` above it.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from conftest import BERTH, ROOT, remove_instance, until
from markdown_it import MarkdownIt

MARKDOWN = MarkdownIt("commonmark").enable("table")
NOT_RUN = re.compile(r"<!-- not run: \S.* -->")
END_OF_BLOCK = "=== end of block ===\n"


@dataclass
class Block:
    place: str
    language: str
    code: str
    is_run: bool
    expected: str | None = None


def blocks_of(page):
    """Gives the page's blocks of code, each with the output that the page shows for it."""
    blocks = []
    previous = None
    for token in MARKDOWN.parse(page.read_text()):
        if token.type in ("fence", "code_block"):
            place = f"{page.name}:{token.map[0] + 1}"
            if token.info == "text":
                follows_code = previous and previous.type == "fence" and previous.info != "text"
                assert follows_code, f"{place}: output must come directly after its block of code"
                blocks[-1].expected = token.content
            else:
                is_run = not (previous and NOT_RUN.fullmatch(previous.content.strip()))
                can_run = token.info in ("sh", "python")
                assert can_run or not is_run, f"{place}: put `<!-- not run: REASON -->` above this block"
                blocks.append(Block(place, token.info, token.content, is_run))
        previous = token
    return blocks


def shows(expected, output):
    """Tells whether the output is the expected text, apart from its `...` and white space at line ends."""

    def trimmed(text):
        return "\n".join(line.rstrip() for line in text.rstrip().splitlines())

    pattern = ".*".join(re.escape(part) for part in trimmed(expected).split("..."))
    return re.fullmatch(pattern, trimmed(output)) is not None


class Reader:
    """Someone who has just installed Berth: an empty folder, no service and no Berth variables."""

    def __init__(self, home):
        self.folder = home / "work"
        self.data = home / "data/berth"
        self.instance = f"test-{uuid.uuid4().hex}"
        config = home / "config/berth"
        programs = home / "bin"
        for folder in (self.folder, config, programs):
            folder.mkdir(parents=True)
        # Neither key changes what the pages show. They keep this service apart from all others.
        (config / "berth.toml").write_text(f'instance = "{self.instance}"\nlisten = "127.0.0.1:0"\n')
        assert BERTH.exists(), "These tests need the built binary, Docker and the images; run scripts/test"
        (programs / "berth").symlink_to(BERTH.resolve())
        self.env = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": str(home),
            "XDG_DATA_HOME": str(self.data.parent),
            "XDG_CONFIG_HOME": str(config.parent),
        }
        for name in ("DOCKER_HOST", "PYTHONPATH"):
            if name in os.environ:
                self.env[name] = os.environ[name]

    def follow(self, blocks):
        """Runs the blocks in one shell, which stops at the first failure, and gives what each printed."""
        script = ["set -e -o pipefail"]
        for block in blocks:
            if block.language == "python":
                script.append(shlex.join([sys.executable, "-c", block.code]))
            else:
                script.append(block.code)
            script.append(shlex.join(["printf", END_OF_BLOCK]))
        shell = subprocess.run(
            ["bash", "-c", "\n".join(script)],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
            check=False,
        )
        *outputs, unfinished = shell.stdout.split(END_OF_BLOCK)
        assert len(outputs) == len(blocks), f"{blocks[len(outputs)].place} failed:\n{unfinished}"
        return outputs

    def close(self):
        self.stop_service()
        remove_instance(self.instance)

    def stop_service(self):
        """Stops the service that a page started in the background, whose pid is in its lock file."""
        lock = self.data / "lock"
        if not lock.exists():
            return
        pid = int(lock.read_text())

        def is_running():
            # The arguments tell the service from a process that has been given its pid since.
            with suppress(FileNotFoundError, ProcessLookupError):
                return bytes(self.data) in Path(f"/proc/{pid}/cmdline").read_bytes()
            return False

        if is_running():
            os.kill(pid, signal.SIGTERM)
            until(lambda: not is_running())


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    reader.close()


class ScriptedModel(BaseHTTPRequestHandler):
    """Speaks Anthropic's Messages API. It runs one command for each known prompt, and repeats the result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        last = request["messages"][-1]["content"]
        results = [part for part in last if isinstance(part, dict) and part["type"] == "tool_result"]
        if results:
            stop_reason = "end_turn"
            content = {"type": "text", "text": f"Scripted answer: {json.dumps(results[0]['content'])}"}
        else:
            commands = {"Run hello.py": "python hello.py", "Chart the sales": "python analyse.py sales.csv"}
            [command] = [command for prompt, command in commands.items() if prompt in json.dumps(last)]
            stop_reason = "tool_use"
            content = {"type": "tool_use", "id": "call_1", "name": "execute", "input": {"command": command}}
        reply = {
            "id": uuid.uuid4().hex,
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": [content],
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_shown(block, output):
    expected = block.expected or ""
    assert shows(expected, output), f"{block.place} printed:\n{output}\nbut the page shows:\n{expected}"


def test_the_tutorial_prints_what_it_shows(reader):
    blocks = blocks_of(ROOT / "docs/tutorial.md")
    assert blocks and all(block.is_run for block in blocks), "every step of the tutorial must be run"
    for block, output in zip(blocks, reader.follow(blocks), strict=True):
        assert_shown(block, output)


def test_the_readmes_examples_work(reader, model_url):
    (reader.folder / "examples").symlink_to(ROOT / "examples")
    reader.env |= {"ANTHROPIC_BASE_URL": model_url, "ANTHROPIC_API_KEY": "none"}
    all_blocks = blocks_of(ROOT / "README.md")
    blocks = [block for block in all_blocks if block.is_run]
    outputs = reader.follow(blocks)

    def output_of(words):
        [output] = [output for block, output in zip(blocks, outputs, strict=True) if words in block.code]
        return output

    for block, output in zip(blocks, outputs, strict=True):
        if block.expected is not None:
            assert_shown(block, output)

    # The demo is not run, but it makes the same report as the `berth run` example.
    [demo] = [block for block in all_blocks if block.code.startswith("scripts/demo")]
    assert output_of("berth run ").startswith(demo.expected)
    assert (reader.folder / "answer").read_text() == "42\n"
    assert (reader.folder / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"Scripted answer: .*42", output_of("create_deep_agent"))
    assert re.search(r"Scripted answer: .*Wrote chart\.png", output_of("berth agent run"))


@cache
def anchors_of(page):
    """Gives the anchors that GitHub makes of the page's headings."""
    anchors = set()
    uses = Counter()
    tokens = MARKDOWN.parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type != "heading_open":
            continue
        parts = tokens[index + 1].children
        heading = "".join(part.content for part in parts if part.type in ("text", "code_inline"))
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{uses[anchor]}" if uses[anchor] else anchor)
        uses[anchor] += 1
    return anchors


def broken_links(page):
    """Gives the page's relative links and images whose file or heading does not exist."""
    broken = []
    for token in MARKDOWN.parse(page.read_text()):
        for part in token.children or []:
            link = part.attrs.get("href") or part.attrs.get("src")
            if not link:
                continue
            url = urlsplit(link)
            if url.scheme:
                continue
            target = page.parent / unquote(url.path) if url.path else page
            names_heading = url.fragment and target.suffix == ".md"
            if not target.exists() or (names_heading and unquote(url.fragment) not in anchors_of(target)):
                broken.append(link)
    return broken


def test_every_relative_link_leads_to_a_file_and_a_heading():
    # A checkout that belongs to another user is usual here, since the tests run as root.
    command = ["git", "-c", f"safe.directory={ROOT}", "ls-files", "*.md"]
    pages = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "README.md" in pages
    broken = [f"{page}: {link}" for page in pages for link in broken_links(ROOT / page)]
    assert not broken, "\n".join(broken)


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `run` step, again\n# Twice\n# Twice\n```sh\n# A comment\n```\n"
        "[a](#the-run-step-again) [b](page.md#twice-1) [c](https://example.test/#any) `[d](code.md)`\n\n"
        "| Table |\n| --- |\n| [e](absent.md) ![f](absent.png) [g](#a-comment) [h](page.md#twice-2) |\n"
    )
    assert broken_links(page) == ["absent.md", "absent.png", "#a-comment", "page.md#twice-2"]


def test_a_block_is_left_out_only_with_a_reason(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- not run: it compiles. -->\n```rust\n```\n<!-- not run -->\n```sh\n```\n")
    assert [block.is_run for block in blocks_of(page)] == [False, True]
    page.write_text("```bash\nberth ls\n```\n")
    with pytest.raises(AssertionError, match="not run: REASON"):
        blocks_of(page)


def test_three_dots_stand_only_for_part_of_a_line():
    assert shows("made at ...\n", "made at noon  \n\n")
    assert not shows("made at ...\n", "made at noon\nan error\n")
    assert not shows("4.2\n", "402\n")
    assert not shows("", "a warning\n")
