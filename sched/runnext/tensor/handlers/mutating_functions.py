"""Which calls without an op may write to an argument, and so must wait for its readers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from runnext.tensor.impl import TensorImpl

_KNOWN_MODULES = frozenset({"numpy", "numpy.linalg", "numpy.fft"})
_WRITING_PARAMETERS = frozenset({"out", "overwrite_input"})
# The last three pass their argument on to the user's own function.
_WRITING_FUNCTIONS = frozenset(
    {
        *(np.copyto, np.fill_diagonal, np.nan_to_num, np.place, np.put, np.put_along_axis),
        *(np.putmask, np.apply_along_axis, np.apply_over_axes, np.piecewise),
    }
)
_WRITING_METHODS = frozenset({"byteswap", "fill", "partition", "put", "setfield", "sort"})


def function_may_write(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    return (
        func.__module__ not in _KNOWN_MODULES
        or func in _WRITING_FUNCTIONS
        or not _WRITING_PARAMETERS.isdisjoint(kwargs)
        or len(args) > _harmless_positions(func)
    )


def method_may_write(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """`args` leaves out the array itself. Any array among them could be a positional `out`."""
    if name == "view":  # as a subclass, it keeps the memory and is no tensor
        given = (*args, *kwargs.values())
        return any(isinstance(x, type) and issubclass(x, np.ndarray) for x in given)
    maybe_out = args[1:] if name == "dot" else args
    return (
        name in _WRITING_METHODS
        or "out" in kwargs
        or any(isinstance(x, TensorImpl | np.ndarray) for x in maybe_out)
    )


@lru_cache(maxsize=1024)
def _harmless_positions(func: Callable[..., Any]) -> float:
    """How many positional arguments come before the first that `func` may write to."""
    try:
        parameters = inspect.signature(func).parameters.values()
    except ValueError:  # written in C; none of those has `out` before its third place
        return 2
    for position, parameter in enumerate(parameters):
        if parameter.name in _WRITING_PARAMETERS and parameter.kind != parameter.KEYWORD_ONLY:
            return position
    return float("inf")
