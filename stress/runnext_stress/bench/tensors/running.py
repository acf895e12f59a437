"""Running a benchmark's NumPy function on tensors."""

from collections.abc import Callable
from typing import Any

import runnext


def on_tensors(executor: runnext.Executor, fn: Callable[..., Any], *arrays: Any) -> Any:
    """Arrays in, and an array or a tuple of them out."""
    result = fn(*[executor.tensor(array, copy=False) for array in arrays])
    return tuple(x.numpy() for x in result) if isinstance(result, tuple) else result.numpy()
