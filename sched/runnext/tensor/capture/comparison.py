"""How two recordings of one function differ."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from runnext.core.lowlevel import line_text
from runnext.tensor.capture.steps import CaptureStep
from runnext.tensor.capture.structure import is_same
from runnext.tensor.tensor import Tensor

# For a buffer's number: the tensor that was reached, or the constant, or neither.
Given: TypeAlias = Callable[[int], tuple[Tensor | None, Tensor | None]]


def difference(first: CaptureStep | None, second: CaptureStep, before: Given, now: Given) -> str:
    """What the function does in the second step, if it is not what it did in the first."""
    name = second.call.op.name
    if first is None:
        return f"calls {name!r} in its second call, after as many ops as its first call had"
    if first.call.op is not second.call.op:
        other = f"{first.call.op.name!r} at {line_text(*first.site.place)}"
        return f"calls {name!r} in its second call, where its first called {other}"
    for a, b in zip(first.scalars, second.scalars, strict=False):
        if not is_same(a, b):
            return f"gives {name!r} the number {a!r} in one call, and {b!r} in the next"
    for ours, theirs in zip(first.operands, second.operands, strict=False):
        (reached, constant), (reached_now, constant_now) = before(ours.buffer), now(theirs.buffer)
        if constant is not None and constant_now is not None:
            if not _are_equal(constant, constant_now):
                return f"gives {name!r} an array whose values differ from one call to the next"
        elif (None if reached is None else reached._storage, constant is None) != (
            None if reached_now is None else reached_now._storage,
            constant_now is None,
        ):
            return f"gives {name!r} another tensor in its second call than in its first"
    if first.call != second.call or first.moves != second.moves:
        return f"gives {name!r} other operands or arguments in its second call than in its first"
    return ""


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Only large read-only arrays can be equal and lie apart."""
    blocks = [next(iter(x._storage.replicas.values())).buffer for x in (a, b)]
    return a._storage is b._storage or bool(np.array_equal(*blocks))
