"""The lowering rules: from one call to the nodes that compute it, in NumPy's own dtypes."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runnext import ops
from runnext.graph.builder import Builder
from runnext.graph.ir import MASKED, SCALAR_POWER, DType, Function, Operand, Scalar, View
from runnext.memory import views
from runnext.memory.layout import Layout
from runnext.ops.float_errors import own_errstate
from runnext.ops.ufuncs import scipy_ufunc
from runnext.tensor.lowering.calls import COMPARISONS, Byte, Call, Number, Unsigned

# On the host a sum of up to this many floats has NumPy's bits, in a graph as it has inline.
MAX_NUMPY_TERMS = 1 << 16
SUMS = frozenset({"sum", "add.reduce", "mean", "var", "std"})

_BOOL, _INTP = np.dtype(bool), np.dtype(np.intp)
_INTEGERS = {int: np.int64, Unsigned: np.uint64, Byte: np.uint8}
_LOGICAL = frozenset({np.logical_and, np.logical_or, np.logical_xor, np.logical_not})
_JOINED_BY = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}


class NoLowering(Exception):
    """The op's rule does not cover this call, which is then left to NumPy."""


class Given(NamedTuple):
    """A scalar operand whose dtype the rule has yet to choose."""

    slot: int
    number: Number


class Lowering:
    """What a rule works with: one call, whose scalars are in the slots from `first_slot` on."""

    def __init__(self, builder: Builder, call: Call, first_slot: int, on_host: bool) -> None:
        slots = iter(range(first_slot, first_slot + len(call.inputs)))
        self.builder = builder
        self.call = call
        self.on_host = on_host
        self.inputs: list[Any] = [
            Given(next(slots), x) if isinstance(x, Number) else x for x in call.inputs
        ]
        self.params = dict(call.params)
        self.output = call.outputs[0]

    @property
    def source(self) -> View:
        if not isinstance(first := self.inputs[0], View):
            raise NoLowering
        return first

    def operand(self, value: View | Given | Scalar, dtype: DType) -> Operand:
        """`value` as the operand of a node that computes in `dtype`."""
        if not isinstance(value, Given):
            return value
        own = np.dtype(int if value.number.kind in _INTEGERS else value.number.kind)
        is_pythons = not issubclass(value.number.kind, np.generic)
        if is_pythons and (dtype.kind == "b" or _rank(own) <= _rank(dtype)):
            return Scalar(value.slot, dtype)
        if dtype.kind in "iu" and not np.can_cast(own, dtype):
            raise NoLowering  # NumPy may look at the value
        return Scalar(value.slot, own)

    def apply(
        self, function: Function, inputs: Sequence[Any], types: Sequence[DType], output: View
    ) -> View:
        return self.builder.map(function, [*map(self.operand, inputs, types)], types, output)

    def ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any], output: View | Layout) -> View:
        """Add a node for a ufunc. If `output` is a layout, the result is a temporary like it."""
        types = _loop(ufunc, inputs, None)
        if isinstance(output, Layout):
            output = self.builder.temporary(output, types[-1])
        return self.apply(Function(_name(ufunc), ufunc, ufunc), inputs, types, output)

    def constant(self, value: Any) -> Scalar:
        return self.builder.constant(value, value.dtype)


def _rank(dtype: DType) -> int:
    return "bifc".index(dtype.kind.replace("u", "i"))


def _type_of(value: Any) -> Any:
    """A dtype, or the type of a Python number that yields to one."""
    if not isinstance(value, Given):
        return value.dtype
    kind = value.number.kind
    return int if kind in _INTEGERS else kind if kind in (float, complex) else np.dtype(kind)


def _loop(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any) -> tuple[DType, ...]:
    """The dtypes of the inner loop that NumPy would choose: its inputs, and then its results."""
    if ufunc in _LOGICAL:
        return (_BOOL,) * ufunc.nargs
    types = [*map(_type_of, inputs)]
    if _name(ufunc) in COMPARISONS and all(np.dtype(x).kind in "iu" for x in types):
        # Integers compare by value, so a Python one need not fit the other's dtype.
        types = [
            np.dtype(_INTEGERS[x.number.kind]) if t is int else t
            for x, t in zip(inputs, types, strict=True)
        ]
    options: dict[str, Any] = {"casting": "unsafe"}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    try:
        return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), **options)
    except TypeError:
        raise NoLowering from None


