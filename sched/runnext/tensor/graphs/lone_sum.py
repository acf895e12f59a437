"""A large sum that is in no graph is a program of its own, so that it rounds as it would there."""

from typing import Any

from runnext.core.lowlevel import Scheduler
from runnext.graph.ir import View
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import spanning
from runnext.memory.storage import Replica
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.graphs.calls import Call
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.graphs.entries import form_of
from runnext.tensor.graphs.execution import Execution
from runnext.tensor.graphs.lowering import SUMS
from runnext.tensor.graphs.notes import Note, can_report
from runnext.tensor.graphs.routes import Route, route_on_host
from runnext.tensor.inference import infer
from runnext_devices.cpu import HOST


def sum_alone(
    scheduler: Scheduler, bound: BoundOp, operand: Array, note: Note
) -> tuple[Any] | None:
    """As `run_kernel` does, or None if NumPy's own call gives what a graph would."""
    op, modes = bound.op, frozenset(note.errstate.values())
    if op.name not in SUMS or bound.outs or not can_report(modes):
        return None
    dispatcher: Any = getattr(bound.inputs[0], "_dispatcher", None)
    is_watched = getattr(dispatcher, "is_watched", False)  # `parallel` has only a stand-in
    if is_watched and dispatcher.recorder is None:
        return None  # this run of race mode has no graphs
    bound = BoundOp(op, [operand], bound.params)
    (layout,) = results = infer(bound, op.shape([operand.shape], bound.params))
    if not isinstance(layout, Layout) or layout.dtype.kind not in "fc":
        return None
    if route_on_host(bound, results, 0.0) is not Route.FUSED:
        return None
    block, within = spanning(operand)
    draft, source, result = Draft(HOST), Replica(block), Replica()
    buffers = draft.add_input(source, block.nbytes), draft.add_buffer(result, layout.nbytes)
    call = Call(op, (View(0, within),), tuple(bound.params.items()), (View(1, layout),), False)
    draft.rows.append((form_of(call, 0.0), buffers, (), note))
    execution = Execution(scheduler, draft, in_numpy=is_watched)
    try:
        execution.run(is_nested=True)
    except BaseException:
        execution.cancel()  # it writes only memory of its own, which its job holds
        raise
    return (layout.value(result.buffer),)
