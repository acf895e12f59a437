"""One use of an op: what dispatch is asked to fold or schedule."""

from collections.abc import Sequence
from typing import Any

from runnext.core.text import line_text
from runnext.tensor.ops import Op
from runnext.tensor.shapes import Params

# Returned when a call is outside what the rows cover.
NO_ROW: Any = object()


class OpRecord:
    """The `np.errstate` in force travels with the other context variables, in the task."""

    __slots__ = ("inputs", "op", "operands", "outs", "params")

    def __init__(
        self, op: Op, inputs: Sequence[Any], params: Params, outs: Sequence[Any] = ()
    ) -> None:
        self.op = op
        self.inputs = inputs  # tensors, plain arrays and scalars
        self.params = params
        self.outs = outs  # tensors or plain arrays: none, or one for each output
        self.operands = (*inputs, *outs) if outs else inputs


def run_kernel(op: Op, xp: Any, inputs: Sequence[Any], params: Params, outs: Sequence[Any]) -> Any:
    """Returns a sequence of the op's new values, which is empty if it wrote to `outs`."""
    if outs:
        op.kernel(xp, *inputs, **params, out=outs[0] if len(outs) == 1 else tuple(outs))
        return ()
    result = op.kernel(xp, *inputs, **params)
    return (result,) if op.outputs == 1 else result


def note_origin(error: BaseException, name: str, place: tuple[str, int]) -> None:
    """An error of value surfaces at a later read, so it has to say where it came from."""
    error.add_note(f"raised by the tensor op {name!r}, issued at {line_text(*place)}")
