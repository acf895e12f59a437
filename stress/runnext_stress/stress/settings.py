"""A round's settings, and the command that spells them out."""

import shlex
from dataclasses import dataclass
from enum import StrEnum

# Raise it when the same settings come to mean another round, and keep the earlier rounds playable.
# 2 added the fused graphs, 3 the pipelines, maps and jobs, and 4 the graphs for the engine.
VERSION = 4

DEFAULT_RUNS = 24
DEFAULT_SIZE = 2000
DEFAULT_RACE_SIZE = 100
DEFAULT_TIMEOUT = 120
MAX_TIMEOUT = 10**6


class Mode(StrEnum):
    THREADS = "threads"
    SHUFFLE = "shuffle"
    RACE = "race"


class Fault(StrEnum):
    ERRORS = "errors"
    CANCELLATIONS = "cancellations"
    DEVICE = "device"
    MEMORY = "memory"
    TIMEOUTS = "timeouts"
    CLOSES = "closes"


@dataclass(frozen=True)
class Round:
    """These fix a round's graphs and faults, and in race mode its schedule too."""

    seed: int
    size: int = DEFAULT_SIZE
    workers: int = 2
    device: str = "cpu"
    mode: Mode = Mode.THREADS
    faults: frozenset[Fault] = frozenset()
    timeout: int = DEFAULT_TIMEOUT
    version: int = VERSION

    def fault_names(self) -> list[str]:
        return [fault.value for fault in Fault if fault in self.faults]

    def command(self) -> str:
        flags = {"seed": self.seed, "runs": 1, "size": self.size, "workers": self.workers}
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        words += ["--device", self.device]
        if self.mode is not Mode.THREADS:
            words += ["--mode", self.mode]
        if self.faults:
            words += ["--faults", ",".join(self.fault_names())]
        if self.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", str(self.timeout)]
        return shlex.join(["runnext", "stress", *words])


def parse_faults(text: str) -> frozenset[Fault]:
    """From names with commas between them."""
    known = {fault.value: {fault} for fault in Fault} | {"all": set(Fault), "none": set()}
    faults: set[Fault] = set()
    for name in text.lower().replace(",", " ").split() or [text]:
        if name not in known:
            raise ValueError(f"there is no fault {name!r}; choose from {', '.join(known)}")
        faults |= known[name]
    return frozenset(faults)
