import filecmp
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

SDK = ROOT / "sdk/python"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_generated_code_matches_the_proto(tmp_path):
    run(sys.executable, SDK / "generate.py", tmp_path)
    compared = filecmp.dircmp(tmp_path, SDK / "src/berth_sandbox/_proto")
    assert compared.diff_files + compared.left_only + compared.right_only == [], "run sdk/python/generate.py"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs_in_a_new_environment(service, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, SDK)
        requirement = str(next(tmp_path.glob("*.whl")))
    else:
        # A repository of the files as they are, committed or not.
        repository = tmp_path / "repository"
        shutil.copytree(
            SDK, repository / "sdk/python", symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
        shutil.copy(ROOT / "LICENSE", repository)
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *step.split(), cwd=repository)
        requirement = f"git+file://{repository}#subdirectory=sdk/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", requirement)
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    assert run(python, "-c", example, cwd=tmp_path, env=service.env) == "42\n\n"
