"""The provider, as deepagents-code loads it. scripts/test-frameworks runs this."""

import pytest
from deepagents_code.integrations.sandbox_factory import create_sandbox, get_default_working_dir

pytestmark = pytest.mark.usefixtures("berth_variables")


def test_a_session_has_a_sandbox_of_its_own(client):
    with create_sandbox("berth") as backend:
        assert backend.execute("pwd").output == get_default_working_dir("berth") + "\n"
        path = "/workspace/a.py"
        assert backend.write(path, "print(6 * 9)\n").error is None
        assert backend.edit(path, "9", "7").occurrences == 1
        assert backend.read(path).file_data["content"].strip() == "print(6 * 7)"
        assert [entry["path"] for entry in backend.ls("/workspace").entries] == [path]
        assert [entry["path"] for entry in backend.glob("*.py", "/workspace").matches] == [path]
        assert [match["line"] for match in backend.grep("6 * 7", "/workspace").matches] == [1]
        assert backend.execute("python a.py").output == "42\n"
        assert [info.key for info in client.sandboxes()] == [backend.id]
    assert client.sandboxes() == []


def test_the_sandbox_of_a_key_lasts(client):
    with create_sandbox("berth", sandbox_id="ada", params={"template": "busybox"}) as backend:
        backend.write("/workspace/kept", "text")
    kept = client.get("ada")
    assert (kept.info().template, kept.download("kept")) == ("busybox", b"text")
    kept.destroy()
