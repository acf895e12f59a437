"""Running a benchmark's NumPy function on tensors."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import runnext
from runnext.backends import jit
from runnext_stress.bench.timing import Way

_RUNS_TO_GET_HOT = 3


def on_tensors(executor: runnext.Executor, fn: Callable[..., Any], *arrays: Any) -> Any:
    """Arrays in, and an array or a tuple of them out."""
    result = fn(*[executor.tensor(array, copy=False) for array in arrays])
    return tuple(x.numpy() for x in result) if isinstance(result, tuple) else result.numpy()


def warm_up(way: Way, prepare: Callable[[], object] = object) -> None:
    """Hot kernels are compiled in the background, which a timing should not share a core with."""
    if jit.is_available():
        import_module(jit.LLVM)
    for _ in range(_RUNS_TO_GET_HOT):
        prepare()
        way()
    jit.wait()
