"""Everything that is fixed when a scheduler is made."""

import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf, isfinite, isnan
from numbers import Real
from typing import Literal

from runnext.core.admission import AdmissionPolicy
from runnext.core.hooks import Observer
from runnext.core.run_queue import RunQueue
from runnext_devices.sync.platform import SYSTEM, Platform

DEFAULT_MAX_THREADS = 10_000


@dataclass(frozen=True)
class Internals:
    """Replaceable parts, for runnext's own tests and tools."""

    platform: Platform = SYSTEM
    queue_capacity: int = 256
    observer: Observer | None = None
    policies: tuple[AdmissionPolicy, ...] = ()
    is_stepped: bool = False  # a policy picks each step, so a wait only gives up its worker
    queue: type[RunQueue] = RunQueue
    engine_seed: int | None = None  # the native engine shuffles, by this seed


@dataclass(frozen=True)
class Settings:
    workers: int
    io_workers: int  # how many tasks may run at once while they use next to no CPU
    thread_name_prefix: str
    initializer: Callable[[], object] | None = None
    is_bounded: bool = False  # the user has set the number of workers
    inline: bool = False
    blas_threads: int | Literal["auto"] | None = "auto"
    max_threads: int = DEFAULT_MAX_THREADS
    internals: Internals = field(default_factory=Internals)


def positive(name: str, value: float, *, rounds_up: bool = False) -> int:
    """Check an argument that is a count. A float such as `1e6` is taken if it is whole.

    `rounds_up` is for a number of workers: `ThreadPoolExecutor` takes `os.cpu_count() / 2`.
    """
    if isinstance(value, float):
        if not (isfinite(value) if rounds_up else value.is_integer()):
            raise ValueError(f"{name} must be a whole number, not {value}")
        count = ceil(value)
    else:
        try:
            count = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if count <= 0:
        raise ValueError(f"{name} must be greater than 0")
    return count


def duration(name: str, value: float) -> float:
    if (seconds := _as_seconds(name, value)) < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return seconds


def seconds_or_none(name: str, value: float | None) -> float | None:
    """For one wait's timeout, which may be what is left of a time that has passed."""
    return None if value is None or (seconds := _as_seconds(name, value)) == inf else seconds


def _as_seconds(name: str, value: float) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if isnan(value):
        raise ValueError(f"{name} must be a number of seconds, not NaN")
    return float(value)


def usable_cpus() -> int:
    """`os.process_cpu_count()`, also before Python 3.13. `PYTHON_CPU_COUNT` overrides it."""
    if sys.version_info >= (3, 13):
        return os.process_cpu_count() or 1
    text = "" if sys.flags.ignore_environment else os.environ.get("PYTHON_CPU_COUNT", "").strip()
    if text.isdecimal() and int(text):
        return int(text)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
