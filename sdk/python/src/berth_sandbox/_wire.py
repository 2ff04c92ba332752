"""Converts between protobuf messages and this package's types."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from . import types

T = TypeVar("T")
Seconds = float | timedelta

_RENAMED = {"Sandbox": "SandboxInfo", "Process": "ProcessInfo"}


def new_id() -> str:
    return os.urandom(16).hex()


def check_options(options: Mapping[str, object], kind: Any) -> None:
    """Raises for an unknown keyword, so that a misspelt one is not ignored."""
    if unknown := options.keys() - kind.__optional_keys__:
        raise TypeError(f"unknown arguments {sorted(unknown)}; choose from {sorted(kind.__optional_keys__)}")


def allow_list(hosts: Iterable[str] | None) -> dict[str, list[str]] | None:
    if isinstance(hosts, str):
        raise TypeError(f"give a list of hosts, such as [{hosts!r}]")
    return None if hosts is None else {"hosts": list(hosts)}


def duration(time: Seconds | None) -> Duration | None:
    if time is None:
        return None
    seconds = time.total_seconds() if isinstance(time, timedelta) else time
    wire = Duration()
    wire.FromNanoseconds(round(min(seconds, 1e10) * 1e9))
    return wire


def timestamp(time: datetime | None) -> Timestamp | None:
    """Converts a time. One without a zone is local, as elsewhere in Python."""
    if time is None:
        return None
    wire = Timestamp()
    wire.FromDatetime(time.astimezone(timezone.utc))
    return wire


def convert(kind: type[T], message: Any) -> T:
    """Fills each field of the dataclass `kind` from the message's field of that name."""
    readers = _readers(kind, message.DESCRIPTOR)  # type: ignore[arg-type]
    return kind(**{name: read(message) for name, read in readers})


def enum_names(enum: Any) -> dict[int, str | None]:
    """Maps each number to a short name, as END_KIND_TIMED_OUT to "timed_out", and 0 to None."""
    prefix = re.sub(r"\B([A-Z])", r"_\1", enum.name)
    return {
        value.number: value.name[len(prefix) + 1 :].lower() if value.number else None for value in enum.values
    }


@functools.cache
def _readers(kind: Any, descriptor: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    return [
        (own.name, _reader(descriptor.fields_by_name[own.name], str(own.type)))
        for own in dataclasses.fields(kind)
    ]


def _reader(field: Any, annotation: str) -> Callable[[Any], Any]:
    name = field.name
    if annotation.startswith("dict") and not field.message_type:
        return lambda message: json.loads(getattr(message, name) or "{}")
    if annotation.startswith("dict"):
        return lambda message: dict(getattr(message, name))
    if field.message_type and field.message_type.name == "AllowList":
        return lambda message: list(getattr(message, name).hosts) if message.HasField(name) else None
    value = _converter(field)
    if annotation.startswith("list"):
        return lambda message: [value(item) for item in getattr(message, name)]
    if field.has_presence and annotation.endswith("None"):
        return lambda message: value(getattr(message, name)) if message.HasField(name) else None
    return lambda message: value(getattr(message, name))


def _converter(field: Any) -> Callable[[Any], Any]:
    if field.enum_type:
        names = enum_names(field.enum_type)
        return lambda number: names.get(number, "unknown")
    match field.message_type and field.message_type.name:
        case None:
            return lambda value: value
        case "Timestamp":
            return _datetime
        case "Duration":
            return lambda value: value.ToTimedelta()
        case name:
            return functools.partial(convert, getattr(types, _RENAMED.get(name, name)))


def _datetime(time: Timestamp) -> datetime | None:
    # A sandbox can give a file any time at all.
    try:
        return datetime.fromtimestamp(time.seconds + time.nanos / 1e9, timezone.utc)
    except (ValueError, OverflowError, OSError):
        return None
