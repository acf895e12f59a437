"""Recording a NumPy function that has no op, if the form of its result needs no values."""

import operator
import pickle
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from runnext.memory.layout import Layout, address, axis_order, extent
from runnext.ops.costs import per_element
from runnext.ops.op import Dims, Op
from runnext.tensor.autograd_hooks import FallbackCall, listeners_of
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.capture_hooks import Listener
from runnext.tensor.handlers.binding import as_operand
from runnext.tensor.impl import TensorImpl


def _functions(names: str) -> list[Any]:
    return [getattr(np, name) for name in names.split()]


# They give views of their arguments, or facts about their forms.
_WITHOUT_VALUES = frozenset(
    _functions(
        """split array_split hsplit vsplit dsplit unstack rot90 rollaxis atleast_1d atleast_2d
        atleast_3d result_type iscomplexobj isrealobj"""
    )
) | {np.lib.stride_tricks.sliding_window_view, "view"}
# They give one array, whatever the values of so many first arguments are, and write to none.
_OPERANDS: dict[Any, int] = {
    **dict.fromkeys(_functions("tile repeat tril triu diag delete resize nan_to_num"), 1),
    **dict.fromkeys(_functions("sinc angle unwrap gradient partition argpartition"), 1),
    **dict.fromkeys(("repeat", "argpartition", operator.getitem), 1),
    # Views of an array, and copies of a scalar.
    **dict.fromkeys(_functions("reshape ravel expand_dims broadcast_to squeeze transpose"), 1),
    **dict.fromkeys(_functions("flip real imag"), 1),
    **dict.fromkeys(("reshape", "ravel", "flatten", "squeeze", "transpose", getattr), 1),
    **dict.fromkeys(_functions("cross inner vdot kron convolve correlate append"), 2),
    **dict.fromkeys(_functions("isclose isin searchsorted digitize polyval"), 2),
    np.interp: 3,
}


