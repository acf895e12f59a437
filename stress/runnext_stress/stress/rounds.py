"""One round, in this process: a task graph, tensor programs and trials on one executor."""

import random
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import runnext
from runnext.core.lowlevel import IS_COMPILED, Internals
from runnext_devices.registry import open_device
from runnext_stress.stress import (
    fused_graphs,
    task_graphs,
    task_model,
    task_runs,
    tensor_graphs,
    trials,
)
from runnext_stress.stress.settings import Fault, Mode, Round

_OF_WORKERS = ("steals", "overflows", "slot_hits", "handoffs")
_OF_ENGINE = {f"engine_{name}": name for name in ("jobs", "nodes", "tiles", "steals", "slot_hits")}
MECHANISMS = (*_OF_WORKERS, *(_OF_ENGINE if IS_COMPILED else ()), *trials.MECHANISMS)

_TASKS_PER_TENSOR_STEP = 20
_MAX_TENSOR_STEPS = 150  # every step's matrix is kept to the end
# Enough to evict, and no more: without the GIL, each allocation that fails runs the collector.
_STEPS_WITH_LITTLE_MEMORY = 40
_MATRICES_THAT_FIT = 16
_FUSED_PROGRAMS = 2  # so that their tiles meet in the queues
_TASKS_PER_FUSED_STEP = 150
_MAX_FUSED_STEPS = 16


@dataclass
class Result:
    """A round's outcome. A child process sends it as JSON, so it holds only plain values."""

    verdict: str = "passed"  # or "wrong", "hung" or "crashed"
    problems: list[str] = field(default_factory=list)
    details: str = ""  # stacks, queues, and whatever the process printed
    tasks: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # of mechanisms
    faults: dict[str, int] = field(default_factory=dict)
    devices: dict[str, dict[str, int]] = field(default_factory=dict)
    resident_bytes: int = 0


Watcher = Callable[[runnext.Executor, task_runs.Record], object]


def play(settings: Round, watch: Watcher = lambda executor, record: None) -> Result:
    """`watch` is shown the round's state before any task starts."""
    try:
        result = _play(settings, watch)
    except Exception as error:  # in race mode, a `RaceError` from leaving the executor
        summary = f"the round raised {type(error).__name__}: {error}".splitlines()[0]
        return Result("wrong", [summary], traceback.format_exc())
    if result.problems:
        result.verdict = "wrong"
    return result


def _play(settings: Round, watch: Watcher) -> Result:
    # Each choice goes by the seed modulo a number coprime to most others, so all of them meet.
    seed, rng = settings.seed, random.Random(settings.seed)
    nodes = task_graphs.generate(rng, settings.size, settings.faults)
    breaks = Fault.DEVICE in settings.faults and seed % 5 < 2
    limits_memory = Fault.MEMORY in settings.faults and seed % 7 < 2
    usual_steps = min(settings.size // _TASKS_PER_TENSOR_STEP + 1, _MAX_TENSOR_STEPS)
    steps = _STEPS_WITH_LITTLE_MEMORY if limits_memory else usual_steps
    program = tensor_graphs.generate(rng, steps)
    device = _device_for(settings, 8 * program.side**2, breaks, limits_memory)
    options: dict[str, Any] = {} if settings.mode is Mode.THREADS else {settings.mode.value: seed}
    internals = Internals(queue_capacity=4) if seed % 2 else Internals()
    grid, record = task_graphs.new_grid(), task_runs.Record()
    with runnext.Executor(
        settings.workers, devices=[device], inline=seed % 3 > 0, _internals=internals, **options
    ) as executor:
        watch(executor, record)
        before = _counters(device)  # only now, since race mode rebuilds a simulated device
        if breaks and isinstance(device, runnext.SimulatedDevice):
            device.inject_fault(after=rng.randrange(steps + 1))
        if seed % 4 < 2:
            executor._dispatcher.inline_seconds = 0
        # All at once, so that tensor ops are issued from a task and share its queues.
        tensors = executor.submit(tensor_graphs.check, executor, program, device, limits_memory)
        checks = [
            tensors,
            *[executor.submit(fused_graphs.check, executor, x) for x in _fused(settings)],
        ]
        played = trials.generate(executor, settings)
        with trials.playing(played, settings):
            task_runs.run(executor, nodes, grid, record)
        errors = [check.exception() for check in checks]

    problems = task_model.check(nodes, grid, record) + trials.check(executor, played)
    stats, events = executor.stats(), trials.events(played)
    # A map's calls are so cheap that they would make a run of `--tasks` much shorter.
    result = Result(problems=problems, tasks=stats.tasks_run - events["map_calls"])
    for check, error in zip(checks, errors, strict=True):
        if error is None:
            result.problems += check.result()
        else:
            result.problems.append(f"a tensor op raised {error!r}")
            result.details += "".join(traceback.format_exception(error))
    if device._is_retired and not breaks:
        result.problems.append(f"{device.name} failed, though no fault was injected")
    result.counts = {name: sum(getattr(x, name) for x in stats.workers) for name in _OF_WORKERS}
    if IS_COMPILED:
        result.counts |= {key: getattr(stats.engine, name) for key, name in _OF_ENGINE.items()}
    result.counts |= {name: events[name] for name in trials.MECHANISMS}
    if on_device := {name: count - before[name] for name, count in _counters(device).items()}:
        result.devices[device.name] = on_device
    happened = _task_faults(record) + events
    happened[Fault.DEVICE] = int(device._is_retired)
    happened[Fault.MEMORY] = on_device.get("evictions", 0)
    result.faults = {name: happened[name] for name in settings.fault_names()}
    return result


def _fused(settings: Round) -> list[fused_graphs.Program]:
    if settings.version < 2 or settings.mode is Mode.RACE:  # which fuses nothing
        return []
    rng = random.Random(
        f"fused {settings.seed}"
    )  # its own, so that the other graphs stay as they were
    steps = min(settings.size // _TASKS_PER_FUSED_STEP + 1, _MAX_FUSED_STEPS)
    return [fused_graphs.generate(rng, steps) for _ in range(_FUSED_PROGRAMS)]


def _device_for(
    settings: Round, matrix_bytes: int, breaks: bool, limits_memory: bool
) -> runnext.Device:
    """A simulated one is new for each round, and takes the place of any other for its faults."""
    kind, _, index = settings.device.partition(":")
    if kind == "sim":
        limits_memory = limits_memory or settings.seed % 2 == 1
    elif breaks or limits_memory:
        index = "0"
    else:
        return open_device(settings.device)
    memory = _MATRICES_THAT_FIT * max(matrix_bytes, 512) if limits_memory else 1 << 30
    seed = settings.seed if settings.seed % 3 else None
    return runnext.SimulatedDevice(int(index), memory=memory, seed=seed)


def _counters(device: runnext.Device) -> dict[str, int]:
    stats = device._stats()
    return {} if stats is None else vars(stats)


def _task_faults(record: task_runs.Record) -> Counter[str]:
    return Counter(
        Fault.CANCELLATIONS if future.cancelled() else Fault.ERRORS
        for future in record.futures.values()
        if future.done() and (future.cancelled() or future.exception() is not None)
    )
