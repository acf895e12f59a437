"""Whether an op can run on the thread that issues it, and whether it has to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runnext.core.lowlevel import (
    Task,
)
from runnext.memory.ndarrays import SMALL_BYTES
from runnext.tensor import access
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.graphs.pending import PendingGraph
from runnext.tensor.impl import TensorImpl
from runnext_devices.sync.awaiting import in_event_loop


def is_plain(operand: Any) -> bool:
    """Whether the user can change its memory with no op, through a NumPy array."""
    if isinstance(operand, TensorImpl):
        return operand._storage.is_exposed()
    return isinstance(operand, np.ndarray)


def values_now(bound: BoundOp) -> list[Any] | None:
    """The operands as NumPy would have them, or None if the op has anything to wait for."""
    values = []
    for x in bound.operands:
        if isinstance(x, TensorImpl):
            if (replica := access.settled_replica(x._storage)) is None:
                return None
            x = access.value_in(x, replica.buffer)
        values.append(x)
    for out in bound.outs:
        if isinstance(out, TensorImpl) and not access.has_no_readers(out._storage):
            return None
    return values


def must_finish(bound: BoundOp) -> bool:
    """Whether an op with a plain operand has to end before the call returns.

    The user may change plain memory at any time. So an op that writes to it ends at once, and so
    does one that reads too much of it to copy. A read-only array can change too, through another
    view or map. But an op on one takes a copy rather than wait for a future or a task of the
    user's.
    """
    if any(map(is_plain, bound.outs)):
        return True
    if in_event_loop():  # which a copy holds up for less time than the op and its inputs would
        return False
    reads_much = False
    for operand in filter(is_plain, bound.inputs):
        if isinstance(operand, TensorImpl):
            if operand._final_layout().nbytes > SMALL_BYTES:
                return True
        elif operand.nbytes > SMALL_BYTES:
            if operand.flags.writeable:
                return True
            reads_much = True
    return reads_much and waits_only_for_ops(bound.inputs, bound.outs)


def waits_only_for_ops(inputs: Sequence[Any], outs: Sequence[Any] = ()) -> bool:
    """Whether an op on these depends on none of the user's tasks and futures, so a wait is safe."""
    works = [w for x in outs if isinstance(x, TensorImpl) for w in [*x._storage.history.reads]]
    stack = [work.done for work in works]
    for x in (*inputs, *outs):
        if isinstance(x, TensorImpl):
            stack += access.unfinished(x)
    seen = set()
    while stack:
        if (future := stack.pop())._done or future in seen:
            continue
        if not isinstance(future, Task) or future._is_users():
            return False
        seen.add(future)
        if isinstance(future, PendingGraph):  # first, as sealing moves these to its inputs
            stack += [*future.awaited]
        stack += future._inputs
    return True
