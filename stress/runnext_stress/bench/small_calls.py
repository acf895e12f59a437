"""The gauge of what `parallel` adds to a call whose inputs are under its `min_size`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.agreement import agrees
from runnext_stress.bench.model import Reading, Setup
from runnext_stress.bench.timing import compare


def _negate(a: Any) -> Any:
    return -a


def _blend(a: Any, b: Any, weight: float, *, offset: Any) -> Any:
    return weight * (a - b) + offset


def _added_microseconds(
    setup: Setup, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> float:
    calls = setup.scaled(10_000)

    def repeat(callee: Callable[..., Any]) -> Any:
        for _ in range(calls):
            result = callee(*args, **kwargs)
        return result

    with runnext.Executor(setup.workers) as executor:
        contenders = {
            "runnext": [partial(repeat, runnext.parallel(fn, executor=executor))],
            "NumPy": [partial(repeat, fn)],
        }
        timings = compare(contenders, partial(agrees, repeat(fn)), max_iters=15, max_time=5)
    return (timings["runnext"].median - timings["NumPy"].median) / calls * 1e6


def _small_calls(setup: Setup) -> Reading:
    a, b, c = np.random.default_rng(0).random((3, 100))
    return Reading(
        "µs that parallel adds to a call",
        {
            "one array": _added_microseconds(setup, _negate, a),
            "four arguments": _added_microseconds(setup, _blend, a, b, 0.5, offset=c),
        },
    )


CALL_GAUGES: dict[str, Callable[[Setup], Reading]] = {"small-call": _small_calls}
