"""The least time that NumPy would take over an op, on a fast machine with its operands in cache."""

from math import prod
from typing import Any, NamedTuple

from runnext.tensor import ops
from runnext.tensor.fusion.tiling import is_large
from runnext.tensor.record import OpRecord

_PER_BYTE_MOVED = 0.025e-9
_PER_BYTE_IN_VECTORS = 0.125e-9  # of the result of a function that NumPy has vectorised
_PER_ELEMENT_ALONE = 4e-9
_VECTORISED = frozenset({"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "power"})
_EASY_POWERS = (2, 0.5, -1, 1)


class Worth(NamedTuple):
    moving: float  # seconds for its bytes alone
    in_all: float


def worth_of(record: OpRecord, result: Any) -> Worth | None:
    """None for a small op. `result` is its new tensor, or the one that it writes."""
    arrays = [x for x in (*record.inputs, result) if getattr(x, "shape", ())]
    if not any(is_large(x.shape) for x in arrays):
        return None
    op, moving = record.op, _PER_BYTE_MOVED * sum(prod(x.shape) * x.itemsize for x in arrays)
    if op.name in ("var", "std"):
        return Worth(moving, 6 * moving)
    last = record.inputs[-1]
    is_easy = op.name == "power" and type(last) in (int, float) and last in _EASY_POWERS
    if is_easy or op.pattern != ops.ELEMENTWISE or op.profile != "transcendental":
        return Worth(moving, moving)
    if op.name in _VECTORISED or result.itemsize < 8:
        return Worth(moving, max(moving, _PER_BYTE_IN_VECTORS * result.nbytes))
    return Worth(moving, max(moving, _PER_ELEMENT_ALONE * result.size))
