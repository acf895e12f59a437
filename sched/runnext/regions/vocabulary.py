"""The operators, functions and methods that a region can have in it."""

import ast
import math
import operator
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from runnext import ops
from runnext.tensor.handlers.table import FUNCTIONS as HANDLED

# By the node of the syntax tree: Python's function, its form in place, and NumPy's ufunc.
OPERATORS: dict[type[ast.AST], tuple[Any, Any, np.ufunc]] = {
    ast.Add: (operator.add, operator.iadd, np.add),
    ast.Sub: (operator.sub, operator.isub, np.subtract),
    ast.Mult: (operator.mul, operator.imul, np.multiply),
    ast.Div: (operator.truediv, operator.itruediv, np.divide),
    ast.FloorDiv: (operator.floordiv, operator.ifloordiv, np.floor_divide),
    ast.Mod: (operator.mod, operator.imod, np.remainder),
    ast.Pow: (operator.pow, operator.ipow, np.power),
    ast.LShift: (operator.lshift, operator.ilshift, np.left_shift),
    ast.RShift: (operator.rshift, operator.irshift, np.right_shift),
    ast.BitAnd: (operator.and_, operator.iand, np.bitwise_and),
    ast.BitOr: (operator.or_, operator.ior, np.bitwise_or),
    ast.BitXor: (operator.xor, operator.ixor, np.bitwise_xor),
    ast.MatMult: (operator.matmul, None, np.matmul),
    ast.Lt: (operator.lt, None, np.less),
    ast.LtE: (operator.le, None, np.less_equal),
    ast.Gt: (operator.gt, None, np.greater),
    ast.GtE: (operator.ge, None, np.greater_equal),
    ast.Eq: (operator.eq, None, np.equal),
    ast.NotEq: (operator.ne, None, np.not_equal),
    ast.USub: (operator.neg, None, np.negative),
    ast.UAdd: (operator.pos, None, np.positive),
    ast.Invert: (operator.invert, None, np.invert),
}
UFUNC_OF = {fn: x[2] for x in OPERATORS.values() for fn in x[:2] if fn} | {abs: np.absolute}
IN_PLACE = frozenset(x[1] for x in OPERATORS.values() if x[1])

SUMS = frozenset({"sum", "mean", "var", "std"})
REDUCTIONS = frozenset({*ops.REDUCTIONS, "amin", "amax"})
_VIEWS = "reshape ravel transpose swapaxes squeeze"
_FUNCTIONS_ONLY = """where roll pad diff outer around real imag flip flipud fliplr expand_dims
    broadcast_to zeros_like ones_like empty_like"""

METHODS = frozenset([*f"{_VIEWS} clip round astype copy conj conjugate".split(), *ops.REDUCTIONS])
FUNCTIONS = frozenset(
    getattr(np, name) for name in (*METHODS, *REDUCTIONS, *_FUNCTIONS_ONLY.split())
)
VIEW_ATTRIBUTES = frozenset({"T", "mT", "real", "imag"})

# These are split over the workers by their other axes, and are never fused.
AXIS_METHODS = frozenset({"cumsum", "argsort"})
AXIS_FUNCTIONS = frozenset(
    [np.sort, np.argsort, np.cumsum, np.median, np.percentile, np.quantile]
    + [x for x in vars(np.fft).values() if callable(x) and x in HANDLED]
) - {np.fft.fftshift, np.fft.ifftshift}

_NUMPY_NUMBERS = [np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"]
NUMBERS = frozenset({bool, int, float, complex, *_NUMPY_NUMBERS})
# On real numbers they have no effect but their result or their error.
SCALAR_FUNCTIONS = frozenset(
    [len, min, max, round, *NUMBERS]
    + [x for x in vars(math).values() if isinstance(x, BuiltinFunctionType)]
)


def is_among(value: Any, functions: frozenset[Any]) -> bool:
    """`value in functions`, without running a `__hash__` of the user's."""
    kind = type(value)
    is_builtin = kind is type or kind.__module__.partition(".")[0] in ("builtins", "numpy")
    return is_builtin and callable(value) and kind.__name__ != "method" and value in functions


def is_elementwise(value: Any) -> bool:
    return type(value) is np.ufunc and value.signature is None and bool(ops.ufunc_op(value))


def operand_count(fn: Any) -> int:
    """Scalars among so many first arguments are given as it runs. The rest shape the program."""
    ufunc = UFUNC_OF.get(fn, fn)
    if ufunc is np.power:  # the exponent decides which function NumPy calls, and whether it raises
        return 1
    if type(ufunc) is np.ufunc:
        return ufunc.nin
    return 3 if fn in (np.where, np.clip, "clip", operator.setitem) else 1


def is_argument(value: Any) -> bool:
    """Whether NumPy can use it without running the user's code."""
    kind = type(value)
    if kind is type:
        return value in NUMBERS
    if isinstance(value, np.dtype):
        return value.kind in "biufc" and value.metadata is None
    return kind in NUMBERS or kind in (np.ndarray, str, type(None), type(...))
