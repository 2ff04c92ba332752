"""LangChain's standard suite. Seven of its tests expect what Deep Agents 0.7.32 no longer does."""

import pytest
from berth_sandbox.deepagents import BerthSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


def outdated(name, reason):
    def test(self, sandbox_backend, sandbox_test_root):
        getattr(SandboxIntegrationTests, name)(self, sandbox_backend, sandbox_test_root)

    return pytest.mark.xfail(reason=f"in Deep Agents 0.7.32 {reason}", strict=True, raises=AssertionError)(
        test
    )


class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, client):
        with client.throwaway() as sandbox:
            yield BerthSandbox(sandbox)

    test_write_existing_file_fails = outdated("test_write_existing_file_fails", "write overwrites")
    test_glob = outdated("test_glob", "glob gives absolute paths")
    test_glob_basic_pattern = outdated("test_glob_basic_pattern", "glob gives absolute paths")
    test_glob_hidden_files_explicitly = outdated(
        "test_glob_hidden_files_explicitly", "glob gives absolute paths"
    )
    test_glob_with_character_class = outdated("test_glob_with_character_class", "glob gives absolute paths")
    test_glob_with_question_mark = outdated("test_glob_with_question_mark", "glob gives absolute paths")
    test_glob_with_directories = outdated("test_glob_with_directories", "glob gives only files")

    def test_write_existing_file_overwrites(self, sandbox_backend, sandbox_test_root):
        path = f"{sandbox_test_root}/f"
        assert [sandbox_backend.write(path, text).error for text in ("first", "second")] == [None, None]
        assert sandbox_backend.read(path).file_data["content"] == "second"

    @pytest.mark.parametrize(
        ("pattern", "found", "others"),
        [
            pytest.param("*.py", ["x.py"], ["y.txt"], id="glob"),
            pytest.param("*.txt", ["a.txt", "b.txt"], ["c.py"], id="basic_pattern"),
            pytest.param(".*", [".one", ".two"], ["visible"], id="hidden_files_explicitly"),
            pytest.param("f[1-2].txt", ["f1.txt", "f2.txt"], ["f3.txt", "fA.txt"], id="character_class"),
            pytest.param("f?.txt", ["f1.txt", "f2.txt"], ["f10.txt"], id="question_mark"),
            pytest.param("*", ["d/inner", "f"], [], id="directories"),
        ],
    )
    def test_glob_gives_absolute_paths_of_files(
        self, sandbox_backend, sandbox_test_root, pattern, found, others
    ):
        for name in found + others:
            sandbox_backend.write(f"{sandbox_test_root}/{name}", "")
        matches = sandbox_backend.glob(pattern, sandbox_test_root).matches
        assert matches == [{"path": f"{sandbox_test_root}/{name}", "is_dir": False} for name in found]
