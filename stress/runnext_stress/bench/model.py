"""What a benchmark is, what it is given, and what it gives back."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import runnext
from runnext_devices.sync.platform import SYSTEM
from runnext_stress.bench.timing import Way
from runnext_stress.interpreter import same_python

_MOST_TURNS = 5


@dataclass(frozen=True)
class Setup:
    """The options of a run."""

    workers: int
    scale: float
    device: str = "cpu"
    max_iters: int = 15
    max_time: float = 5

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def turns(self) -> Iterator[None]:
        """For repeating a measurement a few times within the limits, and at least once."""
        deadline = time.perf_counter() + self.max_time
        for _ in range(min(self.max_iters, _MOST_TURNS)):
            yield
            if time.perf_counter() >= deadline:
                return


@dataclass(frozen=True)
class Case:
    """A job that is ready to be timed on each contender."""

    tasks: int
    # One is "runnext". Its variants have names that begin so, and all the others are peers.
    contenders: dict[str, Sequence[Way]]
    check: Callable[[Any], bool]  # whether a way's answer is right
    prepare: Callable[[], object] = object  # before each run, outside the timing
    task: str = "task"  # what `tasks` counts
    note: str = ""  # shown with the result
    entrants: tuple[str, ...] = ("runnext",)  # the variants that are meant to beat the peers
    elements: int | None = None  # of each op, where a chart needs that
    # For the scaling benchmarks: runnext's way on another executor, and the work on none.
    way_on: Callable[[runnext.Executor], Way] | None = None
    serial: Way | None = None


class Reading(NamedTuple):
    """The result of a benchmark that measures something other than the time of one job."""

    unit: str
    values: dict[str, float]
    # For each part that has peers ("" is the whole), each peer's cost over runnext's.
    ratios: dict[str, dict[str, float]] | None = None
    curves: Mapping[str, Any] | None = None

    @staticmethod
    def of_costs(unit: str, costs: dict[str, float]) -> "Reading":
        """By contender, of which the lowest is the best."""
        ours = costs.get("runnext", math.inf)
        ratios = {who: cost / ours for who, cost in costs.items() if is_peer(who) and ours > 0}
        return Reading(unit, costs, {"": ratios} if ratios else None)


Builder: TypeAlias = Callable[[Setup], AbstractContextManager[Case]]


@dataclass(frozen=True)
class Benchmark:
    name: str
    work: Builder | Callable[[Setup], Reading]
    needs: tuple[str, ...] = ()  # the packages without which it is left out
    peers: tuple[str, ...] = ()  # the packages that take part if they are installed
    group: str = ""  # those of one group have a geometric mean
    keeps_blas_threads: bool = False  # or else BLAS has one thread
    warms_jit: bool = False


@dataclass(frozen=True)
class ArrayBenchmark(Benchmark):
    """Of array code, which is timed once it is hot, against NumPy with all its BLAS threads."""

    keeps_blas_threads: bool = True
    warms_jit: bool = True


def is_peer(contender: str) -> bool:
    return not contender.startswith("runnext")


def command_to_run(module: str, *arguments: str) -> list[str]:
    """The report says whether there is a GIL, so no peer's import may turn it on in the child."""
    return [*same_python(), f"-Xgil={SYSTEM.has_gil:d}", "-m", module, *arguments]


def is_installed(package: str) -> bool:
    return find_spec(package) is not None
