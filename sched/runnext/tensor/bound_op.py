"""An op with its operands and parameters: what dispatch is asked to run or schedule."""

from collections.abc import Sequence
from typing import Any

from runnext.core.lowlevel import line_text
from runnext.ops.op import Op
from runnext.ops.shapes import Params

# Returned when a call is outside what the ops cover.
NOT_HANDLED: Any = object()


class BoundOp:
    """It has no `np.errstate`: that travels in the context variables of the task that runs it."""

    __slots__ = ("inputs", "op", "operands", "outs", "params")

    def __init__(
        self, op: Op, inputs: Sequence[Any], params: Params, outs: Sequence[Any] = ()
    ) -> None:
        self.op = op
        self.inputs = inputs  # tensors, plain arrays and scalars
        self.params = params
        self.outs = outs  # tensors or plain arrays: none, or one for each output
        self.operands = (*inputs, *outs) if outs else inputs


def note_origin(error: BaseException, name: str, place: tuple[str, int]) -> None:
    """Add the op's name and line to an error, which is raised only later, at a read."""
    error.add_note(f"raised by the tensor op {name!r}, issued at {line_text(*place)}")
