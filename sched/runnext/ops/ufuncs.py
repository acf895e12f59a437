"""Ufuncs, their `reduce` and `accumulate`, and the operators that differ from their ufuncs."""

import inspect
import operator
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from runnext.ops import products, shapes
from runnext.ops.costs import (
    ARITHMETIC_SECONDS,
    REDUCTION_SECONDS,
    TRANSCENDENTAL_SECONDS,
    per_input,
    per_result,
    product_cost,
)
from runnext.ops.op import ELEMENTWISE, REDUCTION, Op, ShapeRule

_CHEAP_UFUNCS = frozenset(
    """add subtract multiply divide negative positive absolute fabs sign square sqrt reciprocal
    conjugate maximum minimum fmax fmin floor ceil trunc rint signbit copysign
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite isnat
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_count invert left_shift right_shift""".split()  # noqa: SIM905
)


def _profile(rate: float) -> str:
    return "transcendental" if rate == TRANSCENDENTAL_SECONDS else "arithmetic"


_PRODUCT_SHAPES: dict[str, ShapeRule] = {
    "matmul": shapes.matmul,
    "vecdot": partial(shapes.contraction, 1, 1),
    "matvec": partial(shapes.contraction, 2, 1),
    "vecmat": partial(shapes.contraction, 1, 2),
}


def scipy_ufunc(name: str) -> np.ufunc | None:
    """The ufunc of this name in `scipy.special`, if there is one and that module is imported."""
    found = getattr(sys.modules.get("scipy.special"), name, None)
    if callable(found):
        found = inspect.unwrap(found)  # SciPy wraps it under `SCIPY_ARRAY_API=1`
    return found if isinstance(found, np.ufunc) else None


@lru_cache(maxsize=1024)
def ufunc_op(ufunc: np.ufunc, method: str = "__call__") -> Op | None:
    """The op of any ufunc, NumPy's or another library's, or of its `reduce` or `accumulate`."""
    name = ufunc.__name__
    # `frompyfunc` wraps the user's own code, which must not be tried on dummies.
    if ufunc.types and all("O" in loop for loop in ufunc.types):
        return None
    rate = ARITHMETIC_SECONDS if name in _CHEAP_UFUNCS else TRANSCENDENTAL_SECONDS
    keywords = frozenset({"dtype", "casting"})
    in_numpy = ufunc is getattr(np, name, None)
    define = partial(Op, profile=_profile(rate), in_numpy=in_numpy, ufunc=ufunc)

    def call(xp: Any, *arrays: Any, **params: Any) -> Any:
        return (ufunc if xp is np else getattr(xp, name))(*arrays, **params)

    def reduce(xp: Any, array: Any, **params: Any) -> Any:
        return ufunc.reduce(array, **params)

    if ufunc.signature is not None:
        if method == "__call__" and name in _PRODUCT_SHAPES and in_numpy:
            routine = partial(products.routine, name) if name == "matmul" else None
            shape = _PRODUCT_SHAPES[name]
            return Op(name, shape, product_cost, call, keywords, profile="product", routine=routine)
    elif method == "__call__":
        cost = per_result(rate)
        return define(
            name, shapes.broadcast, cost, call, keywords, (), ufunc.nout, True, pattern=ELEMENTWISE
        )
    elif method == "reduce":
        return define(
            f"{name}.reduce",
            lambda inputs, params: shapes.reduction(inputs, {"axis": 0, **params}),
            per_input(max(rate, REDUCTION_SECONDS)),
            reduce,
            frozenset({"axis", "dtype", "keepdims"}),
            pattern=REDUCTION,
        )
    elif method == "accumulate":
        return Op(
            f"{name}.accumulate",
            shapes.unchanged,
            per_input(max(rate, 2 * REDUCTION_SECONDS)),
            lambda xp, array, **params: ufunc.accumulate(array, **params),
            frozenset({"axis", "dtype"}),
            in_numpy=in_numpy,
            on_devices=False,
        )
    return None


def _operator_op(name: str, rate: float, kernel: Callable[..., Any]) -> Op:
    cost, by_value = per_result(rate), name == "power"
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


def _power(xp: Any, a: Any, b: Any) -> Any:
    """`np.float64` subclasses `float`, so `1j ** x` gives a Python `complex`, not NumPy's."""
    result = a**b
    return np.complex128(result) if type(result) is complex else result


# These operators are not quite their ufuncs: `** 0.5` is `sqrt`, and `==` accepts any two dtypes.
OPERATORS = {
    operator.pow: _operator_op("power", TRANSCENDENTAL_SECONDS, _power),
    operator.ipow: _operator_op(
        "power", TRANSCENDENTAL_SECONDS, lambda xp, a, b, out: out.__ipow__(b)
    ),
    operator.eq: _operator_op("equal", ARITHMETIC_SECONDS, lambda xp, a, b: a == b),
    operator.ne: _operator_op("not_equal", ARITHMETIC_SECONDS, lambda xp, a, b: a != b),
}
