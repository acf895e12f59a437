"""Describes pooling and its gradients to the C routines of `pools.c`.

They take the same steps as the NumPy kernels in `pooling`, so the size of a block changes no bit.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from runnext.memory.layout import Layout
from runnext.nn.definitions import even_length
from runnext.nn.routines import window_routine
from runnext.ops.routines import LoopUse, Routine
from runnext.ops.shapes import Params

BLOCK_BYTES = 1 << 15  # of what lies between the two passes, to stay in the first-level cache
_NANOSECONDS_A_BYTE, _NANOSECONDS_A_CALL = 0.05, 15
_MAXIMUM, _ADD = LoopUse(np.maximum, "maximum", 0), LoopUse(np.add, "add")
_DIVIDE = LoopUse(np.divide, "divide")


def lowest(dtype: np.dtype[Any]) -> Any:
    return -np.inf if dtype.kind == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def maximum(layouts: Sequence[Layout], params: Params) -> Routine | None:
    return _pool(layouts, params, (_MAXIMUM,))


def mean(layouts: Sequence[Layout], params: Params) -> Routine | None:
    return _pool(layouts, params, (_ADD, _DIVIDE))


def maximum_gradient(layouts: Sequence[Layout], params: Params) -> Routine | None:
    return _gradient("maximum gradient", layouts, params, (_MAXIMUM, _ADD), passes=3)


def mean_gradient(layouts: Sequence[Layout], params: Params) -> Routine | None:
    return _gradient("mean gradient", layouts, params, (_ADD, _DIVIDE), passes=1)


def _pool(layouts: Sequence[Layout], params: Params, loops: tuple[LoopUse, ...]) -> Routine | None:
    images, result = layouts[0], layouts[-1]
    if images.dtype.char == "g":  # a `longdouble` does not fit in `_start`
        return None
    count, height = grid = result.shape[:2]
    rows = BLOCK_BYTES // (prod(images.shape[2:]) * images.dtype.itemsize)
    return window_routine(
        "pool",
        layouts,
        params["window"],
        grid=grid,
        block=(even_length(count, rows // height), even_length(height, rows)),
        loops=loops,
        own=_start(images.dtype, loops[0]),
        nanoseconds=_nanoseconds(images, result, params),
    )


def _gradient(
    name: str, layouts: Sequence[Layout], params: Params, loops: tuple[LoopUse, ...], passes: int
) -> Routine | None:
    grad, result = layouts[0], layouts[-1]
    if grad.dtype.char not in "fd":
        return None
    count = result.shape[0]
    return window_routine(
        name,
        layouts,
        params["window"],
        grid=(count,),
        block=(even_length(count, BLOCK_BYTES * count // result.nbytes),),
        loops=loops,
        own=_start(grad.dtype, loops[0]),
        nanoseconds=passes * _nanoseconds(result, grad, params),
    )


@cache
def _start(dtype: np.dtype[Any], combine: LoopUse) -> tuple[int, ...]:
    """The value that a window starts from, as the bytes of one integer."""
    element = np.array(lowest(dtype) if combine == _MAXIMUM else 0, dtype)
    return tuple(np.frombuffer(element.tobytes().ljust(8, b"\0"), np.intp).tolist())


def _nanoseconds(images: Layout, pooled: Layout, params: Params) -> float:
    down, across = params["window"]
    calls = prod(pooled.shape[:3]) * across.taps
    between = images.nbytes * down.outputs / images.shape[1]
    combined = between * down.taps + pooled.nbytes * across.taps
    return float(_NANOSECONDS_A_CALL * calls + _NANOSECONDS_A_BYTE * combined)
