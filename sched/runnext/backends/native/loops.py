"""The inner loops that compute a node: NumPy's and SciPy's for ufuncs, and our own for the rest.

The bits must be NumPy's. So a node has no loop, and is left to NumPy, if the ufunc's loop cannot be
had, needs Python, or picks its method by NumPy's buffering.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from runnext.backends.native.extension import MAX_LOOP_ARGS, SHIFT_MODES, is_available, kernels
from runnext.graph.ir import SCALAR_POWER, DType, Function, Map, Node, Reduce, Shift, View
from runnext.memory.layout import address

_HALF, _SINGLE, _BYTE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.uint8)
_CLIP: Any = getattr(getattr(getattr(np, "_core", None), "umath", None), "clip", None)
_ROUNDED = frozenset({"add", "multiply"})
_IDEMPOTENT = frozenset({"minimum", "maximum", "fmin", "fmax"})
_ON_BITS = frozenset(f"{x}_{y}" for x in ("logical", "bitwise") for y in ("and", "or", "xor"))

# Rough nanoseconds for eight bytes, which decide how much work makes a tile.
_LIGHT, _MEDIUM, _HEAVY = 0.15, 0.8, 9.0
_ERF = 1.5  # for a float32
_NANOSECONDS = {
    **dict.fromkeys(_ROUNDED | _IDEMPOTENT | _ON_BITS, _LIGHT),
    **dict.fromkeys(("subtract", "negative", "positive", "absolute", "square", "clip"), _LIGHT),
    **dict.fromkeys(("equal", "not_equal", "less", "less_equal", "greater"), _LIGHT),
    **dict.fromkeys(("greater_equal", "logical_not", "invert", "isnan", "isinf"), _LIGHT),
    **dict.fromkeys(("isfinite", "floor", "ceil", "rint", "trunc", "conjugate"), _LIGHT),
    **dict.fromkeys(("left_shift", "right_shift", "signbit"), _LIGHT),
    **dict.fromkeys(("divide", "reciprocal", "sqrt", "sign", "fabs", "copysign"), _MEDIUM),
}


class Loop(NamedTuple):
    words: tuple[int, int, int]  # a `Loop` of kernels.h
    results: tuple[DType, ...]
    nanoseconds: float  # for an element
    is_quiet: bool = False  # NumPy would not report its flags
    call_info: object = None  # owns a ufunc's loop, which alone may write over an input


class Reducer(NamedTuple):
    """How a reduction is computed."""

    loop: Loop  # of two terms
    term: DType
    total: DType  # for a search, a pair of an index and a value
    search: int = 0  # the loop from terms to pairs
    pair_loop: Loop | None = None  # of two pairs
    identity: Any = None
    is_ordered: bool = False


def has_loop(node: Node) -> bool:
    dtypes = [node.output.dtype, *[x.dtype for x in node.inputs]]
    dtypes += node.types if isinstance(node, Map) else ()
    dtypes += [node.dtype] if isinstance(node, Reduce) else ()
    if not is_available() or not all(x.kind in "biufc" and x.isnative for x in dtypes):
        return False
    if isinstance(node, Shift):
        return node.mode in SHIFT_MODES
    if isinstance(node, Reduce):
        return reducer_for(node.function, node.dtype) is not None
    if node.function.name == "identity":
        return True
    return loop_for(node) is not None and not _depends_on_buffering(node)


def _depends_on_buffering(node: Map) -> bool:
    """NumPy takes a `sqrt` for a power of 0.5, and so on, if the exponent's inner stride is 0.

    For an exponent that is a column, that depends on whether it chose to buffer it.
    """
    if node.function.name != "power" or node.types[0].kind != "f":
        return False
    exponent = node.inputs[1]
    if not isinstance(exponent, View) or all(own := exponent.layout.strides) or not any(own):
        return False
    others = [x.layout.strides for x in (node.inputs[0], node.output) if isinstance(x, View)]
    inner = [min((abs(x), axis) for axis, x in enumerate(s) if x)[1] for s in others if all(s)]
    return not all(own[axis] for axis in inner)


def loop_for(node: Map) -> Loop | None:
    function, types = node.function, node.types
    if function.name == "where":
        return _where(types[-1])
    if function is SCALAR_POWER:
        return _own_loop(f"scalar power {types[-1].char}", types[-1], _HEAVY)
    ufunc = _CLIP if function.name == "clip" else function.ufunc
    # A ufunc with no name is from another library, whose loops may raise, or need the GIL.
    if ufunc is None or not function.name.partition(".")[0]:
        return None
    if function.name == "special.erf" and types == (_SINGLE, _SINGLE):
        return _erf_of_singles(ufunc)
    return _ufunc_loop(ufunc, types, result_index(function))


def loop_of(ufunc: np.ufunc, dtype: DType) -> Loop | None:
    return _ufunc_loop(ufunc, (dtype,) * ufunc.nargs, 0)


def result_index(function: Function) -> int:
    has_several = function.ufunc is not None and function.ufunc.nout > 1
    return int(function.name.rpartition(".")[2]) if has_several else 0


@cache
def _ufunc_loop(ufunc: Any, types: tuple[DType, ...], result: int) -> Loop | None:
    wanted: list[Any] = [*types[:-1], *[None] * ufunc.nout]
    wanted[ufunc.nin + result] = types[-1]
    signature = tuple(wanted)
    try:
        found, call_info = ufunc._resolve_dtypes_and_context(signature, signature=signature)
        ufunc._get_strided_loop(call_info)
        function, context, data, needs_python, is_quiet = kernels.read_call_info(call_info)
    except (AttributeError, TypeError, ValueError):  # NumPy does not promise to keep these calls
        return None
    is_exact = all(x is None or x == y for x, y in zip(wanted, found, strict=True))
    if needs_python or not is_exact or ufunc.nargs > MAX_LOOP_ARGS:
        return None
    cost = _NANOSECONDS.get(ufunc.__name__, _HEAVY) * types[0].itemsize / 8
    cost *= 32 if types[0].char == "e" else 4 if types[0].char in "gFDG" else 1
    return Loop((function, context, data), found[ufunc.nin :], cost, bool(is_quiet), call_info)


@cache
def _erf_of_singles(erf: np.ufunc) -> Loop | None:
    """Our faster loop has SciPy's bits if SciPy rounds a double, which a small sample checks."""
    exact, sample = loop_of(erf, _SINGLE), np.linspace(-4, 4, 1024, dtype=_SINGLE)
    if exact is None or not np.array_equal(erf(sample), erf(sample, dtype=float).astype(_SINGLE)):
        return exact
    data = np.array(exact.words, np.intp)
    words = kernels.find_function("erf f"), 0, address(data)
    return exact._replace(words=words, nanoseconds=_ERF, call_info=(exact.call_info, data))


