"""Routines: how an op that cannot be fused still runs without the GIL.

A routine is a C function of the engine that computes one block of the result, mostly through
NumPy's inner loops. The op's kernel gives the same bits, and runs where the routine declines.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runnext.memory.layout import Layout
from runnext.ops.float_errors import ALL_FLAGS
from runnext.ops.shapes import Params


class LoopUse(NamedTuple):
    """One of NumPy's inner loops, for the routine to call."""

    ufunc: np.ufunc
    name: str  # in warnings
    reported: int = ALL_FLAGS  # the floating-point flags that count


class Routine(NamedTuple):
    """It is called once for each block of a grid, on any thread, and gives its op's own bits."""

    name: str  # of the function, which `routines.h` lists
    shape: tuple[int, ...]  # of the grid
    block: tuple[int, ...]  # the shape of the part of it that one call computes
    strides: tuple[tuple[int, ...], ...]  # along the grid, of each operand and then each result
    dtype: np.dtype[Any]  # of the loops
    loops: tuple[LoopUse, ...]
    words: tuple[int, ...]  # the function's own arguments
    nanoseconds: float  # a rough guess at all of it, on one thread
    needs_one_blas_thread: bool = False
    # If it may fail on its values: raises NumPy's error for the operand and value that it reports.
    fail: Callable[[int, int], object] | None = None


# Takes the layouts of the operands and then the results, none of them empty.
RoutineRule: TypeAlias = Callable[[Sequence[Layout], Params], Routine | None]
