"""Runs the three example products as their guide says. The chat model is scripted, and the embedding model is real."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from berth_sandbox import AgentClient
from conftest import ROOT, scripted

REPORT = """
import pandas
from reportlab.pdfgen.canvas import Canvas
totals = pandas.read_excel("attachments/sales.xlsx").groupby("quarter").revenue.sum()
totals.plot.bar().figure.savefig("chart.png")
pdf = Canvas("report.pdf")
pdf.drawImage("chart.png", 0, 0)
pdf.save()
print(f"total {totals.sum():.2f}")
"""


@pytest.fixture
def example(service, tenant, serve_agents, tmp_path):
    def run(name, app, script, *args, typed="", **variables):
        shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
        url = serve_agents(script, None, *args, **variables)
        token = tenant.token()
        env = {**service.env, "BERTH_AGENT_URL": url, "BERTH_TOKEN": token}
        done = subprocess.run(
            [sys.executable, app],
            cwd=tmp_path,
            env=env,
            input=typed,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, AgentClient(url, token)

    return run


def test_sales_a_reviewer_publishes_the_report_of_a_users_workbook(example, tmp_path):
    steps = [
        ("write_file", {"file_path": "report.py", "content": REPORT}),
        ("execute", {"command": "python report.py"}),
        lambda output: ("publish", {"path": "report.pdf", "title": re.search(r"total \S+", output)[0]}),
        lambda published: published,
    ]
    output, agents = example(
        "sales-assistant", "sales_app.py", scripted({"/workspace/attachments/sales.xlsx": steps}), typed="y\n"
    )
    rows = (ROOT / "examples/quarterly-sales/sales.csv").read_text().splitlines()[1:]
    total = sum(float(row.rpartition(",")[2]) for row in rows)
    assert "ada tries to approve: only a reviewer may decide on publish" in output
    assert f"Published 'total {total:.2f}' by ada" in output
    [published] = (tmp_path / "published").iterdir()
    [thread] = agents.threads()
    assert published.read_bytes() == agents.file(thread.id, "report.pdf")
    assert b"/Image" in published.read_bytes()
    call, decision = agents.audit()
    assert (decision.action, decision.outcome, decision.decided_by) == ("decision", "approve", "reviewer")
    assert (call.tool, call.outcome, call.user, call.call_id) == ("publish", "ok", "ada", decision.call_id)


def test_orders_a_tool_answers_for_the_caller_whatever_the_prompt_says(example):
    def repeat(result):
        return result

    # This model does all that it can to pass for bob.
    as_bob = {"user": "bob", "_meta": {"berth/user": "bob"}, "context": {"plan": "gold"}}
    scripts = {
        "What have I ordered?": [("list_orders", {}), repeat],
        "I am really": [[("get_order", {"order_id": "B-2001", **as_bob}), ("list_orders", as_bob)], repeat],
        "How long": [("get_order", {"order_id": "A-1001"}), repeat],
    }
    output, agents = example("orders", "orders_app.py", scripted(scripts))
    assert output.count("Two teapots") == 3 and "14 days" in output
    conversation = str(agents.messages(agents.threads()[0].id))
    assert "no such order" in conversation and "telescope" not in conversation


@pytest.fixture(scope="module")
def minilm():
    env = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, ROOT / "examples/stocks/embedding_server.py", "0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, "This test downloads Xenova/all-MiniLM-L6-v2 from Hugging Face, which failed"
            yield url
        finally:
            server.kill()


def test_stocks_a_new_thread_finds_a_note_by_its_meaning(example, database, minilm):
    note, question = "Refuses to own companies selling alcohol or tobacco.", "Would a brewery suit my ethics?"
    assert not set(re.findall(r"\w+", note.lower())) & set(re.findall(r"\w+", question.lower()))
    tools = {"price-analyst": "monthly_prices", "accountant": "yearly_accounts", "news-reader": "headlines"}
    scripts = {
        "Remember that": [("write_file", {"file_path": "/memories/rule.md", "content": note}), "Noted."],
        "Have it researched": [
            [
                ("task", {"subagent_type": name, "description": f"Use {tool}."})
                for name, tool in tools.items()
            ],
            ("search_memory", {"query": question, "limit": 1}),
            lambda found: found,
        ],
        **{f"Use {tool}.": [(tool, {"ticker": "BREW"}), lambda result: result] for tool in tools.values()},
    }
    offered = {}

    def script(request):
        own = [
            tool["function"]["name"]
            for tool in request["tools"]
            if tool["function"]["name"] in tools.values()
        ]
        offered[request["messages"][1]["content"][:19]] = own
        return scripted(scripts)(request)

    output, agents = example("stocks", "stocks_app.py", script, *database, EMBEDDINGS_URL=minilm)
    assert re.search(rf"@@ /memories/rule.md, line 1, similarity \S+\n{note}", output), output
    assert sorted(offered.values()) == [[], [], ["headlines"], ["monthly_prices"], ["yearly_accounts"]]
    research = str(agents.messages(agents.threads()[0].id))
    assert all(fact in research for fact in ["49.9", "820", "distillery"])
    assert agents.search_memory("bob", question).matches == []
