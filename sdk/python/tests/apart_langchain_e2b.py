"""LangChain's standard suite through langchain-e2b. scripts/test-frameworks runs it."""

import e2b
import pytest
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, e2b_variables):
        with e2b.Sandbox.create(timeout=3600) as box:
            yield E2BSandbox(sandbox=box)
