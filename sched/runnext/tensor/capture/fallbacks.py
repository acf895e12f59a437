"""Recording a NumPy function that has no op, if the layout of its result needs no values.

The function is called once on zeros, to learn that layout. If it returns views, those are views of
the tensors. Otherwise it becomes an op of its own, which calls it at each replay.
"""

import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from runnext.memory.layout import Array, Layout, address, axis_order, extent
from runnext.ops.costs import per_element
from runnext.ops.op import Dims, Op
from runnext.tensor.autograd_hooks import FallbackCall, listeners_of
from runnext.tensor.bound_op import NOT_HANDLED, BoundOp
from runnext.tensor.capture_hooks import WRITES_TO_AN_ARRAY, RecordingHooks
from runnext.tensor.handlers.binding import as_operand, is_numeric
from runnext.tensor.handlers.mutating_functions import function_may_write
from runnext.tensor.impl import TensorImpl
from runnext.tensor.tensor import Tensor

_ARRAYS = (np.ndarray, np.memmap)
# Other arguments: those that are compared by their bytes, as a NaN has to be, and the rest.
_VALUES = (int, float, complex, np.number, np.bool_, np.datetime64, slice, range)
_NAMES = (str, type, np.dtype, NoneType, EllipsisType)


def _functions(names: str) -> list[Any]:
    return [getattr(np, name) for name in names.split()]


# They give views of their arguments, or facts about their forms.
_WITHOUT_VALUES = frozenset(
    _functions(
        """split array_split hsplit vsplit dsplit unstack rot90 rollaxis atleast_1d atleast_2d
        atleast_3d result_type iscomplexobj isrealobj"""
    )
) | {np.lib.stride_tricks.sliding_window_view, "view"}
# The forms of their results do not depend on the values of so many first arguments.
_OPERANDS: dict[Any, int] = {
    **dict.fromkeys(_functions("tile repeat tril triu diag delete resize nan_to_num"), 1),
    **dict.fromkeys(_functions("sinc angle unwrap gradient partition argpartition"), 1),
    **dict.fromkeys(_functions("percentile average cov corrcoef diagflat vander ediff1d"), 1),
    **dict.fromkeys(_functions("i0 fix isreal isposinf isneginf column_stack dstack block"), 1),
    **dict.fromkeys((np.linalg.vector_norm, np.linalg.matrix_norm, np.linalg.multi_dot), 1),
    **dict.fromkeys(("repeat", "argpartition", operator.getitem), 1),
    # Views of an array, and copies of a scalar.
    **dict.fromkeys(_functions("reshape ravel expand_dims broadcast_to squeeze transpose"), 1),
    **dict.fromkeys(_functions("flip real imag"), 1),
    **dict.fromkeys(("reshape", "ravel", "flatten", "squeeze", "transpose", getattr), 1),
    **dict.fromkeys(_functions("cross inner vdot kron convolve correlate append"), 2),
    **dict.fromkeys(_functions("isclose isin searchsorted digitize polyval"), 2),
    **dict.fromkeys(_functions("trapezoid choose"), 2),
    **dict.fromkeys(_functions("interp select"), 3),
}
_ALL_OPERANDS = frozenset(_functions("result_type atleast_1d atleast_2d atleast_3d meshgrid"))
# They write to their first argument, and do nothing else.
_WRITING = frozenset(_functions("copyto putmask put put_along_axis fill_diagonal"))


