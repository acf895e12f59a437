"""What `parallel` costs where there is almost no work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Reading, Setup
from runnext_stress.bench.timing import Way, compare, warm_up

_TURNS = 20_000


def _expression(a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        c = a * b + 1.0
    return c


def _assignment(a: Any, b: Any, turns: range) -> Any:
    c = np.zeros(8)
    for _ in turns:
        c[1:-1] = a[2:] * b[:-2] + 1.0
    return c


def _operands_alone(a: Any, b: Any, turns: range) -> None:
    for _ in turns:
        a, b  # noqa: B018


def _one_line(a: Any, b: Any) -> Any:
    return a * b + 1.0


def _several_statements(a: Any, b: Any) -> Any:
    difference = a - b
    distance = np.sqrt(difference**2 + 1.0)
    weight = np.exp(-distance)
    weight[1:] += 0.5 * difference[:-1]
    return weight / weight.sum()


def _calls(fn: Callable[[Any, Any], Any], a: Any, b: Any, turns: range) -> Any:
    for _ in turns:
        result = fn(a, b)
    return result


def _microseconds(
    ours: Way, numpy: Way, turns: range, setup: Setup, **others: Way
) -> dict[str, float]:
    """The best time of a turn, for each way: noise would drown a difference of medians."""
    warm_up(ours)
    if not agrees(numpy(), ours()):
        raise RuntimeError("runnext gave a wrong result")
    ways = {who: [way] for who, way in {"runnext": ours, "NumPy": numpy, **others}.items()}
    timings = compare(ways, lambda _: True, setup.max_iters, setup.max_time)
    return {who: timing.best / len(turns) * 1e6 for who, timing in timings.items()}


def _fixed_cost(setup: Setup) -> Reading:
    turns, values, ratios = range(setup.scaled(_TURNS)), {}, {}
    arguments = (*np.random.default_rng(0).random((2, 8)), turns)
    with runnext.Executor(setup.workers) as executor:
        for name, loop in {"expression": _expression, "slice assignment": _assignment}.items():
            ours = partial(runnext.parallel(loop, executor=executor, min_size=0), *arguments)
            empty = partial(_operands_alone, *arguments)
            took = _microseconds(ours, partial(loop, *arguments), turns, setup, empty=empty)
            values[name] = took["runnext"] - took["empty"]
            values[f"{name}, NumPy"] = took["NumPy"] - took["empty"]
            ratios[name] = {"NumPy": took["NumPy"] / took["runnext"]}
    return Reading("µs a statement, beyond loading its operands", values, ratios)


def _small_call(setup: Setup) -> Reading:
    turns, values, ratios = range(setup.scaled(_TURNS // 4)), {}, {}
    arguments = (*np.random.default_rng(0).random((2, 10)), turns)
    with runnext.Executor(setup.workers) as executor:
        for name, fn in {"one line": _one_line, "several statements": _several_statements}.items():
            ours = partial(_calls, runnext.parallel(fn, executor=executor), *arguments)
            took = _microseconds(ours, partial(_calls, fn, *arguments), turns, setup)
            values[name] = took["runnext"] - took["NumPy"]
            ratios[name] = {"NumPy": took["NumPy"] / took["runnext"]}
    return Reading("µs added to a call", values, ratios)


BENCHMARKS = [
    ArrayBenchmark("parallel-fixed-cost", _fixed_cost),
    ArrayBenchmark("parallel-small-call", _small_call),
]