def _name(ufunc: np.ufunc) -> str:
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return name
    is_special = scipy_ufunc(name) is ufunc
    return f"special.{name}" if is_special else ""


@cache
def _nth_output(ufunc: np.ufunc, index: int) -> Function:
    return Function(f"{_name(ufunc)}.{index}", lambda *inputs: ufunc(*inputs)[index], ufunc)


def _elementwise(ufunc: np.ufunc, lower: Lowering, inputs: Sequence[Any] = ()) -> None:
    inputs, outputs = inputs or lower.inputs, lower.call.outputs
    types = _loop(ufunc, inputs, lower.params.get("dtype"))
    taken, results = types[: ufunc.nin], types[ufunc.nin :]
    if not lower.call.is_write and results != tuple(x.dtype for x in outputs):
        raise NoLowering
    if ufunc.nout == 1:
        lower.apply(Function(_name(ufunc), ufunc, ufunc), inputs, types, lower.output)
        return
    # All are computed before any is stored, as one may be an input.
    values = [*map(partial(lower.builder.temporary, lower.output.layout), results)]
    for index, value in enumerate(values):
        lower.apply(_nth_output(ufunc, index), inputs, (*taken, value.dtype), value)
    for value, output in zip(values, outputs, strict=True):
        lower.builder.copy(value, output)


