"""What a tape can tell about a call of a NumPy function that has no op, and so runs as it is."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from runnext.autodiff.nests import leaves, with_leaves
from runnext.autodiff.rules import manipulation, reductions
from runnext.autodiff.rules.rule import IDENTITY, Rule
from runnext.memory.layout import Array, overlaps_itself
from runnext.ops.op import Dims
from runnext.ops.shapes import Params
from runnext.tensor.autograd_hooks import FallbackCall
from runnext.tensor.impl import TensorImpl
from runnext.tensor.tensor import Tensor
from runnext_devices.host_arrays import require_plain_elements


class Derivation(NamedTuple):
    """One result of a call, as if an op with these operands and rules had made it."""

    operands: Sequence[Any]
    rules: Sequence[Rule]  # for the first operands; the others are constants
    params: Params = MappingProxyType({})
    shape: Dims | None = None  # of the part of the result that the rules take, if not all


def derivations_of(call: FallbackCall, result: Any) -> list[Derivation]:
    """One for each of the first values in `result`. The others have no gradient."""
    describe = None if call.may_write else _DESCRIBERS.get(call.fn)
    if describe is None:
        return []
    for array in call.plain:  # the rules know nothing of a mask, for one
        require_plain_elements(array)
    return describe(call, result)


def written_by(call: FallbackCall) -> list[TensorImpl]:
    """What a tape holds is given out read-only, which a ufunc's `at` may ignore."""
    if not call.may_write:
        return []
    return [
        tensor
        for value, tensor in call.tensors
        if isinstance(value, np.ndarray)
        and (value is call.args[0] if call.name == "at" else value.flags.writeable)
    ]


def values_in(result: Any) -> Iterator[Any]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from values_in(item)
    else:
        yield result


def is_plain_value(value: Any) -> bool:
    """Whether it is no tensor, and holds numbers that could have had a gradient."""
    if type(value) is Tensor:
        return False
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fc"
    return isinstance(value, float | complex) or hasattr(value, "__array__")


def is_writable_value(array: Any) -> bool:
    return bool(is_plain_value(array) and array.flags.writeable)


def _tensors_by_id(call: FallbackCall) -> dict[int, Any]:
    """By the id of the value that the function is given in each one's place."""
    return {id(value): tensor for value, tensor in call.tensors}


def _first_tensor(call: FallbackCall) -> Any:
    return _tensors_by_id(call).get(id(call.args[0])) if call.args else None


_signature = cache(inspect.signature)


def _arguments(call: FallbackCall) -> inspect.BoundArguments:
    return _signature(call.fn).bind(*call.args, **call.kwargs)


def _moved(call: FallbackCall, result: Any) -> list[Derivation]:
    """Each element of the result is one of the first argument's, or 0.

    Called on the elements' numbers, such a function shows where it takes each from.
    """
    if (source := _first_tensor(call)) is None or type(result) is not Tensor:
        return []
    if any(result._storage is tensor._storage for _, tensor in call.tensors):  # a view
        return []
    options = [x.upper() for x in (*call.args, *call.kwargs.values()) if isinstance(x, str)]
    if "K" in options and overlaps_itself(source._final_layout()):  # which has no order in memory
        return []
    numbers = _numbered(np.asarray(call.args[0]))
    fn = getattr(np.ndarray, call.fn) if isinstance(call.fn, str) else call.fn
    moved = np.asarray(fn(numbers, *call.args[1:], **call.kwargs))
    # A broadcast result has each of its elements once in memory, and so in its accumulator.
    once = tuple(slice(None if stride else 1) for stride in result._final_layout().strides)
    positions = source._dispatcher.own(np.array(moved[once]))
    return [Derivation([source, positions], [manipulation.FROM_POSITIONS], shape=positions.shape)]


def _numbered(model: Array) -> Array:
    """From 1 in C order, but laid out like `model`, as the orders "A" and "K" go by that."""
    fields = [("number", np.intp), *[("gap", np.intp)] * (not model.flags.forc)]
    numbers = np.empty_like(model, fields)["number"]
    numbers[...] = np.arange(1, model.size + 1).reshape(model.shape)
    return numbers


def _joined(count: int, call: FallbackCall, result: Any) -> list[Derivation]:
    """The result has each element of the arrays in the first `count` arguments exactly once.

    As in `_moved`, the function is called on numbers. Constants are given the number 0.
    """
    bound, tensors = _arguments(call), _tensors_by_id(call)
    operands: list[Any] = []
    ends = [1]

    def numbered(value: Any) -> Array:
        if (tensor := tensors.get(id(value))) is None:
            return np.zeros(np.shape(value), np.intp)
        operands.append(tensor)
        ends.append(ends[-1] + tensor.size)
        return np.arange(ends[-2], ends[-1]).reshape(tensor.shape)

    for name, nest in [*bound.arguments.items()][:count]:
        bound.arguments[name] = with_leaves(nest, map(numbered, leaves(nest)))
    for name in ("dtype", "casting"):
        bound.arguments.pop(name, None)
    assert callable(call.fn)
    numbers = call.fn(*bound.args, **bound.kwargs).ravel().astype(np.intp)  # `[]` makes floats
    positions = np.empty(ends[-1], np.intp)
    positions[numbers] = np.arange(numbers.size)
    params = {"positions": result._dispatcher.own(positions), "starts": ends}
    return [Derivation(operands, [manipulation.FROM_JOINED] * len(operands), params)]


def _unstacked(call: FallbackCall, result: Any) -> list[Derivation]:
    """The parts of a vector are scalars, which are copies. Those of other arrays are views."""
    if (source := _first_tensor(call)) is None or source.ndim != 1:
        return []
    return [Derivation([source[index, ...]], [IDENTITY]) for index in range(len(result))]


def _averaged(call: FallbackCall, result: Any) -> list[Derivation]:
    given, tensors = _arguments(call).arguments, _tensors_by_id(call)
    arrays = [x for x in (given["a"], given.get("weights")) if x is not None]
    operands = [tensors[id(x)] if id(x) in tensors else np.asarray(x) for x in arrays]
    axis = given.get("axis")
    params = {"axis": None if axis is None else tuple(np.ravel(axis).tolist())}
    return [Derivation(operands, rules, params) for rules in reductions.AVERAGE[len(operands)]]


_MOVES = (
    *(np.take_along_axis, np.repeat, np.tile, np.tril, np.triu, np.diag, np.delete, np.resize),
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.transpose, np.broadcast_to),
    *(np.atleast_1d, np.atleast_2d, np.atleast_3d, operator.getitem),
    *("repeat", "compress", "reshape", "ravel", "flatten", "squeeze", "transpose"),
)
# The first four have ops, and come here only for calls that those leave out, as with a number.
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block)

_DESCRIBERS: dict[Any, Callable[[FallbackCall, Any], list[Derivation]]] = {
    **dict.fromkeys(_MOVES, _moved),
    **dict.fromkeys(_JOINS, partial(_joined, 1)),
    np.append: partial(_joined, 2),
    np.unstack: _unstacked,
    np.average: _averaged,
}
