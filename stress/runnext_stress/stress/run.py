"""Rounds of random graphs under varied settings, and the verdict on them."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import runnext
from runnext.core.settings import Internals
from runnext_devices.registry import open_device
from runnext_stress.stress import task_graphs, tensor_graphs

DEFAULT_RUNS = 24
DEFAULT_SIZE = 2000

# A run that never reaches one of these has not tested it.
MECHANISMS = ("steals", "overflows", "slot_hits", "handoffs")

_TASKS_PER_TENSOR_STEP = 20
_MATRICES_THAT_FIT = 16


@dataclass
class Outcome:
    tasks: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    on_device: Counter[str] = field(default_factory=Counter)
    failures: dict[int, list[str]] = field(default_factory=dict)  # by seed

    def unexercised(self, workers: int) -> list[str]:
        possible = [name for name in MECHANISMS if workers > 1 or name != "steals"]
        return [name for name in possible if not self.counts[name]]


def run(
    first_seed: int,
    runs: int,
    size: int,
    workers: int,
    device_name: str,
    on_start: Callable[[int], None],
) -> Outcome:
    """The seed alone fixes a run's graphs and settings, though not its threads' timing."""
    outcome = Outcome()
    for seed in range(first_seed, first_seed + runs):
        on_start(seed)
        rng = random.Random(seed)
        internals = Internals(queue_capacity=4) if seed % 2 else Internals()
        nodes = task_graphs.generate(rng, size)
        program = tensor_graphs.generate(rng, size // _TASKS_PER_TENSOR_STEP + 1)
        device = _device_for(seed, device_name, 8 * program.side**2)
        before = _counters(device)
        with runnext.Executor(
            workers, devices=[device], inline=seed % 3 > 0, _internals=internals
        ) as executor:
            if seed % 4 < 2:
                executor._dispatcher.fold_seconds = 0
            # Both at once, so that tensor ops are issued from a task and share its queues.
            tensors = executor.submit(tensor_graphs.check, executor, program, device)
            problems = task_graphs.check(executor, nodes)
            error = tensors.exception()
            problems += tensors.result() if error is None else [f"a tensor op raised {error!r}"]
        if problems:
            outcome.failures[seed] = problems
        outcome.on_device.update({k: v - before[k] for k, v in _counters(device).items()})
        stats = executor.stats()
        outcome.tasks += stats.tasks_run
        for worker in stats.workers:
            outcome.counts.update({name: getattr(worker, name) for name in MECHANISMS})
    return outcome


def _device_for(seed: int, name: str, matrix_bytes: int) -> runnext.Device:
    """A simulated one is new for each round, and in every other one short of memory."""
    kind, _, index = name.partition(":")
    if kind != "sim":
        return open_device(name)
    memory = _MATRICES_THAT_FIT * max(matrix_bytes, 512) if seed % 2 else 1 << 30
    return runnext.SimulatedDevice(int(index), memory=memory, seed=seed if seed % 3 else None)


def _counters(device: runnext.Device) -> dict[str, int]:
    stats = device._stats()
    return {} if stats is None else vars(stats)
