"""The benchmarks of single ops on small tensors.

Each op has a loop of its own: a call per op would add to both sides and flatter the ratio.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Case, Setup
from runnext_stress.bench.timing import Way

_Loop: TypeAlias = Callable[[Any, Any, range], Any]


def _add(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = a + b
    return result


def _scale(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = a * 2.0
    return result


def _sqrt(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = np.sqrt(a)
    return result


def _in_place(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        a += b
    return a


def _sum(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = a.sum()
    return result


def _matmul(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = a @ b
    return result


def _slice(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = a[1:-1]
    return result


@contextmanager
def _against_numpy(loop: _Loop, shape: tuple[int, ...], setup: Setup) -> Iterator[Case]:
    rng, turns = np.random.default_rng(0), range(setup.scaled(10_000))
    original, b = rng.random(shape), rng.random(shape)
    a = original.copy()

    def run(left: Any, right: Any) -> Any:
        # A copy, as a tensor counts as plain while an array over its memory lives.
        return np.array(loop(left, right, turns))

    with runnext.Executor(setup.workers) as executor:
        tensor = executor.tensor(a)

        def restore() -> None:
            a[...] = tensor[...] = original

        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(run, tensor, executor.tensor(b))],
            "NumPy": [partial(run, a, b)],
        }
        yield Case(len(turns), contenders, partial(agrees, run(a, b)), restore, task="op")


BENCHMARKS = [
    ArrayBenchmark("small-add", partial(_against_numpy, _add, (2500,))),
    ArrayBenchmark("small-scale", partial(_against_numpy, _scale, (2500,))),
    ArrayBenchmark("small-sqrt", partial(_against_numpy, _sqrt, (2500,))),
    ArrayBenchmark("small-in-place", partial(_against_numpy, _in_place, (2500,))),
    ArrayBenchmark("small-sum", partial(_against_numpy, _sum, (2500,))),
    ArrayBenchmark("small-matmul", partial(_against_numpy, _matmul, (50, 50))),
    ArrayBenchmark("small-slice", partial(_against_numpy, _slice, (2500,))),
]
