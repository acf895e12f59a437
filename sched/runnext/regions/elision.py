"""NumPy's temporary elision, and the cases in which it changes a result.

An operator may write its result over a large operand that nothing else refers to. The result then
has that operand's memory order, and if that is the right operand, the two are swapped. Whether this
happens depends on reference counts and on the platform, so a region leaves such cases to NumPy.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runnext.regions import vocabulary
from runnext.regions.steps import Known, Pending
from runnext.regions.tensor_steps import Selection
from runnext.tensor.tensor import Tensor

_FEWEST_BYTES = 256 * 1024
_COMMUTATIVE = (operator.add, operator.mul, operator.and_, operator.or_, operator.xor)


def may_differ_in_place(
    step: Pending, args: Sequence[Any], result: Any, is_new: Callable[[Any], bool]
) -> bool:
    """`is_new` says whether a tensor is the whole of an array that the region makes."""
    *args, result = [x.filled if type(x) is Selection else x for x in (*args, result)]
    if result.nbytes < _FEWEST_BYTES or any(np.shape(x) not in ((), result.shape) for x in args):
        return False
    for at in range(2 if step.fn in _COMMUTATIVE else 1):
        x, source = args[at], step.args[at]
        is_alike = type(x) is Tensor and (x.shape, x.dtype) == (result.shape, result.dtype)
        if not (is_alike and step.temporaries[at] and (type(source) is Known or is_new(x))):
            continue
        if _steps(x) != _steps(result):
            return True
        if at == 1:  # with a fused multiply-add, a complex product depends on the order
            return step.fn is operator.mul and _has_two_parts(step.args[0], args[0])
        if type(source) is Pending and source.fn in vocabulary.UFUNC_OF:
            break  # NumPy reuses the left operand, and never looks at the right
    return False


def _steps(tensor: Any) -> list[int]:
    layout = tensor._final_layout()
    return [step for step, size in zip(layout.strides, layout.shape, strict=True) if size > 1]


def _has_two_parts(source: Any, value: Any) -> bool:
    if type(source) is Known and source.is_literal:
        return bool(value.real and value.imag)
    return bool(np.dtype(getattr(value, "dtype", type(value))).kind == "c")
