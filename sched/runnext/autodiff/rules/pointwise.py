"""Gradients of elementwise ops."""

import math
from typing import Any

import numpy as np

from runnext.autodiff.rules.rule import OpCall, Rules, in_type_of
from runnext.tensor.tensor import Tensor

_LN_2, _LN_10 = math.log(2), math.log(10)
_TWO_OVER_ROOT_PI, _ROOT_TWO_PI = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _same(grad: Any) -> Any:
    return grad


def _flat(grad: Any) -> Any:
    return np.zeros_like(grad)


def _power_base(grad: Any, a: Any, b: Any) -> Any:
    """An exponent of 0 is kept from making an infinity."""
    if isinstance(b, Tensor):
        exponent = in_type_of(grad, b)
        return grad * exponent * a ** np.where((exponent == 0) & (a == 0), 1, exponent - 1)
    b = float(b)
    return _flat(grad) if b == 0 else grad * (b * (a if b == 2 else a ** (b - 1)))


def _power_exponent(grad: Any, a: Any, result: Any) -> Any:
    if isinstance(a, Tensor):
        return grad * result * np.log(np.where(a == 0, 1, in_type_of(grad, a)))
    return grad * result * float(np.log(float(a) or 1.0))


def _share_of_sum(exp: np.ufunc, log_add: np.ufunc, own: Any, other: Any) -> Any:
    """`exp(own)` over the sum of both. It does not use the op's result, which rounding may have
    left equal to a large operand. Minus infinity has no share, even beside another.
    """
    is_absent = own == -np.inf
    return np.where(is_absent, 0, exp(-log_add(0, other - np.where(is_absent, 0, own))))


def _picked_first(grad: Any, b: Any, result: Any) -> Any:
    """The second operand wins a tie. So `maximum(x, 0)` saves its result alone."""
    return np.where(result != in_type_of(result, b), grad, 0)


def _picked_second(grad: Any, b: Any, result: Any) -> Any:
    return np.where(result == in_type_of(result, b), grad, 0)


def _unclipped(grad: Any, a: Any, result: Any) -> Any:
    return np.where((result == in_type_of(result, a)) | (result != result), grad, 0)


def _first_bound(grad: Any, a: Any, b: Any, result: Any) -> Any:
    return np.where((result != in_type_of(result, a)) & (result == in_type_of(result, b)), grad, 0)


def _low_bound(grad: Any, others: list[Any], b: Any, result: Any) -> Any:
    """The high bound wins if the two are equal."""
    a, *high = others
    grad = _picked_first(grad, high[0], result) if high else grad
    return _first_bound(grad, a, b, result)


def _fill_value(grad: Any, call: OpCall) -> Any:
    """For `full_like`. The array to imitate is an operand too while its layout is unknown."""
    return grad if call.position == len(call.shapes) - 1 else _flat(grad).sum()


def _leg(grad: Any, leg: Any, result: Any) -> Any:
    return grad * leg / np.where(result == 0, 1, result)


RULES: Rules = {
    "add positive conjugate copy astype tensor": _same,
    "floor ceil trunc rint round sign floor_divide": _flat,
    "full_like": _fill_value,
    "subtract": (_same, lambda grad: -grad),
    "negative": lambda grad: -grad,
    "multiply": (lambda grad, b: grad * b, lambda grad, a: grad * a),
    "divide": (lambda grad, b: grad / b, lambda grad, b, result: -grad * result / b),
    "remainder fmod": (_same, lambda grad, a, b, result: -grad * np.rint((a - result) / b)),
    "reciprocal": lambda grad, result: -grad * result * result,
    "absolute fabs": lambda grad, a: grad * np.sign(a),
    "copysign": (lambda grad, a, result: grad * np.sign(a) * np.sign(result), _flat),
    "square": lambda grad, a: grad * (2 * a),
    "sqrt": lambda grad, result: grad / (2 * result),
    "cbrt": lambda grad, result: grad / (3 * result * result),
    "power float_power": (_power_base, _power_exponent),
    "hypot": (
        lambda grad, a, result: _leg(grad, a, result),
        lambda grad, b, result: _leg(grad, b, result),
    ),
    "maximum minimum fmax fmin": (_picked_first, _picked_second),
    "clip": (_unclipped, _low_bound, lambda grad, a, c, result: _first_bound(grad, a, c, result)),
    "where": (_flat, lambda grad, a: np.where(a, grad, 0), lambda grad, a: np.where(a, 0, grad)),
    "ldexp": lambda grad, b: np.ldexp(grad, b),
    "exp": lambda grad, result: grad * result,
    "exp2": lambda grad, result: grad * result * _LN_2,
    "expm1": lambda grad, a: grad * np.exp(a),
    "log": lambda grad, a: grad / a,
    "log2": lambda grad, a: grad / (a * _LN_2),
    "log10": lambda grad, a: grad / (a * _LN_10),
    "log1p": lambda grad, a: grad / (a + 1),
    "logaddexp": (
        lambda grad, a, b: grad * _share_of_sum(np.exp, np.logaddexp, a, b),
        lambda grad, a, b: grad * _share_of_sum(np.exp, np.logaddexp, b, a),
    ),
    "logaddexp2": (
        lambda grad, a, b: grad * _share_of_sum(np.exp2, np.logaddexp2, a, b),
        lambda grad, a, b: grad * _share_of_sum(np.exp2, np.logaddexp2, b, a),
    ),
    "sin": lambda grad, a: grad * np.cos(a),
    "cos": lambda grad, a: -grad * np.sin(a),
    "tan": lambda grad, result: grad * (1 + result * result),
    "arcsin": lambda grad, a: grad / np.sqrt(1 - a * a),
    "arccos": lambda grad, a: -grad / np.sqrt(1 - a * a),
    "arctan": lambda grad, a: grad / (1 + a * a),
    "arctan2": (
        lambda grad, a, b: grad * b / (a * a + b * b),
        lambda grad, a, b: -grad * a / (a * a + b * b),
    ),
    "sinh": lambda grad, a: grad * np.cosh(a),
    "cosh": lambda grad, a: grad * np.sinh(a),
    "tanh": lambda grad, result: grad * (1 - result * result),
    "arcsinh": lambda grad, a: grad / np.hypot(a, 1),
    "arccosh": lambda grad, a: grad / np.sqrt(a * a - 1),
    "arctanh": lambda grad, a: grad / (1 - a * a),
    "deg2rad radians": lambda grad: np.deg2rad(grad),
    "rad2deg degrees": lambda grad: np.rad2deg(grad),
    # SciPy's
    "expit": lambda grad, result: grad * result * (1 - result),
    "logit": lambda grad, a: grad / (a * (1 - a)),
    "erf": lambda grad, a: grad * np.exp(-a * a) * _TWO_OVER_ROOT_PI,
    "erfc": lambda grad, a: grad * np.exp(-a * a) * -_TWO_OVER_ROOT_PI,
    "ndtr": lambda grad, a: grad * np.exp(-0.5 * a * a) / _ROOT_TWO_PI,
}