def _own_loop(name: str, result: DType, nanoseconds: float = _LIGHT) -> Loop | None:
    address = kernels.find_function(name)
    return Loop((address, 0, result.itemsize), (result,), nanoseconds) if address else None


@cache
def _where(dtype: DType) -> Loop | None:
    return _own_loop(f"where {dtype.itemsize}", dtype, 2 * _LIGHT) or _own_loop("where", dtype)


@cache
def copying(result: DType) -> Loop:
    """Takes the first bytes of each element: all of it, a real part, or a pair's index."""
    loop = _own_loop("copy", result)
    assert loop is not None
    return loop


def _code(dtype: DType) -> str:
    return dtype.str[1:] if dtype.kind in "iu" else "b" if dtype.kind == "b" else dtype.char


@cache
def casting(source: DType, target: DType) -> tuple[Loop, ...]:
    """The loops to apply in turn. They pass through the dtypes that NumPy does, to round alike."""
    if source == target:
        return ()
    cost = 2 * _MEDIUM if _HALF in (source, target) else 2 * _LIGHT
    if loop := _own_loop(f"{_code(source)} to {_code(target)}", target, cost):
        return (loop,)
    if source.kind == "c":
        part = np.dtype(source.char.lower())
        return (copying(part), *casting(part, target))
    between = np.dtype(target.char.lower()) if target.kind == "c" else _SINGLE
    return (*casting(source, between), *casting(between, target))


def reducer_for(function: Function, dtype: DType) -> Reducer | None:
    return _reducer(function.name, function.ufunc, dtype)


@cache
def _reducer(name: str, ufunc: Any, dtype: DType) -> Reducer | None:
    if name in ("argmin", "argmax"):
        term = _SINGLE if dtype == _HALF else _BYTE if dtype.kind == "b" else dtype
        pair = np.dtype([("index", np.intp), ("value", term)], align=True)
        join = _own_loop(f"{name} join {_code(term)}", pair, _MEDIUM)
        search = kernels.find_function(f"{name} {_code(term)}")
        extreme = _ufunc_loop(np.minimum if name == "argmin" else np.maximum, (term,) * 3, 0)
        return extreme and Reducer(extreme, term, pair, search, join)
    if ufunc is None or name not in _ROUNDED | _IDEMPOTENT | _ON_BITS:
        return None
    term = _SINGLE if dtype == _HALF and name in _ROUNDED else dtype
    if (loop := _ufunc_loop(ufunc, (term,) * 3, 0)) is None:
        return None
    identity = None if name in _IDEMPOTENT else np.array(ufunc.identity).astype(term)[()]
    # In another order a product may overflow where NumPy's does not, or make a NaN of its zero.
    is_ordered = name == "multiply" and term.kind in "fc"
    return Reducer(loop, term, term, identity=identity, is_ordered=is_ordered)
