"""What a tape can tell about a call with no op."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from runnext.autodiff.graph import Edge, Node, Saved, form_of, layout_of
from runnext.autodiff.rules.moving import FROM_POSITIONS
from runnext.memory.layout import Array, overlaps_itself
from runnext.tensor.autograd_hooks import FallbackCall
from runnext.tensor.impl import TensorImpl
from runnext.tensor.tensor import Tensor

# Each element of their result is one of their first argument's, or 0.
_MOVING = frozenset(
    {
        *(np.take_along_axis, np.repeat, np.tile, np.tril, np.triu, np.diag, np.delete, np.resize),
        *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.transpose, np.broadcast_to),
        *(np.atleast_1d, np.atleast_2d, np.atleast_3d, operator.getitem),
        *("repeat", "compress", "reshape", "ravel", "flatten", "squeeze", "transpose"),
    }
)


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


def first_of(call: FallbackCall) -> Any:
    return next((x for value, x in call.tensors if call.args and value is call.args[0]), None)


def explain_as_move(node: Node, call: FallbackCall, source: TensorImpl) -> None:
    """If the function only moves elements, it shows where from when it is given their numbers."""
    if call.fn not in _MOVING or call.may_write:
        return
    options = [x.upper() for x in (*call.args, *call.kwargs.values()) if isinstance(x, str)]
    if "K" in options and overlaps_itself(source._final_layout()):  # which has no order in memory
        return
    numbers = _numbered(np.asarray(call.args[0]))
    fn = getattr(np.ndarray, call.fn) if isinstance(call.fn, str) else call.fn
    moved, layout = np.asarray(fn(numbers, *call.args[1:], **call.kwargs)), layout_of(node.form)
    # A result that is broadcast has each of its elements once in memory, and so in its tally.
    once = tuple(slice(None if stride else 1) for stride in layout.strides)
    positions = source._dispatcher.own(np.array(moved[once]))
    node.form = layout._replace(shape=positions.shape)
    node.edges = [Edge(0, node.edges[0].node, form_of(source), FROM_POSITIONS)]
    node.forms, node.saved = [form_of(source)], {1: Saved(positions, 0)}


def _numbered(model: Array) -> Array:
    """From 1 in C order, but laid out like `model`, as the orders "A" and "K" go by that."""
    fields = [("number", np.intp), *[("gap", np.intp)] * (not model.flags.forc)]
    numbers = np.empty_like(model, fields)["number"]
    numbers[...] = np.arange(1, model.size + 1).reshape(model.shape)
    return numbers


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
