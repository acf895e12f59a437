"""What the rounds add up to, and the verdict on the whole run."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from runnext.core.lowlevel import usable_cpus
from runnext_stress import inventory
from runnext_stress.stress import memory, saved
from runnext_stress.stress.rounds import MECHANISMS, Result
from runnext_stress.stress.settings import DEFAULT_RUNS, DEFAULT_SIZE, Mode, Round

_FAULT_NAMES = {"device": "device faults", "memory": "evictions"}


class Totals(ABC):
    def __init__(self) -> None:
        self.rounds = 0
        self.tasks = 0
        self.failures: list[dict[str, Any]] = []
        self.problems: list[str] = []  # of the run as a whole
        self.was_interrupted = False
        self._began = time.monotonic()

    @property
    def engine_nodes(self) -> int:
        return 0

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def verdict(self) -> str:
        if self.failures or self.problems:
            return "failed"
        return "interrupted" if self.was_interrupted else "passed"

    def as_data(self) -> dict[str, Any]:
        return {
            "version": saved.FORMAT_VERSION,
            **inventory.environment(),
            "verdict": self.verdict(),
            "interrupted": self.was_interrupted,
            "seconds": round(self.seconds(), 3),
            **self._own_data(),
            "problems": self.problems,
            "failures": self.failures,
        }

    @abstractmethod
    def status(self) -> str:
        """The counts so far, on one line."""

    @abstractmethod
    def summary(self) -> Iterator[str]:
        """The lines between the last status and the verdict."""

    @abstractmethod
    def _own_data(self) -> dict[str, Any]: ...


class RoundTotals(Totals):
    def __init__(self, first: Round) -> None:
        super().__init__()
        self.first = first
        self.counts = Counter(dict.fromkeys(MECHANISMS, 0))
        self.faults = Counter(dict.fromkeys(first.fault_names(), 0))
        self.devices: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._resident: defaultdict[int, list[int]] = defaultdict(list)  # by process

    def add(self, result: Result, pid: int) -> None:
        self.rounds += 1
        self.tasks += result.tasks
        self.counts.update(result.counts)
        self.faults.update(result.faults)
        for name, counts in result.devices.items():
            self.devices[name].update(counts)
        if result.resident_bytes:
            self._resident[pid].append(result.resident_bytes)

    @property
    def engine_nodes(self) -> int:
        return self.counts["engine_nodes"]

    def growths(self) -> list[memory.Growth]:
        return [x for samples in self._resident.values() if (x := memory.growth(samples))]

    def check_whole_run(self, *, seeds_vary: bool, max_growth: int | None) -> None:
        """Add the problems that no single round has."""
        if self.was_interrupted:
            return
        is_full = seeds_vary and self.rounds >= DEFAULT_RUNS and self.first.size >= DEFAULT_SIZE
        if is_full and not self.failures and (missed := self._unexercised()):
            self.problems.append(f"the run never reached: {', '.join(missed)}")
        if max_growth is None:
            return
        if not self.growths():
            self.problems.append(
                f"memory was not measured over {memory.MIN_ROUNDS} rounds in any one process"
            )
        for growth in self.growths():
            if (grown := growth.late_bytes - growth.early_bytes) > max_growth:
                amounts = f"{memory.mebibytes(grown)}, more than {memory.mebibytes(max_growth)}"
                self.problems.append(f"resident memory grew by {amounts}")

    def status(self) -> str:
        work = f"{self.tasks:,} tasks, {self.engine_nodes:,} engine nodes"
        return f"{self.rounds:,} rounds, {work}, {len(self.failures)} failed"

    def summary(self) -> Iterator[str]:
        yield f"{self.tasks:,} tasks: {_counts(self.counts)}"
        if self.faults:
            named = {_FAULT_NAMES.get(name, name): count for name, count in self.faults.items()}
            yield f"faults: {_counts(named)}"
        for name, counts in self.devices.items():
            yield f"{name}: {_counts(counts)}"
        for rounds, early, late in self.growths():
            amounts = f"{memory.mebibytes(early)} early, {memory.mebibytes(late)} late"
            yield f"resident memory of a process over {rounds:,} rounds: {amounts}"

    def _own_data(self) -> dict[str, Any]:
        return {
            "settings": {**vars(self.first), "faults": self.first.fault_names()},
            "rounds": self.rounds,
            "tasks": self.tasks,
            "counts": self.counts,
            "faults": self.faults,
            "devices": self.devices,
            "memory": [growth._asdict() for growth in self.growths()],
        }

    def _unexercised(self) -> list[str]:
        """A run that never reaches one of these has not tested it."""
        due = () if self.first.mode is Mode.RACE else MECHANISMS
        if self.first.mode is Mode.SHUFFLE:  # which gives each call of a map a task
            due = tuple(x for x in due if x != "batched_calls")
        # The engine gets no more threads than there are cores.
        threads = {"steals": self.first.workers}
        threads["engine_steals"] = min(self.first.workers, usable_cpus())
        missed = [x for x in due if not self.counts[x] and threads.get(x) != 1]
        return missed + [f"--faults {name}" for name, count in self.faults.items() if not count]


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
