"""The command line. As a program it prints the chosen parts, so that a mistake is met before the build."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

IMAGE = os.environ.get("BERTH_BENCH_IMAGE", "berth-sandbox")
PARTS = ("speed", "programs", "harness", "scale", "overload", "growth", "copies", "interpreter", "memory")
PEERS = (
    "local",
    "docker-exec",
    "swe-rex",
    "llm-sandbox",
    "berth",
    "berth-sudo",
    "docker-exec-gvisor",
    "berth-gvisor",
)
SPEED_ROWS = (
    *("warm", "cold", "true", "script", "write", "read", "edit"),
    *("grep", "glob", "upload", "download", "fleet", "memory"),
)
GROWTH_ROWS = ("search", "text", "transfer", "output", "thread", "huge", "commands")
COPIES_ROWS = ("shared", "chunks")


@dataclass(frozen=True)
class Options:
    parts: Sequence[str]
    quick: bool
    peers: Sequence[str]
    rows: Sequence[str]
    seconds: float
    real_keys: bool
    binary: Path
    folder: Path
    """Holds the scratch folders. It is beside the build, since /tmp may be memory."""

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def chosen(self, rows: Sequence[str]) -> list[str]:
        """A filter that names none of a part's rows leaves that part whole."""
        return [row for row in rows if row in self.rows] or list(rows)


def _one_of(known: Sequence[str]) -> Callable[[str], str]:
    def parse(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"there is no {name!r}; choose from {', '.join(known)}")
        return name

    return parse


def _some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    return lambda text: [*map(_one_of(known), text.split(","))]


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures Berth against its targets. BERTH_BINARY names a binary in place of a release build.",
    )
    add = parser.add_argument
    add("parts", nargs="*", type=_one_of(PARTS), metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    add("--quick", action="store_true", help="shrink every size, to see that the programs work")
    add("--only", type=_some_of(PEERS), default=PEERS, metavar="PEER,...", help=f"speed: {', '.join(PEERS)}")
    add(
        "--rows",
        type=_some_of(SPEED_ROWS + GROWTH_ROWS + COPIES_ROWS),
        default=(),
        metavar="ROW,...",
        help=f"speed: {', '.join(SPEED_ROWS)}; growth: {', '.join(GROWTH_ROWS)}; copies: shared, chunks",
    )
    add("--seconds", type=float, help="how long each latency is sampled: 2 by default")
    add("--second-engine", action="store_true", help="use an engine of its own, with overlay2 and gVisor")
    add("--real-keys", action="store_true", help="scale: make and stop a sandbox for every known key")
    args = parser.parse_args()
    target = Path(os.environ.get("CARGO_TARGET_DIR", "target")).resolve()
    return Options(
        parts=list(dict.fromkeys(args.parts or PARTS)),
        quick=args.quick,
        peers=args.only,
        rows=args.rows,
        seconds=args.seconds or (0.2 if args.quick else 2),
        real_keys=args.real_keys,
        binary=Path(os.environ.get("BERTH_BINARY") or target / "release/berth").resolve(),
        folder=target / "bench",
    )


if __name__ == "__main__":
    print(*parse().parts)
