"""The sandbox provider that `dcode --sandbox berth` loads."""

from __future__ import annotations

import functools
from contextlib import suppress
from datetime import timedelta
from typing import Any

from deepagents_code.integrations.sandbox_provider import SandboxProvider, SandboxProviderMetadata

from ._sync import Client, Sandbox
from ._wire import new_id
from .deepagents import BerthSandbox
from .errors import SandboxNotFoundError

# A session deletes its own sandbox when it ends, so this only matters after a crash.
_ABANDON_AFTER = timedelta(days=7)


class _Keyed(BerthSandbox):
    """A backend whose id is its sandbox's key, since that is what `--sandbox-id` takes."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._id = sandbox.key


class BerthProvider(SandboxProvider):
    """Gives a session a new sandbox, or with `--sandbox-id KEY` the lasting sandbox of that key."""

    @property
    def metadata(self) -> SandboxProviderMetadata:
        return SandboxProviderMetadata(name="berth", working_dir="/workspace")

    @functools.cached_property
    def _client(self) -> Client:
        return Client()

    def get_or_create(self, *, sandbox_id: str | None = None, **options: Any) -> BerthSandbox:
        """`options` are those of `Client.sandbox`, such as `template`."""
        if sandbox_id is None:
            sandbox_id = f"dcode-{new_id()}"
            options.setdefault("abandon_after", _ABANDON_AFTER)
        return _Keyed(self._client.sandbox(sandbox_id, **options))

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        with suppress(SandboxNotFoundError):
            self._client.get(sandbox_id).destroy()
