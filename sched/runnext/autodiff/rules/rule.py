"""A rule: a function that gives one operand's gradient, and whose parameters say what it needs.

| Parameter | Value |
|---|---|
| `grad` | The gradient of the op's result. It always comes first. |
| `a`, `b`, `c` | The first three operands |
| `others` | A list of all operands but this one |
| `result`, `second` | The op's first and second results |
| `call` | The op's parameters and its operands' shapes, which cost nothing to keep |

A tape saves only the values that a rule names. What a rule returns is summed or broadcast to the
operand's shape, and cast to its dtype.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from runnext.autodiff.graph import Saved
from runnext.ops.op import Dims
from runnext.ops.shapes import Params
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.tensor import Tensor

_POSITIONS = {"a": 0, "b": 1, "c": 2, "result": -1, "second": -2}  # as in `Node.saved`


class OpCall:
    """What a tape kept of one call of an op."""

    __slots__ = ("memo", "params", "position", "saved", "shapes")

    def __init__(self, params: Params, shapes: Sequence[Dims], saved: Mapping[int, Any]) -> None:
        self.params = params
        self.shapes = shapes
        self.saved = saved
        self.position = 0  # of the operand whose gradient is being made
        self.memo: Any = None  # for a rule to work something out once for all operands

    @property
    def shape(self) -> Dims:
        return self.shapes[self.position]


class Rule:
    def __init__(self, fn: Callable[..., Any], unless: Callable[[BoundOp], Any] | None = None):
        self._fn = fn
        self._names = list(inspect.signature(fn).parameters)[1:]
        self.unless = unless  # says for which calls there is no gradient after all

    def saves(self, position: int, operands: int) -> list[int]:
        named = [_POSITIONS[name] for name in self._names if name in _POSITIONS]
        others = range(operands if "others" in self._names else 0)
        return [*named, *(other for other in others if other != position)]

    def for_result(self, number: int) -> "Rule":
        return self

    def __call__(self, grad: Any, call: OpCall, position: int) -> Any:
        call.position = position
        return self._fn(grad, *[_argument(name, call) for name in self._names])


class RuleByResult(Rule):
    """For an op with several results. Each has a rule, and the operand's gradient is their sum."""

    def __init__(self, *fns: Callable[..., Any]) -> None:
        self._rules = [*map(Rule, fns)]
        self.unless = None

    def saves(self, position: int, operands: int) -> list[int]:
        return [x for rule in self._rules for x in rule.saves(position, operands)]

    def for_result(self, number: int) -> Rule:
        return self._rules[number]


IDENTITY = Rule(lambda grad: grad)

# By an op's name: a rule for each operand in turn. A single one that is no tuple serves them all.
Rules: TypeAlias = dict[str, Any]


def as_array(tensor: Any) -> Any:
    """A scalar as a 0-d array, whose views need no value."""
    layout = tensor._layout_now()
    if layout is None and not tensor._shape_now():
        layout = tensor._final_layout()
    return tensor._view(layout._replace(scalar=False)) if layout and layout.scalar else tensor


def widened(grad: Any) -> Any:
    """In float16, a count overflows at 65,520 and a sum of ones stops at 2,048."""
    return grad.astype(np.float32) if grad.dtype.char == "e" else grad


def in_type_of(model: Any, value: Any) -> Any:
    """So that an operand equals the result that was picked from it, and then rounded."""
    return (
        value.astype(model.dtype, copy=False) if isinstance(value, Tensor | np.generic) else value
    )


def _argument(name: str, call: OpCall) -> Any:
    if name == "call":
        return call
    if name == "others":
        return [_value(call.saved[x]) for x in range(len(call.shapes)) if x != call.position]
    return _value(call.saved[_POSITIONS[name]])


def _value(saved: Any) -> Any:
    return as_array(saved.tensor) if isinstance(saved, Saved) else saved
