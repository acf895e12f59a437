"""Putting a benchmark's function through `runnext.parallel`."""

from collections.abc import Callable
from typing import Any

import runnext
from runnext.decorator import DEFAULT_MIN_SIZE
from runnext_stress.bench.model import Setup


def in_parallel(
    fn: Callable[..., Any],
    executor: runnext.Executor,
    setup: Setup,
    min_size: int = DEFAULT_MIN_SIZE,
) -> Callable[..., Any]:
    """`min_size` shrinks with the inputs, or a small scale would time NumPy against itself."""
    min_size = min(min_size, setup.scaled(min_size))
    wrapped: Callable[..., Any] = runnext.parallel(fn, executor=executor, min_size=min_size)
    return wrapped