def record(
    recording: RecordingHooks,
    name: str,
    fn: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Record the call, or refuse it. A string `fn` names a method of the first argument."""
    result = NOT_HANDLED
    if isinstance(ufunc := getattr(fn, "__self__", None), np.ufunc):
        method, name = name, f"{ufunc.__name__}.{name}"
    else:
        method = ""
    if fn is np.take_along_axis:
        result = _take_along_axis(*args, **kwargs)
    elif fn == "fill" and len(args) == 2 and not np.ndim(args[1]):
        args[0][...], result = args[1], None
    elif fn is operator.setitem and type(args[1]) is str:  # a field, which is a view
        args[0][args[1]][...], result = args[2], None
    elif fn is np.copyto and len(args) == 2 and not kwargs:
        np.copyto(np.empty(0, args[0].dtype), _number_or_empty(args[1]))  # for its errors of type
        args[0][...], result = args[1], None
    elif args and (fn in _WRITING or method == "at"):
        _write(recording, name, fn, args, kwargs, args[0])
        result = None
    elif isinstance(fn, np.ufunc) and fn.nout == 1 and kwargs.keys() == {"out", "where"}:
        _write(recording, name, fn, args, kwargs, result := kwargs["out"][0])
    elif method in ("outer", "reduceat") and "out" not in kwargs:
        result = _record_from_layouts(name, fn, args, kwargs, 2)
    elif fn in _ALL_OPERANDS:
        result = _record_from_layouts(name, fn, args, kwargs, len(args))
    elif (fn in _WITHOUT_VALUES or fn in _OPERANDS) and not _may_write(fn, args, kwargs):
        result = _record_from_layouts(name, fn, args, kwargs, _OPERANDS.get(fn, 1))
    if result is NOT_HANDLED:
        advice = "; to pick by a tensor, use `np.take`" * (fn is operator.getitem)
        recording.refuse(f"calls {name!r} in a way that needs the values of tensors{advice}")
    return result


def zeros_for(operand: Any) -> Any:
    """For a tensor, zeros with its layout. Pages that are never touched take no memory."""
    if not isinstance(operand, TensorImpl):
        return operand
    layout = operand._final_layout()
    low, high = extent(layout) if layout.nbytes else (0, 0)
    return layout._replace(offset=layout.offset - low).value(np.zeros(high - low, np.uint8))


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    np.take_along_axis(zeros_for(arr), zeros_for(indices), axis)  # for its errors
    if not isinstance(arr, TensorImpl):
        arr = indices._dispatcher.detach(np.asarray(arr))
    if axis is None:
        return arr.reshape(-1)[indices]
    key = [*np.ix_(*map(np.arange, arr.shape))]
    key[axis] = indices
    return arr[tuple(key)]


def _number_or_empty(value: Any) -> Any:
    return np.empty(0, value.dtype) if hasattr(value, "dtype") else value


def _may_write(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    if fn is np.nan_to_num:
        return len(args) > 1 or "copy" in kwargs
    is_numpys = getattr(fn, "__module__", None) in ("numpy", "numpy.linalg")
    return is_numpys and function_may_write(fn, args, kwargs)


def _record_from_layouts(
    name: str, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], count: int
) -> Any:
    """Record a call whose first `count` arguments may be tensors, or may hold some."""
    if _holds_a_tensor((args[count:], *kwargs.values())):
        return NOT_HANDLED
    collector = _OperandCollector()
    leading = tuple(collector.with_placeholders(x, takes_arrays=True) for x in args[:count])
    call = PartialCall(
        fn, leading + collector.with_placeholders(args[count:]), collector.named(kwargs)
    )
    operands, values = collector.operands, [*map(zeros_for, collector.operands)]
    pairs = [x for x in zip(operands, values, strict=True) if isinstance(x[0], TensorImpl)]
    if collector.is_foreign or not pairs:
        return NOT_HANDLED
    with np.errstate(all="ignore"):
        sample = call.on(*values)
    if (views := _as_views(sample, pairs, is_expected=fn in _WITHOUT_VALUES)) is not NOT_HANDLED:
        return views
    is_several = fn in (np.gradient, np.meshgrid) and type(sample) is tuple
    samples = dict(enumerate(sample)) if is_several else {None: sample}
    if not all(isinstance(x, np.ndarray | np.generic) for x in samples.values()):
        return NOT_HANDLED
    if not all(is_numeric(x.dtype) for x in (*samples.values(), *[x for _, x in pairs])):
        return NOT_HANDLED
    # A tape takes it for the call that it stands for, which may have a gradient.
    described = FallbackCall(
        name, fn, _filled(call.args, values), kwargs, [x[::-1] for x in pairs], [], False
    )
    callbacks = [tape.before_call(described) for tape in listeners_of(operands)]
    results = [collector.issue(_op_named(name), call, x, pick) for pick, x in samples.items()]
    result = tuple(results) if is_several else results[0]
    for callback in callbacks:
        callback(result)
    return result


def _write(
    recording: RecordingHooks,
    name: str,
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    target: Any,
) -> None:
    """Record a function that writes to `target`: an op writes to a copy, which is then assigned."""
    if not isinstance(target, Tensor):
        recording.refuse(WRITES_TO_AN_ARRAY)
    collector = _OperandCollector()
    first = collector.with_placeholders(target)
    if "out" in kwargs:
        named = (*collector.named({"where": kwargs["where"]}), ("out", first))
        call = PartialCall(fn, collector.with_placeholders(args), named)
    else:
        call = PartialCall(
            fn, (first, *collector.with_placeholders(args[1:])), collector.named(kwargs)
        )
    if collector.is_foreign or not is_numeric(target.dtype):
        recording.refuse(f"calls {name!r} on what is no array of numbers")
    values = [*map(zeros_for, collector.operands)]
    with np.errstate(all="ignore"):
        call.on(*values)  # for its errors
    target[...] = collector.issue(
        _op_named(f"{name} on a copy", writes=True), call, values[0], None
    )


def _as_views(sample: Any, pairs: list[tuple[Any, Any]], *, is_expected: bool) -> Any:
    """`sample` as views of tensors, or NOT_HANDLED. `pairs` has each tensor with its zeros."""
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
    if isinstance(value, slice):
        return _holds_a_tensor((value.start, value.stop, value.step))
    return isinstance(value, TensorImpl)


class PartialCall(NamedTuple):
    """A call with a `_Placeholder` for each operand, as a parameter of an op."""

    fn: Any
    args: tuple[Any, ...]
    named: tuple[tuple[str, Any], ...]

    def on(self, *values: Any) -> Any:
        fn, args = self.fn, _filled(self.args, values)
        if isinstance(fn, str):
            fn, args = getattr(args[0], fn), args[1:]
        return fn(*args, **dict(_filled(self.named, values)))


@dataclass(frozen=True)
class _Placeholder:
    at: int


@dataclass(frozen=True)
class _List:
    items: tuple[Any, ...]


class _OperandCollector:
    """Takes the operands out of a call's arguments, and leaves placeholders."""

    def __init__(self) -> None:
        self.operands: list[Any] = []
        self.is_foreign = False  # whether an argument has rules of its own, or could change
        self._arrays: list[Array] = []  # the plain ones that are kept by value

    def with_placeholders(self, value: Any, *, takes_arrays: bool = False) -> Any:
        if isinstance(value, TensorImpl) or (takes_arrays and type(value) in _ARRAYS):
            self.operands.append(as_operand(value) if type(value) in _ARRAYS else value)
            self.is_foreign |= self.operands[-1] is NOT_HANDLED
            return _Placeholder(len(self.operands) - 1)
        if type(value) in (list, tuple):
            items = tuple(self.with_placeholders(x, takes_arrays=takes_arrays) for x in value)
            return items if type(value) is tuple else _List(items)
        if type(value) in _ARRAYS:
            self._arrays.append(value)
        elif not isinstance(value, _VALUES) or _holds_a_tensor(value):
            self.is_foreign |= not isinstance(value, _NAMES)
            return value
        return _Hashable(value)

    def named(self, kwargs: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
        return tuple((name, self.with_placeholders(x)) for name, x in kwargs.items())

    def issue(self, op: Op, call: PartialCall, sample: Any, pick: int | None) -> Any:
        dispatcher = next(x for x in self.operands if isinstance(x, TensorImpl))._dispatcher
        for array in self._arrays:
            dispatcher.synchronize(array, to_write=False)
        is_scalar = isinstance(sample, np.generic)
        axes = None if is_scalar else tuple(axis_order(np.empty_like(sample).strides))
        params = {"form": (sample.shape, sample.dtype, axes), "call": call, "pick": pick}
        return dispatcher.dispatch(BoundOp(op, self.operands, params))


class _Hashable:
    """An array, a number or a slice, as it is now."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = deepcopy(value), pickle.dumps(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashable) and self._key == other._key


def _filled(value: Any, operands: Sequence[Any]) -> Any:
    if type(value) is tuple:
        return tuple(_filled(x, operands) for x in value)
    if isinstance(value, _List):
        return [*_filled(value.items, operands)]
    if isinstance(value, _Placeholder):
        return operands[value.at]
    return value.value if isinstance(value, _Hashable) else value


@cache
def _op_named(name: str, *, writes: bool = False) -> Op:
    def kernel(xp: Any, *values: Any, form: Any, call: PartialCall, pick: int | None) -> Any:
        if writes:
            call.on(target := values[0].copy("K"), *values[1:])
            return target
        result = call.on(*values) if pick is None else call.on(*values)[pick]
        return result if form[2] is None else np.array(result, order="K")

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
