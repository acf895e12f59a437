from collections.abc import Callable, Sequence
from typing import final

from runnext.core.native.plain import Node

@final
class Job:
    def __new__(cls, nodes: Sequence[Node], timed: bool = False, memory: object = None) -> Job: ...
    @property
    def width(self) -> int: ...
    def cancel(self) -> None: ...
    def seconds(self) -> list[float]: ...
    def stretches(self, clock: Callable[[], float], /) -> list[tuple[int, float, float]]:
        """Once a timed job has ended: a thread's id, and from when to when it ran tiles."""

@final
class Parker:
    """The parker of a parked thread, which helps with jobs while it waits."""

    def unpark(self) -> None: ...
    def park(self, timeout: float | None = None, /) -> bool: ...
    def is_working(self) -> bool:
        """False after an unpark means that the thread hears it before any further tile."""

@final
class Engine:
    def __new__(cls, workers: int, cores: int, shuffle: int | None, /) -> Engine: ...
    def occupy(self) -> None:
        """A worker is no longer idle, so one thread fewer may help."""
    def vacate(self) -> None: ...
    def parker(self) -> Parker: ...
    def run(self, job: Job, is_external: bool, is_main: bool, /) -> bool:
        """False if the job was cancelled. An external caller holds none of our workers."""
    def counts(self) -> tuple[int, int, int, int, int]:
        """Jobs that have ended, and their tiles, steals, slot hits and nodes."""
