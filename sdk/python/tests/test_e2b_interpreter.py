"""E2B's code interpreter SDK, with each of its two classes, and smolagents on top of it."""

import base64

import e2b_code_interpreter as e2b
import pytest
from conftest import ROOT, done
from smolagents import CodeAgent, OpenAIModel

pytestmark = pytest.mark.usefixtures("e2b_variables")


@pytest.fixture(scope="module")
def shared(e2b_variables):
    with e2b.Sandbox.create(timeout=3600) as box:
        yield box


@pytest.fixture(params=["Sandbox", "AsyncSandbox"])
async def box(request, shared):
    return await done(getattr(e2b, request.param).connect(shared.sandbox_id))


async def test_cells_share_variables_and_stream(box):
    seen = []
    await done(box.run_code("import os, sys; x = 41"))
    code = "print('a\\u2028é', os.environ['FRUIT'])\nprint('wrong', file=sys.stderr)\n!echo $PWD\nx + 1"
    cell = await done(
        box.run_code(code, envs={"FRUIT": "plum"}, on_stdout=lambda line: seen.append(line.line))
    )
    assert (cell.text, cell.error, "".join(cell.logs.stderr)) == ("42", None, "wrong\n")
    assert "".join(seen) == "".join(cell.logs.stdout) == "a\u2028é plum\n/home/user\n"
    after = await done(box.run_code("os.environ.get('FRUIT', 'gone')"))
    assert (after.text, after.execution_count) == ("gone", cell.execution_count + 1)


async def test_errors_and_rich_results(box):
    error = (await done(box.run_code("1 / 0"))).error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback
    code = "import pandas\ntable = pandas.DataFrame({'a': [1, 2]})\ntable.plot()\ntable"
    table, plot = (await done(box.run_code(code))).results
    assert (table.data, table.is_main_result, "<table" in table.html) == ({"a": [1, 2]}, True, True)
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    with pytest.raises(e2b.SandboxException, match="Python"):
        await done(box.run_code("1", language="r"))


async def test_hanging_up_interrupts_the_cell_and_keeps_the_variables(box):
    await done(box.run_code("import time; kept = 7"))
    with pytest.raises(e2b.TimeoutException):
        await done(box.run_code("time.sleep(600)", timeout=1))
    assert (await done(box.run_code("kept", timeout=100))).text == "7"


async def test_contexts(box):
    context = await done(box.create_code_context(cwd="/tmp"))
    assert (await done(box.run_code("import os; own = os.getcwd(); own", context=context))).text == "/tmp"
    assert (await done(box.run_code("own"))).error.name == "NameError"
    await done(box.restart_code_context(context))
    assert (await done(box.run_code("own", context=context))).error.name == "NameError"
    assert context.id in [each.id for each in await done(box.list_code_contexts())]
    await done(box.remove_code_context(context))
    assert context.id not in [each.id for each in await done(box.list_code_contexts())]
    with pytest.raises(e2b.NotFoundException):
        await done(box.run_code("1", context=context))


def test_a_smolagent_with_a_scripted_model_charts_the_sales(model_server):
    steps = [
        "import pandas\ntotals = pandas.read_csv('sales.csv').groupby('quarter').revenue.sum()\nprint(len(totals))",
        "import PIL.Image\ntotals.plot.bar().figure.savefig('chart.png')\nfinal_answer(PIL.Image.open('chart.png'))",
    ]
    requests = []

    def script(request):
        requests.append(request)
        return f"<code>\n{steps[len(requests) - 1]}\n</code>"

    sales = (ROOT / "examples/quarterly-sales/sales.csv").read_text()
    quarters = {line.partition(",")[0] for line in sales.splitlines()[1:]}
    model = OpenAIModel("scripted", api_base=model_server(script), api_key="none")
    with CodeAgent([], model, executor_type="e2b", verbosity_level=0) as agent:
        agent.python_executor.sandbox.files.write("sales.csv", sales)
        chart = agent.run("Chart the revenue of each quarter in sales.csv.").to_raw()
    assert f"Execution logs:\\n{len(quarters)}\\n" in str(requests[1]["messages"][-1])
    assert chart.size == (640, 480)
    assert (31, 119, 180) in {colour for _, colour in chart.convert("RGB").getcolors(1 << 16)}
