"""The op table: one row for each op that can be scheduled without waiting for its inputs.

A row gives the result's shape. Its dtype and memory order come from running the
kernel on miniatures (see `inference`), so those are NumPy's by construction.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any, TypeAlias

import numpy as np

from runnext.tensor import shapes
from runnext.tensor.shapes import Params
from runnext.tensor.spec import Shape

Dims: TypeAlias = tuple[int, ...]

ELEMENTWISE = "elementwise"
REDUCTION = "reduction"

# Rough seconds per element on one core. They only have to tell microseconds from milliseconds.
_ARITHMETIC = 0.5e-9
_REDUCTION = 1e-9
_TRANSCENDENTAL = 6e-9
_MULTIPLY_ADD = 0.1e-9

_CHEAP_UFUNCS = frozenset(
    """add subtract multiply divide negative positive absolute fabs sign square sqrt reciprocal
    conjugate maximum minimum fmax fmin floor ceil trunc rint signbit copysign
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite isnat
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_count invert left_shift right_shift""".split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    name: str
    shape: Callable[[Sequence[Shape], Params], Shape]
    cost: Callable[[Sequence[Dims], Dims], float]  # seconds, from input and result shapes
    # `kernel(array_namespace, *arrays, **params)` returns fresh arrays, or fills `out=`.
    kernel: Callable[..., Any]
    keywords: frozenset[str] = frozenset()  # any other sends the call to the opaque fallback
    positional: tuple[str, ...] = ()  # the parameters after the operands
    outputs: int = 1
    broadcasts_to_out: bool = False
    types_by_value: bool = False  # the value of a scalar operand can decide the result's dtype
    profile: str = "arithmetic"  # the measured rate that scales its cost; see `rates`
    in_numpy: bool = True  # not so for another library's ufunc, whatever its name
    # "elementwise": the kernel gives the same values on any part of its broadcast operands.
    # "reduction": it takes one operand, `axis` and `keepdims`. Both kinds can be fused.
    pattern: str = ""
    ufunc: np.ufunc | None = None  # the one that the kernel calls, or reduces with
    computed_as: str = ""  # the function that it comes down to, if that is not its name
    on_devices: bool = True  # if not, the CPU stands in and no device is asked
    # On a device it may raise for its operands' values, so later ops wait until it has ended.
    checks_values: bool = False
    # Runs on the miniatures in place of a kernel that their values or sizes would upset.
    rehearsal: Callable[..., Any] | None = None
    # For outputs that differ in shape. `shape` then gives the first.
    all_shapes: Callable[[Sequence[Shape], Params], Sequence[Shape]] | None = None
    orders_by_size: bool = False  # so miniatures cannot tell the result's memory order
    fits_by_value: bool = False  # a write whose inputs' shapes cannot prove that it will succeed
    minds_overlap: bool = False  # on a device too, its inputs may overlap the `out` that it fills
    # The kernel takes `share`, and gives it independent pieces to run; see `sharing.in_turn`.
    has_pieces: bool = False


def _per_result(seconds: float) -> Callable[[Sequence[Dims], Dims], float]:
    return lambda inputs, result: seconds * prod(result)


def _per_input(seconds: float) -> Callable[[Sequence[Dims], Dims], float]:
    return lambda inputs, result: seconds * max(prod(inputs[0]), prod(result))


def product_cost(inputs: Sequence[Dims], result: Dims) -> float:
    moved = prod(inputs[0]) + prod(inputs[1]) + prod(result)
    return _MULTIPLY_ADD * prod(result) * inputs[0][-1] + _ARITHMETIC * moved


def _profile(rate: float) -> str:
    return "transcendental" if rate == _TRANSCENDENTAL else "arithmetic"


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *arrays, **params: getattr(xp, name)(*arrays, **params)


_PRODUCT_SHAPES: dict[str, Callable[[Sequence[Shape], Params], Shape]] = {
    "matmul": shapes.matmul,
    "vecdot": partial(shapes.contraction, 1, 1),
    "matvec": partial(shapes.contraction, 2, 1),
    "vecmat": partial(shapes.contraction, 1, 2),
}


@lru_cache(maxsize=1024)
def ufunc_row(ufunc: np.ufunc, method: str = "__call__") -> Op | None:
    """The row of any ufunc, NumPy's or another library's, or of its `reduce` or `accumulate`."""
    name = ufunc.__name__
    # `frompyfunc` wraps the user's own code, which must not be tried on miniatures.
    if ufunc.types and all("O" in loop for loop in ufunc.types):
        return None
    rate = _ARITHMETIC if name in _CHEAP_UFUNCS else _TRANSCENDENTAL
    keywords = frozenset({"dtype", "casting"})
    in_numpy = ufunc is getattr(np, name, None)
    row = partial(Op, profile=_profile(rate), in_numpy=in_numpy, ufunc=ufunc)

    def call(xp: Any, *arrays: Any, **params: Any) -> Any:
        return (ufunc if xp is np else getattr(xp, name))(*arrays, **params)

    def reduce(xp: Any, array: Any, **params: Any) -> Any:
        return (ufunc if xp is np else getattr(xp, name)).reduce(array, **params)

    if ufunc.signature is not None:
        if method == "__call__" and name in _PRODUCT_SHAPES and in_numpy:
            return Op(name, _PRODUCT_SHAPES[name], product_cost, call, keywords, profile="product")
    elif method == "__call__":
        cost = _per_result(rate)
        return row(
            name, shapes.broadcast, cost, call, keywords, (), ufunc.nout, True, pattern=ELEMENTWISE
        )
    elif method == "reduce":
        return row(
            f"{name}.reduce",
            lambda inputs, params: shapes.reduction(inputs, {"axis": 0, **params}),
            _per_input(max(rate, _REDUCTION)),
            reduce,
            frozenset({"axis", "dtype", "keepdims"}),
            pattern=REDUCTION,
        )
    elif method == "accumulate":
        return Op(
            f"{name}.accumulate",
            shapes.unchanged,
            _per_input(max(rate, 2 * _REDUCTION)),
            lambda xp, array, **params: ufunc.accumulate(array, **params),
            frozenset({"axis", "dtype"}),
            in_numpy=in_numpy,
            on_devices=False,
        )
    return None


def _function_row(
    name: str,
    shape: Callable[[Sequence[Shape], Params], Shape],
    cost: Callable[[Sequence[Dims], Dims], float],
    kernel: Callable[..., Any],
    positional: str,
    keyword_only: str = "",
) -> Op:
    names = tuple(positional.split())
    return Op(name, shape, cost, kernel, frozenset([*names, *keyword_only.split()]), names)


def _reduction_row(name: str, positional: str, keyword_only: str = "", passes: int = 1) -> Op:
    cost = _per_input(passes * _REDUCTION)
    row = _function_row(name, shapes.reduction, cost, _named(name), positional, keyword_only)
    return replace(row, pattern=REDUCTION)


def _join_row(name: str, shape: Callable[[Sequence[Shape], Params], Shape]) -> Op:
    def kernel(xp: Any, *arrays: Any, **params: Any) -> Any:
        return getattr(xp, name)(arrays, **params)

    return _function_row(name, shape, _per_result(_ARITHMETIC), kernel, "axis out", "dtype casting")


REDUCTIONS = {
    row.name: row
    for row in (
        *(_reduction_row(name, "axis dtype out keepdims") for name in ("sum", "prod", "mean")),
        *(_reduction_row(name, "axis out keepdims") for name in ("min", "max", "any", "all")),
        *(_reduction_row(name, "axis out", "keepdims", 2) for name in ("argmin", "argmax")),
        *(_reduction_row(name, "axis dtype out ddof keepdims", "", 4) for name in ("var", "std")),
    )
}

JOINS = {
    "concatenate": _join_row("concatenate", shapes.concatenate),
    "stack": _join_row("stack", shapes.stack),
}


def _operator_row(name: str, rate: float, kernel: Callable[..., Any]) -> Op:
    cost, by_value = _per_result(rate), name == "power"
    return Op(
        name,
        shapes.broadcast,
        cost,
        kernel,
        broadcasts_to_out=True,
        types_by_value=by_value,
        profile=_profile(rate),
        pattern=ELEMENTWISE,
    )


def _assign(xp: Any, value: Any, out: Any) -> None:
    out[...] = value


# These operators are not quite their ufuncs: `** 0.5` is `sqrt`, and `==` accepts any two dtypes.
OPERATORS = {
    operator.pow: _operator_row("power", _TRANSCENDENTAL, lambda xp, a, b: a**b),
    operator.ipow: _operator_row("power", _TRANSCENDENTAL, lambda xp, a, b, out: out.__ipow__(b)),
    operator.eq: _operator_row("equal", _ARITHMETIC, lambda xp, a, b: a == b),
    operator.ne: _operator_row("not_equal", _ARITHMETIC, lambda xp, a, b: a != b),
}

_COPY_COST = _per_result(_ARITHMETIC)
_copying = partial(Op, cost=_COPY_COST, pattern=ELEMENTWISE)
ASSIGN = _copying("setitem", shapes.assignment, kernel=_assign, broadcasts_to_out=True)
ELEMENT = Op("getitem", shapes.unchanged, _COPY_COST, lambda xp, array: array.copy()[()])
COPY = _copying("copy", shapes.unchanged, kernel=lambda xp, array, order: array.copy(order))
ASTYPE = _copying("astype", shapes.unchanged, kernel=lambda xp, a, **params: a.astype(**params))
