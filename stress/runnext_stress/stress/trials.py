"""A round's pipelines, maps, jobs and graphs for the engine, played beside its other graphs."""

import gc
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import runnext
from runnext.core.lowlevel import IS_COMPILED
from runnext_stress.stress import (
    channel_graphs,
    channel_runs,
    engine_graphs,
    job_graphs,
    map_graphs,
)
from runnext_stress.stress.settings import Mode, Round
from runnext_stress.stress.trial import DELAYS, Trial

MECHANISMS = ("sends", "selects", "timers", "limited_tasks", "map_calls", "batched_calls")

_TASKS_PER_TRIAL = 600  # of each kind
_AT_ONCE = 3


def generate(executor: runnext.Executor, settings: Round) -> list[Trial]:
    if settings.version < 3:
        return []
    rng = random.Random(f"trials {settings.seed}")  # its own, so the other graphs stay as they were
    trials = _for_the_engine(executor, settings)  # first, so that they run beside the task graph
    for _ in range(settings.size // _TASKS_PER_TRIAL + 1):
        trials += [
            channel_runs.PipelineTrial(executor, channel_graphs.generate(rng, settings)),
            map_graphs.MapTrial(executor, map_graphs.generate(rng, settings)),
            job_graphs.JobsTrial(executor, job_graphs.generate(rng, settings)),
        ]
    return trials


def _for_the_engine(executor: runnext.Executor, settings: Round) -> list[Trial]:
    if (
        settings.version < 4 or settings.mode is Mode.RACE or not IS_COMPILED
    ):  # those two have no engine
        return []
    rng = random.Random(f"engine {settings.seed}")
    kinds = engine_graphs.ReplayTrial, engine_graphs.PythonJobTrial
    return [kind(executor, rng, settings) for kind in kinds]


@contextmanager
def playing(trials: list[Trial], settings: Round) -> Iterator[None]:
    """They start as the block does, and it waits for them. One in four is played by a task."""
    with ThreadPoolExecutor(_AT_ONCE, "stress-trial") as threads:
        futures = [
            trial.executor.submit(_play, trial, trial.play)
            if settings.mode is Mode.RACE or (settings.seed + index) % 4 == 0
            else threads.submit(_play, trial, trial.play)
            for index, trial in enumerate(trials)
        ]
        yield
        for future in futures:
            future.result()
    for trial in trials:
        _play(trial, trial.play_alone)


def check(executor: runnext.Executor, trials: list[Trial]) -> list[str]:
    """A line for each thing that went wrong. Ask after shutdown."""
    if not trials:
        return []
    runnext.timer(DELAYS[0]).result()  # the timers' thread is then through with earlier alarms
    if any(trial.values_alive() for trial in trials):
        gc.collect()
    problems, seen = [], Counter[str]()
    for trial in trials:
        lines = [*trial.check()]
        if alive := trial.values_alive():
            lines.append(f"{alive} values are still in memory")
        problems += [f"{trial.kind} {seen[trial.kind]}: {line}" for line in lines]
        seen[trial.kind] += 1
    scheduler = executor._scheduler
    held = {"groups or timeouts": len(scheduler.scopes), "maps": len(scheduler.batches)}
    problems += [f"the executor still holds {n} {name}" for name, n in held.items() if n]
    return problems


def events(trials: list[Trial]) -> Counter[str]:
    return Counter(event for trial in trials for event in trial.events)


def _play(trial: Trial, part: Callable[[], None]) -> None:
    try:
        part()
    except Exception as error:
        traceback.print_exc()
        trial.problems.append(f"it raised {error!r}")
