"""Keys whose sandboxes are stopped."""

from __future__ import annotations

import sqlite3
import uuid
from collections.abc import Sequence
from contextlib import closing

from berth_sandbox import Client

from ..sampling import in_parallel
from ..service import Service

# Columns are named, so that one which is added with a default changes nothing here.
_COPIED = "version, tenant, state, cause, changed_at, awake, memory, millicpus, labels, details"
_COPY = f"INSERT INTO sandboxes (id, unit, key, {_COPIED}) SELECT :id, :id, :key, {_COPIED} FROM sandboxes WHERE key = :model"


def make_for_real(service: Service, client: Client, keys: Sequence[str]) -> None:
    in_parallel(lambda key: client.sandbox(key).stop(), keys, 8)
    # The memory that they have freed would otherwise hide what the live ones take.
    service.stop()
    service.start()


def write_as_rows(service: Service, client: Client, keys: Sequence[str]) -> None:
    """Makes the first for real, and copies its row for the others while the service is stopped."""
    client.sandbox(keys[0]).stop()
    service.stop()
    with closing(sqlite3.connect(service.data / "berth.db")) as database, database:
        database.executemany(
            _COPY, ({"id": uuid.uuid4().hex, "key": key, "model": keys[0]} for key in keys[1:])
        )
    service.start()
