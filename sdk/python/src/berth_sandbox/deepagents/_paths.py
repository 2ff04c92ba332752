"""Finds the file that a model means.

Deep Agents puts a slash before every relative path, so "sum.py" arrives as "/sum.py". A path that leads nowhere
from the sandbox's root is therefore taken from its working folder, which is where commands look for it.
"""

from __future__ import annotations

from .._sandbox import AsyncSandbox
from ..errors import FileError, FileMissingError, FilePermissionError

# Every sandbox has these, so a path below one needs no look.
_ALWAYS_THERE = ("", "workspace", "tmp", "home", "large_tool_results", "conversation_history")


def _top(path: str) -> str:
    return path.lstrip("/").partition("/")[0]


async def _exists(sandbox: AsyncSandbox, path: str) -> bool:
    try:
        await sandbox.stat(path)
    except FileError as error:
        return not isinstance(error, FileMissingError)
    return True


async def locate(sandbox: AsyncSandbox, path: str) -> str:
    """Returns the path as it is, or relative to the working folder if it makes sense only there."""
    if not path.startswith("/") or _top(path) in _ALWAYS_THERE:
        return path
    if _top(path) != "." and await _exists(sandbox, path):
        return path
    return f".{path}" if await _exists(sandbox, f"./{_top(path)}") else path


async def write(sandbox: AsyncSandbox, path: str, content: str) -> str:
    """Writes a file, and returns where it went."""
    target = await locate(sandbox, path)
    is_new_at_top = (
        target.startswith("/")
        and _top(path) not in _ALWAYS_THERE
        and not await _exists(sandbox, f"/{_top(path)}")
    )
    if is_new_at_top and "/" not in path.strip("/"):
        target = f".{path}"
    try:
        await sandbox.write(target, content)
    except FilePermissionError:
        # Only root can make a new folder at the top, so for anyone else the path was a relative one.
        if not is_new_at_top or target != path:
            raise
        target = f".{path}"
        await sandbox.write(target, content)
    return path if target == path else (await sandbox.stat(target)).path
