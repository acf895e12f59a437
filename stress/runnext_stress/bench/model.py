"""What a benchmark is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import runnext
from runnext_stress.bench.timing import Way


@dataclass(frozen=True)
class Case:
    tasks: int
    contenders: dict[str, Sequence[Way]]  # one is "runnext"
    check: Callable[[Any], bool]
    prepare: Callable[[], object] = object  # before each run, outside the timing
    note: str = ""  # shown with the result
    # For the scaling benchmarks: runnext's way on another executor, and the work on none.
    way_on: Callable[[runnext.Executor], Way] | None = None
    serial: Way | None = None


@dataclass(frozen=True)
class Setup:
    workers: int
    scale: float
    device: str = "cpu"

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


Builder: TypeAlias = Callable[[Setup], AbstractContextManager[Case]]


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


class Reading(NamedTuple):
    unit: str
    values: dict[str, float]
    curves: Mapping[str, Any] | None = None
