"""One use of an op: what dispatch is asked to fold or schedule."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from runnext.tensor.ops import Op
from runnext.tensor.shapes import Params


@dataclass(slots=True)
class OpRecord:
    """The `np.errstate` in force travels with the other context variables, in the task."""

    op: Op
    inputs: Sequence[Any]  # tensors, plain arrays and scalars
    params: Params
    outs: Sequence[Any] = ()  # tensors or plain arrays: none, or one for each output


def run_kernel(op: Op, xp: Any, inputs: Sequence[Any], params: Params, outs: Sequence[Any]) -> Any:
    """Returns a sequence of the op's new values, which is empty if it wrote to `outs`."""
    if outs:
        op.kernel(xp, *inputs, **params, out=outs[0] if len(outs) == 1 else tuple(outs))
        return ()
    result = op.kernel(xp, *inputs, **params)
    return (result,) if op.outputs == 1 else result


def source_line() -> tuple[str, int]:
    """The file and line of the user's code that is issuing an op."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("runnext.", "numpy.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def note_origin(error: BaseException, op: Op, source: tuple[str, int]) -> None:
    """An error of value surfaces at a later read, so it has to say where it came from."""
    error.add_note(f"raised by the tensor op {op.name!r}, issued at {source[0]}:{source[1]}")
