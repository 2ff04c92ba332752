"""Backends for LangChain's Deep Agents. They need `berth-sandbox[deepagents]`."""

try:
    from ._backend import BerthSandbox
    from ._per_user import MissingUserError, PerUserSandbox
except ModuleNotFoundError as missing:
    if missing.name != "deepagents":
        raise
    raise ImportError("Deep Agents is not installed; run: pip install 'berth-sandbox[deepagents]'") from None

__all__ = ["BerthSandbox", "MissingUserError", "PerUserSandbox"]
