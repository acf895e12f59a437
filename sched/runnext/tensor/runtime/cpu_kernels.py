"""Running one op on the host, now that its operands are there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from runnext import ops
from runnext.core.lowlevel import Scheduler
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.graphs import lowering
from runnext.tensor.graphs.lone_sum import sum_alone
from runnext.tensor.graphs.notes import Note, current_errstate
from runnext.tensor.runtime.parallel_for import run_in_parallel
from runnext.tensor.runtime.products import run_with


def run_on_host(
    scheduler: Scheduler, bound: BoundOp, values: Sequence[Any], note: Note | None = None
) -> Any:
    """As `run_kernel` does. With no `note`, the op is being issued on this thread."""
    op = bound.op
    if op.pattern == ops.REDUCTION and getattr(values[0], "size", 1) > lowering.MAX_NUMPY_TERMS:
        note = note or Note(CallSite(user_frame(1)), current_errstate()[0], 0.0)
        results = sum_alone(scheduler, bound, values[0], note)
        if results is not None:
            return results
    run = partial(run_in_parallel, scheduler, op.name, calls_blas=op.profile == "product")
    return run_with(scheduler, bound, values, run)
