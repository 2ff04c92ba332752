"""The wheel that carries `berth`: its tag, and how a client that was installed from it starts the service."""

import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from berth_sandbox._local import ensure_service
from conftest import BERTH, ROOT, remove_instance, until

SDK = ROOT / "sdk/python"
platform_tag = runpy.run_path(str(SDK / "platform_wheel.py"))["platform_tag"]

X86_64 = "  Machine:   Advanced Micro Devices X86-64\n"
LIST_SANDBOXES = "from berth_sandbox import Client; print(Client().sandboxes())"
LIST_SANDBOXES_ASYNC = """
import asyncio
from berth_sandbox import AsyncClient

async def main():
    async with AsyncClient() as client:
        print(await client.sandboxes())

asyncio.run(main())
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments)


@pytest.fixture(scope="module")
def pure_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    pip("wheel", "--no-deps", "--wheel-dir", folder, SDK)
    yield next(folder.glob("*.whl"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def platform_wheel(pure_wheel):
    return run(sys.executable, SDK / "platform_wheel.py", pure_wheel, BERTH)


def install(wheel, folder):
    """Installs the wheel in a new environment, which borrows its dependencies from that of the tests."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip("--python", folder / "bin/python", "install", "--no-deps", "--ignore-installed", wheel)
    site_packages = next(folder.glob("lib/python*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def environment(platform_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    install(platform_wheel, folder)
    yield folder
    shutil.rmtree(folder)


class User:
    """Someone with a data folder and a config of their own, and with no `berth` on PATH."""

    def __init__(self, folder):
        self.instance = f"test-{uuid.uuid4().hex}"
        self.data = folder / "data"
        self.config = folder / "berth.toml"
        self.configure("")
        self.env = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
        self.env.update(PATH="/nonexistent", BERTH_DATA_DIR=str(self.data), BERTH_CONFIG=str(self.config))

    def configure(self, settings):
        self.config.write_text(f'instance = "{self.instance}"\nlisten = "127.0.0.1:0"\n{settings}')

    def python(self, environment, program, **variables):
        command = [environment / "bin/python", "-c", program]
        env = {**self.env, **variables}
        return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=False)

    def service_pid(self):
        return int((self.data / "lock").read_text())

    def kill_service(self):
        # There is no lock file if no service was started, and no command line once the service has ended.
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = self.service_pid()
            command_line = Path(f"/proc/{pid}/cmdline")
            if str(self.data) in command_line.read_text():
                os.kill(pid, signal.SIGKILL)
                until(lambda: not command_line.read_text())

    def close(self):
        self.kill_service()
        remove_instance(self.instance)


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    yield user
    user.close()


@pytest.mark.parametrize(
    ("description", "tag"),
    [
        (X86_64 + "Name: GLIBC_2.9\nName: GLIBC_2.34\nName: GLIBC_2.2.5", "manylinux_2_34_x86_64"),
        (X86_64 + "Name: GLIBC_2.34\nName: GLIBC_ABI_DT_RELR", "manylinux_2_36_x86_64"),
        (X86_64 + "Name: GLIBC_2.3\nName: GCC_4.2.0", "manylinux_2_17_x86_64"),
        ("Machine: AArch64\nShared library: [libc.so.6]\nName: GLIBC_2.39", "manylinux_2_39_aarch64"),
    ],
)
def test_the_tag_names_the_newest_glibc_that_the_binary_needs(description, tag):
    assert platform_tag(description) == tag


def test_a_binary_that_needs_another_library_gets_no_tag():
    with pytest.raises(SystemExit, match="needs libssl.so.3"):
        platform_tag(X86_64 + "Shared library: [libssl.so.3]")


def test_berth_is_on_the_environments_bin_path(environment):
    assert run(environment / "bin/berth", "--version") == run(BERTH, "--version")


@pytest.mark.parametrize("program", [LIST_SANDBOXES, LIST_SANDBOXES_ASYNC], ids=["sync", "async"])
def test_the_first_client_starts_the_service_and_the_next_finds_it(environment, user, program):
    first = user.python(environment, program)
    assert first.stdout == "[]\n", first.stderr
    assert "started a local service" in first.stderr
    pid = user.service_pid()

    second = user.python(environment, program)
    assert second.stdout == "[]\n", second.stderr
    assert second.stderr == ""
    assert user.service_pid() == pid


def test_a_service_that_was_killed_is_started_again(environment, user):
    user.python(environment, LIST_SANDBOXES)
    user.kill_service()
    assert (user.data / "url").exists()

    done = user.python(environment, LIST_SANDBOXES)
    assert done.stdout == "[]\n", done.stderr
    assert "started a local service" in done.stderr


def test_a_failure_to_start_is_raised_with_its_cause(environment, user):
    user.configure("no_such_key = 1")
    raised = user.python(environment, LIST_SANDBOXES).stderr.partition("errors.UnavailableError: ")[2]
    assert raised.startswith("the local service did not start")
    assert "no_such_key" in raised


def test_a_wrong_token_is_reported_as_one(environment, user):
    assert "UnauthenticatedError" in user.python(environment, LIST_SANDBOXES, BERTH_TOKEN="wrong").stderr


def test_nothing_is_started_for_a_url_or_for_the_agent_client(environment, user, service):
    with_variable = user.python(environment, LIST_SANDBOXES, BERTH_URL=service.url, BERTH_TOKEN=service.token)
    assert with_variable.returncode == 0, with_variable.stderr
    program = f"from berth_sandbox import Client; Client({service.url!r}, {service.token!r}).sandboxes()"
    with_argument = user.python(environment, program)
    assert with_argument.returncode == 0, with_argument.stderr
    agent_client = user.python(environment, "from berth_sandbox import AgentClient; AgentClient()")
    assert "no token was given" in agent_client.stderr
    assert not user.data.exists()


def test_the_pure_wheel_starts_nothing(pure_wheel, user, tmp_path):
    install(pure_wheel, tmp_path / "pure")
    done = user.python(tmp_path / "pure", LIST_SANDBOXES, PATH=str(BERTH.parent))
    assert "no token was given" in done.stderr
    assert not user.data.exists()


def test_the_binary_is_found_after_an_install_into_a_plain_folder(platform_wheel, user, tmp_path):
    folder = tmp_path / "packages"
    pip("install", "--no-deps", "--target", folder, platform_wheel)
    done = user.python(Path(sys.prefix), LIST_SANDBOXES, PYTHONPATH=str(folder))
    shutil.rmtree(folder)
    assert done.stdout == "[]\n", done.stderr


@pytest.fixture
def missing_image_problem(environment, user):
    """What the real service says of a template whose image is missing."""
    user.configure('[templates.default]\nimage = "berth-test-no-such-image"')
    program = "from berth_sandbox import Client; print(Client().templates()[0].problem)"
    done = user.python(environment, program)
    assert "not on the Docker engine" in done.stdout, done.stderr
    assert "being built" not in done.stderr, "only the default image can be built"
    return done.stdout


def start_with_scripted_binary(tmp_path, problem, build):
    """Other tests use the real default image, so here a script stands in for a `berth` that lacks it."""
    templates = json.dumps([{"name": "default", "image": "berth-sandbox", "problem": problem}])
    binary = tmp_path / "berth"
    binary.write_text(
        f"""#!/bin/sh
        case $* in
        "templates --json") printf %s {shlex.quote(templates)} ;;
        "image build --if-missing") {build} ;;
        esac"""
    )
    binary.chmod(0o755)
    ensure_service(binary, {})


def test_a_missing_default_image_is_built_with_progress(missing_image_problem, tmp_path, capsys):
    start_with_scripted_binary(tmp_path, missing_image_problem, "echo Building berth-sandbox >&2")
    assert capsys.readouterr().err.endswith("once\nBuilding berth-sandbox\n")


def test_a_failed_build_shows_its_cause_and_the_remedy(missing_image_problem, tmp_path, capsys):
    start_with_scripted_binary(tmp_path, missing_image_problem, "echo berth: no registry >&2; exit 1")
    said = capsys.readouterr().err
    assert "no registry" in said
    assert f"run `{tmp_path}/berth image build`" in said


@pytest.mark.parametrize("problem", [None, "cannot reach Docker"])
def test_an_image_that_is_not_known_to_be_missing_is_left_alone(problem, tmp_path, capsys):
    start_with_scripted_binary(tmp_path, problem, "echo Building >&2")
    assert capsys.readouterr().err == ""
