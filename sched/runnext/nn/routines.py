"""Describes a sliding window to a C routine, as the list of integers that `windows.h` reads."""

from collections.abc import Sequence

from runnext.memory.layout import Layout
from runnext.nn.windows import Window
from runnext.ops.op import Dims
from runnext.ops.routines import LoopUse, Routine

_AXES, _OWN_WORDS = 4, 6
_LARGEST = 1 << 30  # of a slide's numbers, so that their products fit in a word


def window_routine(
    name: str,
    layouts: Sequence[Layout],
    window: Window,
    *,
    grid: Dims,
    block: Dims,
    loops: tuple[LoopUse, ...],
    own: Sequence[int],
    nanoseconds: float,
    needs_one_blas_thread: bool = False,
) -> Routine | None:
    """`own` is the routine's further integers. Returns None for operands that it cannot take."""
    dtype, words = layouts[0].dtype, [*window[0], *window[1]]
    if any(x.dtype != dtype for x in layouts) or max(map(abs, words)) > _LARGEST:
        return None
    words += dtype.itemsize, *own, *[0] * (_OWN_WORDS - len(own))
    for shape, _, strides, *_ in layouts:
        missing = _AXES - len(shape)
        words += *[1] * missing, *shape, *[0] * missing
        words += [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    still = ((0,) * len(grid),) * len(layouts)
    return Routine(
        name, grid, block, still, dtype, loops, tuple(words), nanoseconds, needs_one_blas_thread
    )
