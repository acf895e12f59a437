"""The benchmarks of replays. Each function is captured outside the timing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import (
    ArrayBenchmark,
    Case,
    Reading,
    Setup,
    is_installed,
)
from runnext_stress.bench.networks import training
from runnext_stress.bench.tasks import metg
from runnext_stress.bench.tensors.running import on_tensors
from runnext_stress.bench.tensors.stencils import OPS_PER_STEP, WIDTH, random_cells, stencil_graph
from runnext_stress.bench.timing import Way, warm_up

_STENCIL_OPS = 10_000
_METG_ELEMENTS = [2**power for power in range(2, 15)]  # few, as each takes a capture
_CALLS = 2000
_TRAINING_STEPS = 50


def _replayed_stencil(executor: runnext.Executor, steps: int, cells: list[Any]) -> Way:
    graph = executor.capture(partial(stencil_graph, steps), *cells)
    return partial(on_tensors, executor, graph, *cells)


@contextmanager
def _stencil(elements: int, setup: Setup) -> Iterator[Case]:
    cells, steps = random_cells(elements), setup.scaled(round(_STENCIL_OPS / OPS_PER_STEP))
    serial = partial(stencil_graph, steps, *cells)
    with runnext.Executor(setup.workers) as executor:
        ours = _replayed_stencil(executor, steps, cells)
        contenders: dict[str, Sequence[Way]] = {"runnext": [ours], "NumPy": [serial]}
        yield Case(steps * OPS_PER_STEP, contenders, partial(agrees, serial()), task="op")


def _metg(setup: Setup) -> Reading:
    """A task is a cell, as it is through `submit`, and so is three ops."""
    with runnext.Executor(setup.workers) as executor:

        def case_of(elements: int, tasks: int) -> Case:
            cells, steps = random_cells(elements), max(1, tasks // WIDTH)
            warm_up(ours := _replayed_stencil(executor, steps, cells))
            check = partial(agrees, stencil_graph(steps, *cells))
            return Case(steps * WIDTH, {"runnext": [ours]}, check)

        return metg.sweep(case_of, _METG_ELEMENTS, setup)


def _one_op(x: Any) -> Any:
    return x + 1.0


def _calls(fn: Callable[[Any], Any], x: Any, turns: range) -> Any:
    for _ in turns:
        result = fn(x)
    return np.array(result)


@contextmanager
def _fixed_cost(setup: Setup) -> Iterator[Case]:
    array, turns = np.random.default_rng(0).random(8), range(setup.scaled(_CALLS))
    with runnext.Executor(setup.workers) as executor:
        graph = executor.capture(_one_op, array)
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_calls, graph, executor.tensor(array), turns)],
            "runnext, plain array": [partial(_calls, graph, array, turns)],
            "NumPy": [partial(_calls, _one_op, array, turns)],
        }
        check = partial(agrees, _one_op(array))
        yield Case(len(turns), contenders, check, task="call")


@contextmanager
def _adam(setup: Setup) -> Iterator[Case]:
    batches = training.random_batches(setup.scaled(_TRAINING_STEPS))
    with runnext.Executor(setup.workers) as executor:
        trainers: dict[str, training.Trainer] = {
            "runnext": training.Captured(executor, batches[0]),
            "runnext, uncaptured": training.OnTape(executor),
            "NumPy": training.ByHand(),
        }
        if is_installed("torch"):
            trainers["PyTorch"] = training.InPyTorch(setup.workers)

        def restart() -> None:
            for trainer in trainers.values():
                trainer.restart()

        contenders: dict[str, Sequence[Way]] = {
            who: [partial(trainer.train, batches)] for who, trainer in trainers.items()
        }
        check = partial(training.agrees, training.ByHand().train(batches))
        yield Case(len(batches), contenders, check, restart, task="step")


BENCHMARKS = [
    ArrayBenchmark("capture-stencil-16", partial(_stencil, 16)),
    ArrayBenchmark("capture-stencil-512", partial(_stencil, 512)),
    ArrayBenchmark("capture-fixed-cost", _fixed_cost),
    ArrayBenchmark("capture-adam", _adam, peers=("torch",)),
    ArrayBenchmark("capture-metg", _metg),
]
