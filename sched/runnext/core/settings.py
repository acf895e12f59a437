"""Everything that is fixed when a scheduler is made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from runnext.core.hooks import Gate, Observer
from runnext.core.run_queue import RunQueue
from runnext_devices.platform import SYSTEM, Platform

DEFAULT_MAX_THREADS = 10_000


@dataclass(frozen=True)
class Internals:
    """Replaceable parts, for runnext's own tests and tools."""

    platform: Platform = SYSTEM
    queue_capacity: int = 256
    observer: Observer | None = None
    gate: Gate | None = None
    queue: type[RunQueue] = RunQueue


@dataclass(frozen=True)
class Settings:
    workers: int
    io_workers: int  # how many tasks may run at once while they use next to no CPU
    thread_name_prefix: str
    initializer: Callable[[], object] | None = None
    inline: bool = True
    blas_threads: int | Literal["auto"] | None = "auto"
    max_threads: int = DEFAULT_MAX_THREADS
    internals: Internals = field(default_factory=Internals)
