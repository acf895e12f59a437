"""Running one op on the host, outside a graph.

A large sum becomes a program of its own. The order of its terms then follows from its operand's
layout, as it does in a graph, and its rounding depends on neither the workers nor the schedule.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from runnext import ops
from runnext.core.lowlevel import Scheduler
from runnext.graph.ir import View
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import spanning
from runnext.memory.storage import Replica
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.host.execution import Execution
from runnext.tensor.host.parallel_for import run_in_parallel
from runnext.tensor.host.products import run_with
from runnext.tensor.inference import infer
from runnext.tensor.issue_info import IssueInfo, can_report, current_errstate
from runnext.tensor.lowering import rules
from runnext.tensor.lowering.calls import Call
from runnext.tensor.lowering.op_list import OpList
from runnext.tensor.lowering.routes import Route, route_on_host
from runnext.tensor.lowering.rules import SUMS
from runnext.tensor.lowering.templates import template_of
from runnext_devices.cpu import HOST


def run_on_host(
    scheduler: Scheduler, bound: BoundOp, values: Sequence[Any], info: IssueInfo | None = None
) -> Any:
    """Returns the op's new arrays. With no `info`, the op is being issued on this thread."""
    op = bound.op
    if op.pattern == ops.REDUCTION and getattr(values[0], "size", 1) > rules.MAX_NUMPY_TERMS:
        info = info or IssueInfo(CallSite(user_frame(1)), current_errstate()[0], 0.0)
        results = _sum_as_a_program(scheduler, bound, values[0], info)
        if results is not None:
            return results
    run = partial(run_in_parallel, scheduler, op.name, calls_blas=op.profile == "product")
    return run_with(scheduler, bound, values, run)


def _sum_as_a_program(
    scheduler: Scheduler, bound: BoundOp, operand: Array, info: IssueInfo
) -> tuple[Any] | None:
    """Returns the result, or None if NumPy's own call gives the bits that a graph would."""
    op, modes = bound.op, frozenset(info.errstate.values())
    if op.name not in SUMS or bound.outs or not can_report(modes):
        return None
    dispatcher = getattr(bound.inputs[0], "_dispatcher", None)
    backend = getattr(dispatcher, "large_sums", "engine")  # `parallel` has no real dispatcher
    if backend == "numpy":
        return None
    bound = BoundOp(op, [operand], bound.params)
    (layout,) = results = infer(bound, op.shape([operand.shape], bound.params))
    if not isinstance(layout, Layout) or layout.dtype.kind not in "fc":
        return None
    if route_on_host(bound, results, 0.0) is not Route.FUSED:
        return None
    block, within = spanning(operand)
    op_list, source, result = OpList(HOST), Replica(block), Replica()
    buffers = op_list.add_input(source, block.nbytes), op_list.add_buffer(result, layout.nbytes)
    call = Call(op, (View(0, within),), tuple(bound.params.items()), (View(1, layout),), False)
    op_list.rows.append((template_of(call, 0.0), buffers, (), info))
    execution = Execution(scheduler, op_list, in_numpy=backend == "reference")
    try:
        execution.run(is_nested=True)
    except BaseException:
        execution.cancel()  # it writes only memory of its own, which its job holds
        raise
    return (layout.value(result.buffer),)