def record(
    recording: Listener,
    name: str,
    fn: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """A string names a method of the first argument."""
    result = NOT_HANDLED
    if fn is np.take_along_axis:
        result = _take_along_axis(*args, **kwargs)
    elif fn == "fill" and len(args) == 2 and not np.ndim(args[1]):
        args[0][...], result = args[1], None
    elif fn is np.copyto and len(args) == 2 and not kwargs:
        np.copyto(np.empty(0, args[0].dtype), _number_or_empty(args[1]))  # for its errors of type
        args[0][...], result = args[1], None
    elif fn in _WITHOUT_VALUES or fn in _OPERANDS:
        result = _by_its_form(name, fn, args, kwargs)
    if result is NOT_HANDLED:
        advice = "; to pick by a tensor, use `np.take`" * (fn is operator.getitem)
        recording.refuse(f"calls {name!r} in a way that needs the values of tensors{advice}")
    return result


def stand_in(operand: Any) -> Any:
    """For a tensor, zeros with its layout. Pages that are never touched take no memory."""
    if not isinstance(operand, TensorImpl):
        return operand
    layout = operand._final_layout()
    low, high = extent(layout) if layout.nbytes else (0, 0)
    return layout._replace(offset=layout.offset - low).value(np.zeros(high - low, np.uint8))


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    np.take_along_axis(stand_in(arr), stand_in(indices), axis)  # for its errors
    if not isinstance(arr, TensorImpl):
        arr = indices._dispatcher.detach(np.asarray(arr))
    if axis is None:
        return arr.reshape(-1)[indices]
    key = [*np.ix_(*map(np.arange, arr.shape))]
    key[axis] = indices
    return arr[tuple(key)]


def _number_or_empty(value: Any) -> Any:
    return np.empty(0, value.dtype) if hasattr(value, "dtype") else value


def _by_its_form(name: str, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if fn in (np.result_type, np.atleast_1d, np.atleast_2d, np.atleast_3d):
        operands = [*args]
    else:
        operands = [*map(as_operand, args[: _OPERANDS.get(fn, 1)])]
    rest, named = args[len(operands) :], kwargs.values()
    may_write = fn is np.nan_to_num and (rest or "copy" in kwargs)
    if may_write or _holds_a_tensor((rest, *named)) or any(x is NOT_HANDLED for x in operands):
        return NOT_HANDLED
    call = PartialCall(fn, _frozen(rest), _frozen((*kwargs.items(),)))
    values = [*map(stand_in, operands)]
    pairs = [x for x in zip(operands, values, strict=True) if isinstance(x[0], TensorImpl)]
    with np.errstate(all="ignore"):
        sample = call.on(*values)
    if (views := _as_views(sample, pairs, is_expected=fn in _WITHOUT_VALUES)) is not NOT_HANDLED:
        return views
    if not isinstance(sample, np.ndarray | np.generic) or not pairs:
        return NOT_HANDLED
    dispatcher = pairs[0][0]._dispatcher
    for array in (*rest, *named):
        if isinstance(array, np.ndarray):
            dispatcher.synchronize(array, to_write=False)
    axes = None if isinstance(sample, np.generic) else tuple(axis_order(sample.copy("K").strides))
    params = {"form": (sample.shape, sample.dtype, axes), "call": call}
    # A tape takes it for the call that it stands for, which may have a gradient.
    described = FallbackCall(
        name, fn, (*values, *rest), kwargs, [x[::-1] for x in pairs], [], False
    )
    notes = [tape.before_call(described) for tape in listeners_of(operands)]
    result = dispatcher.dispatch(BoundOp(_op_named(name), operands, params))
    for note in notes:
        note(result)
    return result


def _as_views(sample: Any, pairs: list[tuple[Any, Any]], *, is_expected: bool) -> Any:
    if type(sample) in (list, tuple):
        views = [_as_views(x, pairs, is_expected=is_expected) for x in sample]
        return NOT_HANDLED if any(x is NOT_HANDLED for x in views) else type(sample)(views)
    if not isinstance(sample, np.ndarray | np.generic):
        return sample if is_expected else NOT_HANDLED
    for tensor, value in pairs:
        if sample is value and isinstance(value, np.ndarray):
            return tensor
        if type(value) is np.ndarray and sample.base is not None and _root(sample) is _root(value):
            layout = tensor._final_layout()
            offset = layout.offset + address(sample) - address(value)
            writeable = layout.writeable and sample.flags.writeable
            return tensor._view(
                Layout(sample.shape, sample.dtype, sample.strides, writeable, offset=offset)
            )
    return NOT_HANDLED


def _root(array: Any) -> Any:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_a_tensor, value))
    return isinstance(value, TensorImpl)


class PartialCall(NamedTuple):
    """A function with all but its first arguments, as a parameter of an op."""

    fn: Any
    rest: tuple[Any, ...]
    named: tuple[tuple[str, Any], ...]

    def on(self, *values: Any) -> Any:
        fn = self.fn
        if isinstance(fn, str):
            fn, values = getattr(values[0], fn), values[1:]
        return fn(*values, *_thawed(self.rest), **dict(_thawed(self.named)))


class _Hashable:
    """An array, a list or a slice, as it is now."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = deepcopy(value), pickle.dumps(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashable) and self._key == other._key


def _frozen(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    return _Hashable(value) if isinstance(value, np.ndarray | list | slice) else value


def _thawed(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_thawed, value))
    return value.value if isinstance(value, _Hashable) else value


@cache
def _op_named(name: str) -> Op:
    def kernel(xp: Any, *values: Any, form: Any, call: PartialCall) -> Any:
        return call.on(*values) if form[2] is None else np.array(call.on(*values), order="K")

    return Op(
        name,
        lambda inputs, params: params["form"][0],
        per_element(4),
        kernel,
        on_devices=False,
        meta_kernel=lambda xp, *values, form, **_: _sample(*form),
    )


def _sample(shape: Dims, dtype: np.dtype[Any], axes: Dims | None) -> Any:
    layout = Layout.dense(tuple(min(size, 2) for size in shape), dtype, axes)
    return layout._replace(scalar=axes is None).value(np.zeros(layout.nbytes, np.uint8))
