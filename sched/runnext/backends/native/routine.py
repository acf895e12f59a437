"""A library call that has a routine, compiled to one stage.

A routine is a C function that computes one block of an op that cannot be fused, such as a product.
"""

from collections.abc import Mapping
from math import prod

from runnext.backends.native.extension import END, NO_NODE, ROUTINE, is_available, kernels
from runnext.backends.native.grid import Grid
from runnext.backends.native.loops import loop_of
from runnext.core.lowlevel import GOVERNOR
from runnext.graph.ir import LibraryCall, Scalar
from runnext.memory.layout import Array
from runnext.ops.routines import Routine

_REPORT_BYTES = 9  # as `report_failure` writes them


def can_run(routine: Routine | None) -> bool:
    """Where BLAS keeps its number of threads for each thread, as MKL does, products cannot.

    A helper joins a job in C, and cannot change its own setting there.
    """
    return (
        routine is not None
        and is_available()
        and all(loop_of(x.ufunc, routine.dtype) for x in routine.loops)
        and not (routine.needs_one_blas_thread and GOVERNOR.is_per_thread())
    )


class NativeRoutine:
    """It stands where a `NativeKernel` does. Its loops' origins count from `first`."""

    identity = b""
    scalars: tuple[Scalar, ...] = ()
    partial_bytes = 0
    promotion = None

    def __init__(self, call: LibraryCall, blocks: Mapping[int, int], first: int) -> None:
        routine, views = call.routine, (*call.inputs, *call.outputs)
        assert routine is not None
        places = _REPORT_BYTES if routine.fail else len(routine.loops)
        self.origins = [*range(first, first + places)]
        self._fail = routine.fail
        self.nanoseconds = routine.nanoseconds
        grid = Grid(tuple(range(len(routine.shape))), routine.shape, routine.block)
        words, tiles = grid.encode(len(views), len(views), self.nanoseconds / prod(routine.shape))
        for (buffer, layout), strides in zip(views, routine.strides, strict=True):
            words += blocks[buffer], layout.offset, *strides
        loops = [loop_of(x.ufunc, routine.dtype) for x in routine.loops]
        if not (function := kernels.find_function(routine.name)):
            raise KeyError(f"there is no routine {routine.name!r}")
        own = [function, len(loops)]
        own += [word for loop in loops if loop for word in loop.words] + [*routine.words]
        code = len(views), 0, 0, 0, 0, ROUTINE, 3 + len(own), NO_NODE, *own, END, 3, NO_NODE
        self.stages = [(kernels.make_stage(tuple(words), kernels.make_code(code, None)), tiles)]

    def failure(self, flags: Mapping[int, int]) -> Exception | None:
        """After a run, whose `flags` are by origin."""
        if self._fail and self.origins[0] in flags:
            operand, *value = [flags.get(x, 0) for x in self.origins]
            try:
                self._fail(operand - 1, int.from_bytes(value, "little", signed=True))
            except Exception as error:
                return error.with_traceback(None)
        return None


def stream_product(a: Array, b: Array, result: Array) -> bool:
    """The engine's own product of float32, for a piece that is computed outside a graph.

    False if it is left to BLAS. It decides as the routine "product" does, for the same bits.
    """
    return is_available() and kernels.stream_product(a, b, result)
