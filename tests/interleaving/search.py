"""Running a case under many interleavings, until one fails or the budget is spent."""

import dis
import gc
import logging
import os
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from math import ceil
from pathlib import Path
from typing import NamedTuple

import pytest

from interleaving.points import preemption_points
from interleaving.stage import Stage, on_point
from interleaving.strategies import Departures, bounded_runs, departures_of, random_runs
from interleaving.tracing import Tracing
from runnext.core.process import PROCESS
from runnext.race.platform import calling
from runnext_devices.streams import compute, staging
from runnext_devices.sync import service_thread
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.weak_registry import WeakRegistry

EFFORT = float(os.environ.get("RUNNEXT_TEST_EFFORT", "1"))
_MAX_DEPARTURES = 2
_MIN_BOUNDED_RUNS = 120
_RANDOM_RUNS = 32
_BRIEF_RUNS = 12
_RUNS_PER_COLLECTION = 300

_CORE = """coroutines deadlock demand picker future group monitor pool run_queue runner scheduler
    batch scope futures_compat shutdown suspension task"""
_STREAMS = "completion compute device eviction submission staging"
# The simulator is left out, as it stands for the hardware, whose calls are atomic.
PREEMPTED = [
    *[import_module(f"runnext.core.{name}") for name in _CORE.split()],
    *[import_module(f"runnext_devices.streams.{name}") for name in _STREAMS.split()],
    *[
        import_module(f"runnext_devices.sync.{name}")
        for name in ("event", "service_thread", "waiting")
    ],
]


class Verdict(NamedTuple):
    runs: int
    distinct: int  # how many of them were different interleavings
    failure: str | None = None  # of the last run
    departures: dict[int, int] | None = None  # for `replay`


def search(case, has_gil, *, brief=False, modules=PREEMPTED):
    """Unless `brief`, the runs include a departure at every step of the default run."""
    with runs_of(case, has_gil, modules) as run:
        seen, runs = set(), 0
        for runs, outcome in enumerate(_budgeted_runs(run, brief), 1):
            departures = departures_of(outcome.choices)
            seen.add(tuple(departures.items()))
            if outcome.failure is not None:
                return Verdict(runs, len(seen), _report(outcome), departures)
            if runs % _RUNS_PER_COLLECTION == 0:
                gc.collect()
        return Verdict(runs, len(seen))


def replay(case, has_gil, departures, *, modules=PREEMPTED):
    """One run, for a debugger or a second look."""
    with runs_of(case, has_gil, modules) as run:
        return run(Departures(departures))


def _budgeted_runs(run, brief):
    bounded = bounded_runs(run, _MAX_DEPARTURES)
    yield (default := next(bounded))
    assert any(choice.site for choice in default.choices), "no instruction was traced"
    sweep = max(len(default.choices), _MIN_BOUNDED_RUNS)
    yield from islice(bounded, ceil(EFFORT * (_BRIEF_RUNS if brief else sweep)))
    yield from islice(random_runs(run), ceil(EFFORT * (_BRIEF_RUNS if brief else _RANDOM_RUNS)))


@contextmanager
def runs_of(case, has_gil, modules=PREEMPTED):
    """Gives a function that makes one run under a strategy, and returns its outcome."""
    tracing = Tracing(preemption_points(modules), on_point)

    def run(strategy):
        return Stage(strategy, tracing, has_gil).perform(case)

    with _isolated(), tracing.installed():
        yield run


@contextmanager
def _isolated():
    with pytest.MonkeyPatch.context() as patch:
        # At exit, the process would wait for the threads of a run that was given up.
        patch.setattr(PROCESS, "schedulers", WeakRegistry())
        patch.setattr(service_thread, "_service_threads", WeakRegistry())
        # So that three launches overfill the window, and one transfer reuses a pinned buffer.
        patch.setattr(compute, "WINDOW", 2)
        patch.setattr(staging, "SLOTS", 1)
        patch.setattr(staging, "CHUNK_BYTES", 256)
        patch.setattr(logger, "handlers", [_FailOnError()])
        patch.setattr(logger, "propagate", False)
        # The collector would run finalizers at points that differ from run to run.
        gc.disable()
        gc.freeze()  # so that collecting between runs is quick
        try:
            yield
        finally:
            gc.collect()
            gc.unfreeze()
            gc.enable()


class _FailOnError(logging.Handler):
    """A callback's or a device thread's exception is only logged."""

    def handle(self, record):  # not `emit`, which is called under a real lock
        if calling.managed is not None and record.levelno >= logging.ERROR:
            calling.managed.platform.fail(f"logged an error: {record.msg}: {record.exc_info}")


def _report(outcome):
    lines = [outcome.failure, f"after the departures {departures_of(outcome.choices)}:"]
    for site, names, taken in outcome.choices:
        if taken and site is not None:
            lines.append(f"  {names[0]} stopped at {_describe(*site)}, for {names[taken]}")
        elif taken:
            lines.append(f"  {names[taken]} went before {names[0]}")
    return "\n".join(lines)


def _describe(code, offset):
    instruction = next(each for each in dis.get_instructions(code) if each.offset == offset)
    where = f"{Path(code.co_filename).name}:{instruction.positions.lineno}"
    return f"{where} before {instruction.opname} {instruction.argrepr}".rstrip()
