"""The sandbox type "berth" of Inspect: `Task(..., sandbox="berth")`, or `inspect eval --sandbox berth`."""

from ._config import BerthConfig
from ._environment import BerthEnvironment

__all__ = ["BerthConfig", "BerthEnvironment"]
