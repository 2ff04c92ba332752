"""pydantic-ai's own suite for workspace backends, through its E2B backend."""

import e2b
import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend

pytestmark = pytest.mark.usefixtures("e2b_variables")


class TestWorkspaceBackend(WorkspaceBackendSuite):
    # pytest-asyncio runs these tests, and anyio's plug-in must not run their fixtures in a second event loop.
    pytestmark = pytest.mark.asyncio

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox_id(cls, client, e2b_variables):
        yield e2b.Sandbox.create(timeout=3600).sandbox_id
        for info in client.sandboxes():
            if info.key.startswith("e2b-"):
                client.get(info.key).destroy()

    @pytest.fixture
    async def backend(self, sandbox_id):
        return E2BSandboxBackend(sandbox=await e2b.AsyncSandbox.connect(sandbox_id))

    @pytest.fixture
    def fresh_backend(self, sandbox_id):
        return E2BSandboxBackend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await e2b.AsyncSandbox.kill(backend.ref.id)

        return destroy
