"""A snapshot of a scheduler's counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from runnext.core.scheduler import Scheduler
from runnext.core.text import aligned
from runnext_devices.device import DeviceStats


@dataclass(frozen=True)
class WorkerStats:
    tasks_run: int
    slot_hits: int  # tasks taken from the `runnext` slot
    steals: int  # times it took tasks from another worker's queue
    parks: int
    overflows: int  # times the full queue was halved into the global one
    handoffs: int  # times a waiting task gave the worker up
    queue_length: int


@dataclass(frozen=True)
class EngineStats:
    """The native engine's work, in the jobs that have ended."""

    jobs: int = 0
    tiles: int = 0
    steals: int = 0  # successful raids, each for half a queue or half a range of tiles
    slot_hits: int = 0  # nodes taken from the `runnext` slot
    nodes: int = 0  # that ran all their tiles before their job failed or was cancelled


@dataclass(frozen=True)
class Stats:
    workers: tuple[WorkerStats, ...]
    tasks_run: int  # by the workers, extra ones included
    failures: int  # users' tasks that ended with an error, their own or an input's
    cancellations: int  # users' tasks that ended as cancelled
    queued_seconds: float  # that tasks spent ready with no worker, added up; an estimate
    global_queue_length: int
    threads: int
    peak_threads: int
    loans: int  # times the monitor went beyond `max_workers`
    cpu_fallbacks: Mapping[str, int] = field(default_factory=dict)  # by op
    devices: Mapping[str, DeviceStats] = field(default_factory=dict)  # by name
    engine: EngineStats = EngineStats()

    def __str__(self) -> str:
        names = [column.name for column in fields(WorkerStats)]
        rows = [["worker", *names]]
        for index, worker in enumerate(self.workers):
            rows.append([str(index), *(f"{getattr(worker, name):,}" for name in names)])
        lines = aligned(rows)
        lines.append(
            f"in all: tasks_run {self.tasks_run:,}, failures {self.failures:,}, "
            f"cancellations {self.cancellations:,}, queued_seconds {self.queued_seconds:,.3f}"
        )
        if self.engine.jobs:
            lines.append(f"engine: {_counts(vars(self.engine))}")
        lines += [f"{name}: {_counts(vars(device))}" for name, device in self.devices.items()]
        if self.cpu_fallbacks:
            lines.append(f"fell back to the CPU: {_counts(self.cpu_fallbacks)}")
        return "\n".join(lines)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def snapshot(scheduler: Scheduler) -> Stats:
    """Counters are read one by one while workers run; they are exact when nothing does."""
    pool, counters = scheduler.pool, scheduler.counters
    workers = tuple(
        WorkerStats(
            tasks_run=worker.tasks_run,
            slot_hits=worker.slot_hits,
            steals=worker.steals,
            parks=worker.parks,
            overflows=worker.queue.overflows,
            handoffs=worker.handoffs,
            queue_length=sum(map(bool, worker.queue.cells.copy())),
        )
        for worker in pool.workers
    )
    with pool.lock:
        by_extras = pool.tasks_run_by_extras + sum(extra.tasks_run for extra in pool.extras)
    return Stats(
        workers=workers,
        tasks_run=sum(worker.tasks_run for worker in workers) + by_extras,
        failures=counters.failures,
        cancellations=counters.cancellations,
        queued_seconds=counters.queued_seconds,
        global_queue_length=sum(map(bool, pool.global_queue.copy())) + scheduler.load.backlog(),
        threads=len(pool.runners),
        peak_threads=pool.peak_threads,
        loans=pool.extras_made,
        engine=EngineStats() if pool.engine is None else EngineStats(*pool.engine.counts()),
    )
