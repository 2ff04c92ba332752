"""Remembers which sandbox each conversation works in, so that its model can be told when that one is gone."""

from __future__ import annotations

import hashlib
import json
import threading
from collections import OrderedDict
from dataclasses import asdict, dataclass

from langchain_core.runnables import RunnableConfig
from langgraph.runtime import get_runtime
from langgraph.store.base import BaseStore

_STORE_NAMESPACE = ("berth_sandbox", "conversations")
_MAX_RECORDS_IN_MEMORY = 50_000


@dataclass(frozen=True)
class Record:
    """What is remembered about one conversation."""

    sandbox_id: str = ""
    """The sandbox that it works in. This is empty before its first tool call, and after a loss."""
    lost_at_step: str = ""
    """The step of the graph in which its sandbox was found to be gone."""


# These serve agents that have no store. They belong to the process, since a server may make a backend for
# each request.
_records: OrderedDict[str, Record] = OrderedDict()
_records_lock = threading.Lock()


@dataclass(frozen=True)
class Conversation:
    """The conversation that the current tool call belongs to."""

    step: str
    """Identifies the current step of the graph. The tool calls of one reply of the model share a step."""
    _key: str
    _store: BaseStore | None
    _is_blocking: bool

    @classmethod
    def of_tool_call(cls, config: RunnableConfig, user: str, *, is_blocking: bool) -> Conversation | None:
        """Returns None outside a tool call, as when middleware loads skills, since the model sees no result."""
        if config.get("metadata", {}).get("langgraph_node") != "tools":
            return None
        runtime = get_runtime()
        conversation_id = _conversation_id(config)
        if conversation_id is None or runtime.execution_info is None:
            return None
        # The key is a hash, so that the store keeps no name of a user who is later erased.
        key = hashlib.sha256(json.dumps([conversation_id, user]).encode()).hexdigest()
        return cls(runtime.execution_info.checkpoint_id, key, runtime.store, is_blocking)

    async def load(self) -> Record:
        if self._store is None:
            return _load_from_memory(self._key)
        if self._is_blocking:
            item = self._store.get(_STORE_NAMESPACE, self._key)
        else:
            item = await self._store.aget(_STORE_NAMESPACE, self._key)
        if item is None:
            return Record()
        return Record(item.value["sandbox_id"], item.value["lost_at_step"])

    async def save(self, record: Record) -> None:
        if self._store is None:
            _save_in_memory(self._key, record)
        elif self._is_blocking:
            self._store.put(_STORE_NAMESPACE, self._key, asdict(record), index=False)
        else:
            await self._store.aput(_STORE_NAMESPACE, self._key, asdict(record), index=False)


def _conversation_id(config: RunnableConfig) -> str | None:
    """Returns the id of the thread or, in a run that has no thread, the id of the first message."""
    configurable = config.get("configurable", {})
    thread_id = configurable.get("thread_id")
    if thread_id is not None:
        return str(thread_id)
    # LangGraph has no public way for a backend to read the state. Deep Agents' own StateBackend uses this one.
    read_state = configurable.get("__pregel_read")
    messages = read_state("messages") if read_state else None
    return getattr(messages[0], "id", None) if messages else None


def _load_from_memory(key: str) -> Record:
    with _records_lock:
        if key not in _records:
            return Record()
        _records.move_to_end(key)
        return _records[key]


def _save_in_memory(key: str, record: Record) -> None:
    with _records_lock:
        _records[key] = record
        if len(_records) > _MAX_RECORDS_IN_MEMORY:
            _records.popitem(last=False)