class _Spy(np.ndarray[Any, DType]):
    """An array that returns the ufunc that one of its operators calls."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return ufunc if inputs[0] is self else None


def _is_on_scalars(lower: Lowering) -> bool:
    """Whether it is an operator on real scalars that need no promotion."""
    dtype = lower.output.dtype
    return (
        lower.call.op.ufunc is None
        and dtype.char in "fd"
        and all(isinstance(x, Given) or x.layout.scalar for x in lower.inputs)
        and all(x is int or x is float or x == dtype for x in map(_type_of, lower.inputs))
    )


def _power(lower: Lowering) -> None:
    base, exponent = lower.inputs
    if lower.on_host and _is_on_scalars(lower):
        lower.apply(SCALAR_POWER, lower.inputs, [lower.output.dtype] * 3, lower.output)
        return
    ufunc: Any = None
    is_array = isinstance(base, View) and not base.layout.scalar  # a scalar takes no shortcut
    if is_array and isinstance(exponent, Given) and exponent.number.exponent:
        # This NumPy may call `square` or `sqrt` instead.
        ufunc = np.ones(2, base.dtype).view(_Spy) ** exponent.number.exponent
    ufunc = ufunc if isinstance(ufunc, np.ufunc) else np.power
    _elementwise(ufunc, lower, lower.inputs[: ufunc.nin])


def _copy(lower: Lowering) -> None:
    lower.builder.copy(lower.operand(lower.inputs[0], lower.output.dtype), lower.output)


def _fill(lower: Lowering) -> None:
    if "axes" not in lower.params:  # the form that has its model as an operand
        raise NoLowering
    if lower.call.op.name != "empty_like":
        _copy(lower)


def _where(lower: Lowering) -> None:
    dtype = lower.output.dtype
    function = MASKED if lower.call.is_write else Function("where", np.where)
    lower.apply(function, lower.inputs, (_BOOL, *[dtype] * 3), lower.output)


def _clip(lower: Lowering) -> None:
    if not isinstance(lower.inputs[0], View):
        raise NoLowering
    dtype = np.result_type(
        *[x() if isinstance(x, type) else x for x in map(_type_of, lower.inputs)]
    )
    lower.apply(Function("clip", np.clip), lower.inputs, [dtype] * 4, lower.output)


def _round(lower: Lowering) -> None:
    source, decimals = lower.source, lower.params.get("decimals", 0)
    if source.dtype.kind in "iu" and decimals >= 0:
        _copy(lower)
    elif source.dtype.kind != "f" or source.dtype != lower.output.dtype or abs(int(decimals)) > 22:
        raise NoLowering
    elif decimals == 0:
        lower.ufunc(np.rint, [source], lower.output)
    else:
        there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
        scale = lower.builder.constant(10.0 ** abs(int(decimals)), source.dtype)
        scaled = lower.ufunc(there, [source, scale], source.layout)
        lower.ufunc(back, [lower.ufunc(np.rint, [scaled], source.layout), scale], lower.output)


@cache
def _joining(ufunc: np.ufunc) -> Function:
    return Function(
        _name(ufunc), lambda x, axes: ufunc.reduce(x, axes, x.dtype, keepdims=True), ufunc
    )


@cache
def _searching(name: str) -> Function:
    def search(x: Any, axes: tuple[int, ...]) -> Any:
        if not axes:
            return np.zeros(x.shape, np.intp)
        return getattr(x, name)(axes[0] if len(axes) == 1 else None, keepdims=True)

    return Function(name, search)


@own_errstate
def _reduction(lower: Lowering) -> None:
    op, source, builder = lower.call.op, lower.source, lower.builder
    shape, given = source.layout.shape, lower.params.get("dtype")
    axis = lower.params.get("axis", 0 if op.ufunc else None)
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    kept = tuple(1 if at in axes else size for at, size in enumerate(shape))
    count = np.intp(prod(shape[at] for at in axes))
    output = _reshaped(lower.output, kept)
    keywords = {} if given is None else {"dtype": given}
    with np.errstate(all="ignore"):
        dtype = op.kernel(np, np.zeros(1, source.dtype), **keywords).dtype
    if dtype != output.dtype:  # an `out` has a say in the dtype of the sum
        raise NoLowering

    def reduce(function: Function, terms: View, joined_as: DType) -> View:
        result = _INTP if function.name.startswith("arg") else joined_as
        is_last = not lower.call.is_write and op.name not in ("mean", "var", "std")
        into = output if is_last else builder.temporary(output.layout, result)
        is_sum = function.name == "add" and joined_as.kind in "fc"
        is_numpys = is_sum and lower.on_host and prod(shape) <= MAX_NUMPY_TERMS
        return builder.reduce(function, terms, joined_as, axes, into, in_numpys_order=is_numpys)

    def average(terms: View, summed_as: DType, divisor: Any) -> View:
        total = reduce(_joining(np.add), terms, summed_as)
        return lower.ufunc(np.divide, [total, lower.constant(divisor)], total)

    if op.name in ("argmin", "argmax"):
        result = reduce(_searching(op.name), source, source.dtype)
    elif op.name == "mean":
        is_widened = given is None and dtype == np.float16
        result = average(source, np.dtype(np.float32) if is_widened else dtype, count)
    elif op.name in ("var", "std"):
        if given is not None and (source.dtype.kind == "c" or dtype.kind != "f"):
            raise NoLowering
        mean = average(source, source.dtype if source.dtype.kind == "c" else dtype, count)
        deviations = lower.ufunc(np.subtract, [source, mean], source.layout)
        if source.dtype.kind == "c":
            twin = lower.ufunc(np.conjugate, [deviations], source.layout)
            squares = lower.ufunc(np.multiply, [deviations, twin], source.layout)
        else:
            squares = lower.ufunc(np.square, [deviations], source.layout)
        result = average(
            squares, dtype, np.maximum(np.intp(count) - lower.params.get("ddof", 0), 0)
        )
        if op.name == "std":
            lower.ufunc(np.sqrt, [result], result)
    else:
        result = reduce(_joining(op.ufunc or _JOINED_BY[op.name]), source, dtype)
    if result is not output:
        builder.copy(result, output)


def _reshaped(view: View, shape: tuple[int, ...]) -> View:
    """To a shape that needs no copy."""
    if 0 in shape:
        return View(view.buffer, Layout.dense(shape, view.dtype))
    layout = views.reshape(view.layout, shape)
    assert layout is not None
    return View(view.buffer, layout)


def _sliced(view: View, axis: int, part: slice) -> View:
    return View(view.buffer, views.index(view.layout, (*[slice(None)] * axis, part)))


def _roll(lower: Lowering) -> None:
    source, output, axis = lower.source, lower.output, lower.params.get("axis")
    shape = source.layout.shape
    if 0 in shape:
        return
    if axis is None:
        if views.reshape(source.layout, (prod(shape),)) is None:
            in_order = lower.builder.temporary(Layout.dense(shape, source.dtype), source.dtype)
            source = lower.builder.copy(source, in_order)
        shape, axis = (prod(shape),), 0
        source, output = _reshaped(source, shape), _reshaped(output, shape)
    before = [0] * len(shape)
    for shift, along in np.broadcast(lower.params["shift"], axis):
        at = int(along)
        before[at] = (before[at] + int(shift)) % shape[at]
    lower.builder.shift(source, before, "wrap", None, output)


def _centre(sign: int, lower: Lowering) -> None:
    """The rule for `fftshift`, or with a `sign` of -1 for its inverse."""
    shape, axes = lower.source.layout.shape, lower.params.get("axes")
    axes = range(len(shape)) if axes is None else np.atleast_1d(axes).tolist()
    if not axes:
        raise NoLowering
    lower.params = {"shift": [sign * (shape[axis] // 2) for axis in axes], "axis": [*axes]}
    _roll(lower)


def _pad(lower: Lowering) -> None:
    source, output, builder = lower.source, lower.output, lower.builder
    shape, mode = source.layout.shape, lower.params.get("mode", "constant")
    if not shape or lower.params.get("reflect_type", "even") != "even":
        raise NoLowering
    widths = np.broadcast_to(lower.params["pad_width"], (len(shape), 2)).tolist()
    before = [low for low, _ in widths]
    fill: Operand | None = builder.constant(0, source.dtype) if mode == "constant" else None
    if len(lower.inputs) == 1:
        builder.shift(source, before, mode, fill, output)
        return
    values = lower.operand(lower.inputs[1], source.dtype)
    if isinstance(values, Scalar) or not values.layout.shape:
        builder.shift(source, before, mode, values, output)
        return
    builder.shift(source, before, mode, fill, output)
    pairs = views.broadcast(values.layout, (len(shape), 2))
    for axis, (low, size) in enumerate(zip(before, shape, strict=True)):  # later axes take corners
        for side, part in enumerate((slice(low), slice(low + size, None))):
            value = View(values.buffer, views.index(pairs, (axis, side)))
            builder.copy(value, _sliced(output, axis, part))


def _diff(lower: Lowering) -> None:
    value, times = lower.source, lower.params["n"]
    if times > _MAX_DIFFERENCES:
        raise NoLowering
    axis = normalize_axis_index(lower.params.get("axis", -1), len(value.layout.shape))
    ufunc = np.not_equal if value.dtype == _BOOL else np.subtract
    for left in reversed(range(times)):
        later, earlier = _sliced(value, axis, slice(1, None)), _sliced(value, axis, slice(-1))
        value = lower.ufunc(ufunc, [later, earlier], later.layout if left else lower.output)


_MAX_DIFFERENCES = 256  # each is a kernel

Rule = Callable[[Lowering], None]

_BY_NAME: dict[str, Rule] = {
    "power": _power,
    "where": _where,
    "round": _round,
    "roll": _roll,
    "fftshift": partial(_centre, 1),
    "ifftshift": partial(_centre, -1),
    "pad": _pad,
    "diff": _diff,
    "clip": _clip,
    **{
        x: partial(_elementwise, getattr(np, x))
        for x in ("equal", "not_equal", "minimum", "maximum", "positive")
    },
    **{f"{x}_like": _fill for x in ("empty", "zeros", "ones", "full")},
}


def rule_for(op: ops.Op) -> Rule | None:
    """None if the op cannot be fused."""
    if op.pattern == ops.REDUCTION:
        return _reduction
    if op.pattern and op.ufunc is not None:
        return partial(_elementwise, op.ufunc)
    if op in (ops.ASSIGN, ops.COPY, ops.ASTYPE, ops.ELEMENT):
        return _copy
    return _BY_NAME.get(op.computed_as or op.name)
