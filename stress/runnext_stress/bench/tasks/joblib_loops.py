"""Loops of `joblib.Parallel`, flat and nested, on our backend and on joblib's own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import runnext
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way


def _loops(counts: Sequence[int], workers: int) -> int:
    """A loop for each count, each inside the one before. Gives the number of innermost calls."""
    from joblib import Parallel, delayed  # only here, as it is optional

    if not counts:
        return int(np.sin(np.arange(50_000.0)).max() > 0)
    return sum(Parallel(workers)(delayed(_loops)(counts[1:], workers) for _ in range(counts[0])))


@contextmanager
def _case(inner: tuple[int, ...], outer: int, setup: Setup) -> Iterator[Case]:
    from joblib import parallel_config

    from runnext.joblib import RunnextBackend

    counts = (setup.scaled(outer), *inner)

    def on(backend: Any) -> int:
        with parallel_config(backend=backend):
            return _loops(counts, setup.workers)

    with runnext.Executor(setup.workers) as executor:
        ours = RunnextBackend(executor)
        backends = {"runnext": ours, "joblib threading": "threading", "joblib loky": "loky"}
        ways: dict[str, Sequence[Way]] = {who: [partial(on, x)] for who, x in backends.items()}
        calls = int(np.prod(counts))
        yield Case(calls, ways, lambda got: got == calls, task="call")


BENCHMARKS = [
    Benchmark("joblib-flat", partial(_case, (), 400), needs=("joblib",)),
    Benchmark("joblib-nested", partial(_case, (20,), 20), needs=("joblib",)),
]
