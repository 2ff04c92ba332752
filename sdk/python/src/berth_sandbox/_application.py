"""The calls with which an application manages its users in an agent service: memory, audit records and cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import aclosing
from datetime import datetime

from ._connection import Connection
from ._proto import agents_pb2 as pb
from ._wire import convert, timestamp
from .types import AgentAuditRecord, Budget, BudgetStatus, MemoryFile, MemoryMatches, Spending

_FILES_AT_ONCE = 500
_BYTES_AT_ONCE = 8 << 20


class ApplicationCalls:
    _connection: Connection

    async def list_memory(self, user: str) -> list[MemoryFile]:
        """Lists the files of a user's memory."""
        pages = self._connection.pages("ListMemory", pb.ListMemoryRequest(user=user), "files")
        return [convert(MemoryFile, file) async for file in pages]

    async def read_memory(self, user: str, path: str) -> bytes:
        """Returns one file of a user's memory."""
        return bytes(
            (await self._connection.call("ReadMemory", pb.ReadMemoryRequest(user=user, path=path))).content
        )

    async def write_memory(self, user: str, files: Mapping[str, str | bytes]) -> None:
        """Makes or replaces files of a user's memory, by paths such as "/memories/notes.md"."""
        batch: dict[str, bytes] = {}
        size = 0
        for number, (path, content) in enumerate(files.items(), 1):
            batch[path] = content.encode() if isinstance(content, str) else content
            size += len(batch[path])
            if number == len(files) or len(batch) == _FILES_AT_ONCE or size >= _BYTES_AT_ONCE:
                await self._connection.call("WriteMemory", pb.WriteMemoryRequest(user=user, files=batch))
                batch, size = {}, 0

    async def delete_memory(self, user: str, path: str) -> None:
        """Removes a file or a folder of a user's memory. The path "/" means all of it."""
        await self._connection.call("DeleteMemory", pb.DeleteMemoryRequest(user=user, path=path))

    async def search_memory(self, user: str, query: str, *, limit: int = 5) -> MemoryMatches:
        """Returns the files of a user's memory that are closest in meaning to `query`."""
        request = pb.SearchMemoryRequest(user=user, query=query, limit=limit)
        return convert(MemoryMatches, await self._connection.call("SearchMemory", request))

    async def audit(self, user: str = "", *, thread: str = "", limit: int = 1000) -> list[AgentAuditRecord]:
        """Returns decisions and calls of business tools, newest first."""
        request = pb.ListAgentAuditRequest(user=user, thread_id=thread)
        found: list[AgentAuditRecord] = []
        async with aclosing(self._connection.pages("ListAgentAudit", request, "records")) as records:
            async for record in records:
                if len(found) >= limit:
                    break
                found.append(convert(AgentAuditRecord, record))
        return found

    async def spending(
        self, user: str = "", *, since: datetime | None = None, until: datetime | None = None
    ) -> list[Spending]:
        """Returns tokens and their cost by user and model. It counts whole days of UTC, by default this month's."""
        request = pb.GetSpendingRequest(user=user, since=timestamp(since), until=timestamp(until))
        return [
            convert(Spending, row) async for row in self._connection.pages("GetSpending", request, "rows")
        ]

    async def budget(self, user: str = "") -> BudgetStatus:
        """Returns the budget of a user, or else of the tenant, and how much of it is used."""
        request = pb.GetSpendingRequest(user=user, page_size=1)
        return convert(BudgetStatus, await self._connection.call("GetSpending", request))

    async def set_budget(self, user: str, budget: Budget | None) -> None:
        """Replaces the config's budget for a user or, with an empty name, for the tenant. None restores it."""
        wire = None if budget is None else pb.Budget(**dataclasses.asdict(budget))
        await self._connection.call("SetBudget", pb.SetBudgetRequest(user=user, budget=wire))
