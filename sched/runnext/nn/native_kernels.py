"""Runs an op's routine, which is its C function, as its kernel outside a graph.

A single op and a replayed graph then run the same code, and so give the same bits.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from runnext.backends import native
from runnext.graph.ir import LibraryCall, View
from runnext.memory.layout import Array, Layout
from runnext.ops.float_errors import report_flags
from runnext.ops.op import Op
from runnext.ops.pieces import RunPieces, run_serially
from runnext.ops.routines import Routine, RoutineRule


def with_routine(op: Op, rule: RoutineRule) -> Op:
    """The op with a kernel that tries the routine first. Its old kernel serves the other cases."""

    def kernel(xp: Any, *operands: Any, run_pieces: RunPieces = run_serially, **params: Any) -> Any:
        if xp is np and native.is_available() and all(map(_suits_loops, operands)):
            shape: Any = op.shape([x.shape for x in operands], params)
            result = Layout.dense(shape, dtype_of(xp, *operands).dtype)
            routine = rule([*map(Layout.of, operands), result], params) if result.nbytes else None
            if routine is not None and (program := _compiled(routine)) is not None:
                arrays = [*operands, np.empty(shape, result.dtype)]
                _run(routine, program, arrays, run_pieces)
                return arrays[-1]
        return op.kernel(xp, *operands, run_pieces=run_pieces, **params)

    assert op.meta_kernel is not None
    dtype_of: Callable[..., Any] = op.meta_kernel
    return replace(op, kernel=kernel, routine=rule)


def _suits_loops(array: Array) -> bool:
    return bool(array.size) and array.flags.aligned and array.dtype.isnative


@lru_cache(maxsize=256)
def _compiled(routine: Routine) -> native.NativeProgram | None:
    # Here it is `run_pieces` that holds BLAS to one thread.
    if not native.can_run(routine._replace(needs_one_blas_thread=False)):
        return None
    blocks = range(len(routine.strides))
    *inputs, output = (View(x, Layout((), routine.dtype, ())) for x in blocks)
    call = LibraryCall(tuple(inputs), (output,), routine=routine)
    return native.NativeProgram([native.NativeRoutine(call, {x: x for x in blocks}, 0)], ())


def _run(
    routine: Routine, program: native.NativeProgram, arrays: Sequence[Array], run_pieces: RunPieces
) -> None:
    bound = program.bind(native.kernels.addresses_of(*arrays), ())

    def run_tile(held: object, tile: int) -> None:
        """It holds the arrays, since after a second Ctrl-C it may outlive the call."""
        native.kernels.run_tile(bound.stages[0], tile)

    run_pieces(partial(run_tile, arrays, tile) for tile in range(program.tiles[0]))
    for loop, flags in bound.errors():
        report_flags(
            flags & routine.loops[loop].reported, routine.loops[loop].name, np.geterr(), _warn
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
