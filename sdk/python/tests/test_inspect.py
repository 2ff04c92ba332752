"""The Inspect plug-in: Inspect's own checks, and a whole evaluation."""

import pytest
from berth_sandbox import AsyncClient
from berth_sandbox.inspect import BerthConfig, BerthEnvironment
from berth_sandbox.inspect._config import read
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util._sandbox.self_check import *

pytestmark = pytest.mark.usefixtures("berth_variables")


@pytest.fixture(scope="module")
def shared(client):
    with client.throwaway(template="task") as sandbox:
        # Inspect's checks make users with adduser, which the default image lacks.
        sandbox.write(
            "/usr/local/bin/adduser", '#!/bin/sh\n[ $# = 1 ] || exec useradd -m "$4"\n', user="root"
        )
        sandbox.run("chmod +x /usr/local/bin/adduser", user="root")
        yield sandbox


@pytest.fixture
async def sandbox_env(shared):
    async with AsyncClient() as client:
        yield BerthEnvironment(client, await client.get(shared.key), BerthConfig())


def test_an_evaluation_runs_in_its_tasks_image(client, model_server, tmp_path, monkeypatch):
    compose = tmp_path / "compose.yaml"
    compose.write_text(
        "services:\n  default:\n    image: berth-sandbox-unlisted\n    command: tail -f /dev/null\n"
        "    network_mode: none\n    environment: [FRUIT=plum]\n    mem_limit: 0.25gb\n"
    )
    monkeypatch.setenv("OWN_API_KEY", "none")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def script(request):
        last = request["messages"][-1]
        if last["role"] == "tool":
            return last["content"]
        return ("bash", {"command": "echo $FRUIT $(cat given) $(grep MemTotal /proc/meminfo)"})

    def evaluate():
        sample = Sample("Look.", target="plum pear MemTotal: 262144 kB", files={"given": "pear"})
        task = Task([sample], solver=[use_tools(bash()), generate()], scorer=includes())
        options = {"model_base_url": model_server(script), "log_dir": str(tmp_path), "display": "none"}
        return eval(task, model="openai-api/own/scripted", sandbox=("berth", str(compose)), **options)[0]

    assert "no template allows the image" in evaluate().error.message
    compose.write_text(compose.read_text().replace("berth-sandbox-unlisted", "berth-sandbox"))
    log = evaluate()
    assert log.error is None, log.error.message
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert client.sandboxes({"berth.inspect": "true"}) == []


@pytest.mark.parametrize(
    ("services", "cause"),
    [
        ("{default: {build: .}}", "does not build"),
        ("{a: {image: a}, b: {image: b}}", "one service"),
        ("{a: {image: a, privileged: true, command: serve}}", "'command', 'privileged'"),
        ("{a: {image: a, mem_limit: much}}", "not a size"),
    ],
)
def test_what_berth_cannot_apply_is_refused(tmp_path, services, cause):
    (tmp_path / "compose.yaml").write_text(f"services: {services}")
    with pytest.raises(ValueError, match=cause):
        read(str(tmp_path / "compose.yaml"))
