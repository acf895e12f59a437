"""Whether started work goes on while another thread keeps the GIL."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import ArrayBenchmark, Reading, Setup
from runnext_stress.bench.tensors.running import on_tensors
from runnext_stress.bench.timing import warm_up

_ELEMENTS = 8_000_000
_HEAD_START = 0.05  # of the work's own time
_HOLD = 5  # times the work's own time, since the holder takes a core from it
_TURNS = 3


def _work(a: Any, b: Any) -> Any:
    return np.exp(-0.5 * a) * np.sin(3.0 * b) + np.log(1.0 + a * b)


def _keep_the_gil(count: int) -> None:
    """One call into C, which neither releases it nor returns to the interpreter."""
    sum(range(count))


def _timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = fn()
    return time.perf_counter() - started, result


def _left_after_a_hold(setup: Setup) -> Reading:
    arrays = list(np.random.default_rng(0).random((2, setup.scaled(_ELEMENTS))))
    expected, shares = _work(*arrays), []
    counts_per_second = 10**6 / min(_timed(partial(_keep_the_gil, 10**6))[0] for _ in range(3))
    with runnext.Executor(setup.workers) as executor:
        undisturbed = partial(on_tensors, executor, _work, *arrays)
        warm_up(undisturbed)
        for _ in range(_TURNS):
            own = _timed(undisturbed)[0]
            result = _work(*[executor.tensor(array, copy=False) for array in arrays])
            _ = result.event  # which starts it
            time.sleep(_HEAD_START * own)
            _keep_the_gil(round(_HOLD * own * counts_per_second))
            left, got = _timed(result.numpy)
            if not agrees(expected, got):
                raise RuntimeError("runnext gave a wrong result")
            shares.append(100 * left / own)
    return Reading("percent of its own time left afterwards", {"runnext": median(shares)})


BENCHMARKS = [ArrayBenchmark("held-gil", _left_after_a_hold)]
