"""Numba's `parallel=True` on a program's own source."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np

from runnext_devices.environment import is_switched_off
from runnext_stress.bench.check import agrees
from runnext_stress.bench.model import is_installed

_STALL_ITS_COMPILER = {"conjugate_gradient_2d"}  # for minutes, in Numba 0.68


def is_wanted() -> bool:
    return not is_switched_off("RUNNEXT_BENCH_NUMBA") and is_installed("numba")


@contextmanager
def threads(workers: int) -> Iterator[None]:
    numba = import_module("numba")
    before = numba.get_num_threads()
    numba.set_num_threads(min(workers, numba.config.NUMBA_NUM_THREADS))
    try:
        yield
    finally:
        numba.set_num_threads(before)


@cache
def _jitted_module(module: str) -> dict[str, Any]:
    """A copy of its globals, in which each of its functions is jitted.

    Numba keeps the code on disk, or the process of each size would compile it again.
    """
    jit, names = (
        import_module("numba").njit(parallel=True, cache=True),
        dict(vars(import_module(module))),
    )
    for name, fn in names.items():
        if isinstance(fn, FunctionType) and fn.__module__ == module:
            names[name] = jit(FunctionType(fn.__code__, names, name, fn.__defaults__))
    return names


def _like(expected: Any, got: Any) -> Any:
    """Numba returns Python's scalars, and has its own rules for dtypes."""
    if isinstance(expected, tuple):
        return tuple(map(_like, expected, got))
    return np.asarray(got, expected.dtype)[()]


def attempt(fn: Callable[..., Any], arguments: list[Any], expected: Any) -> Callable[[], Any] | str:
    """A way to run it, or why there is none."""
    if fn.__name__ in _STALL_ITS_COMPILER:
        return "Numba does not finish compiling it"
    jitted = _jitted_module(fn.__module__)[fn.__name__]

    def way() -> Any:
        return _like(expected, jitted(*arguments))

    with warnings.catch_warnings(action="ignore"):
        try:
            got = way()
        except Exception:  # its compiler raises many types
            return "Numba cannot compile it"
    return way if agrees(expected, got) else "Numba gives a wrong result"
