"""Rounds of random graphs under varied settings, and the verdict on them."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import runnext
from runnext.core.settings import Internals
from runnext_stress.stress import task_graphs, tensor_graphs

DEFAULT_RUNS = 24
DEFAULT_SIZE = 2000

# A run that never reaches one of these has not tested it.
MECHANISMS = ("steals", "overflows", "slot_hits", "handoffs")

_TASKS_PER_TENSOR_STEP = 20


@dataclass
class Outcome:
    tasks: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    failures: dict[int, list[str]] = field(default_factory=dict)  # by seed

    def unexercised(self, workers: int) -> list[str]:
        possible = [name for name in MECHANISMS if workers > 1 or name != "steals"]
        return [name for name in possible if not self.counts[name]]


def run(
    first_seed: int, runs: int, size: int, workers: int, on_start: Callable[[int], None]
) -> Outcome:
    """The seed alone fixes a run's graphs and settings, though not its threads' timing."""
    outcome = Outcome()
    for seed in range(first_seed, first_seed + runs):
        on_start(seed)
        rng = random.Random(seed)
        internals = Internals(queue_capacity=4) if seed % 2 else Internals()
        with runnext.Executor(workers, inline=seed % 3 > 0, _internals=internals) as executor:
            if seed % 4 < 2:
                executor._dispatcher.fold_seconds = 0
            nodes = task_graphs.generate(rng, size)
            program = tensor_graphs.generate(rng, size // _TASKS_PER_TENSOR_STEP + 1)
            # Both at once, so that tensor ops are issued from a task and share its queues.
            tensors = executor.submit(tensor_graphs.check, executor, program)
            problems = task_graphs.check(executor, nodes)
            error = tensors.exception()
            problems += tensors.result() if error is None else [f"a tensor op raised {error!r}"]
        if problems:
            outcome.failures[seed] = problems
        stats = executor.stats()
        outcome.tasks += stats.tasks_run
        for worker in stats.workers:
            outcome.counts.update({name: getattr(worker, name) for name in MECHANISMS})
    return outcome
