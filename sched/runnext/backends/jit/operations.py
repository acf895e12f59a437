"""The functions whose bits are the same in NumPy on every CPU, and the instructions for each.

The minimum and maximum of floats are not among them: which zero they give depends on the CPU.
"""

import math
import operator
import platform
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from runnext.backends.jit.casts import as_bit, as_stored
from runnext.backends.jit.instructions import BasicBlock, Value
from runnext.graph.ir import DType, Map

Rule: TypeAlias = Callable[..., Value]  # takes a block, and then the inputs

# Elsewhere LLVM may take constrained intrinsics for plain instructions, and so lose flags.
_KEEPS_FLAGS = sys.maxsize > 2**32 and platform.machine().lower() in (
    "x86_64",
    "amd64",
    "aarch64",
    "arm64",
)
_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_PREDICATES = frozenset(
    {*_COMPARISONS, *_LOGICAL, "logical_not", "isnan", "isinf", "isfinite", "signbit"}
)


def can_compile(node: Map) -> bool:
    dtypes = [*node.types, node.output.dtype, *[x.dtype for x in node.inputs]]
    return (
        _KEEPS_FLAGS
        and all(x.char in "?bBhHiIlLqQfd" and x.isnative for x in dtypes)
        and rule_for(node.function.name, node.types) is not None
    )


def rule_for(name: str, types: Sequence[DType]) -> Rule | None:
    *taken, result = types
    if name == "where":
        taken = taken[1:]
    first = taken[0]
    if not (result.kind == "b" if name in _PREDICATES else result == first):
        return None
    if all(x == first for x in taken):
        return _FOR_ANY.get(name) or _BY_KIND[first.kind].get(name)
    if name in _COMPARISONS and {x.str[1:] for x in taken} == {"i8", "u8"}:
        return partial(_compare_mixed, _COMPARISONS[name], first.kind == "u")
    return None


def _same(block: BasicBlock, x: Value) -> Value:
    return x


def _always(truth: bool, block: BasicBlock, x: Value) -> Value:
    return block.constant("i1", truth)


def _where(block: BasicBlock, condition: Value, a: Value, b: Value) -> Value:
    if a.element != b.element:
        a, b = as_stored(block, a), as_stored(block, b)
    return block.select(as_bit(block, condition), a, b)


def _logical(opcode: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return block.binary(opcode, as_bit(block, a), as_bit(block, b))


def _not(block: BasicBlock, x: Value) -> Value:
    return _logical("xor", block, x, block.constant("i1", 1))


def _compare_bools(predicate: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return _compare_integers("u", predicate, block, as_bit(block, a), as_bit(block, b))


def _binary(opcode: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return block.binary(opcode, a, b)


def _compare_integers(sign: str, predicate: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return block.icmp(predicate if predicate in ("eq", "ne") else sign + predicate, a, b)


def _compare_mixed(
    predicate: str, second_is_signed: bool, block: BasicBlock, *pair: Value
) -> Value:
    """An int64 and a uint64, by value."""
    if_negative = getattr(operator, predicate)(*((0, -1) if second_is_signed else (-1, 0)))
    return block.select(
        _is_negative(block, pair[second_is_signed]),
        block.constant("i1", if_negative),
        _compare_integers("u", predicate, block, *pair),
    )


def _is_negative(block: BasicBlock, x: Value) -> Value:
    return block.icmp("slt", x, block.constant(x.element, 0))


def _negative(block: BasicBlock, x: Value) -> Value:
    return block.binary("sub", block.constant(x.element, 0), x)


def _pick(predicate: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return block.select(block.icmp(predicate, a, b), a, b)


def _clip(sign: str, block: BasicBlock, x: Value, low: Value, high: Value) -> Value:
    return _pick(sign + "lt", block, _pick(sign + "gt", block, x, low), high)


def _shift(opcode: str, block: BasicBlock, x: Value, count: Value) -> Value:
    """In NumPy a count that is negative or too large shifts every bit out."""
    most = block.constant(x.element, int(x.element[1:]) - 1)
    if opcode == "ashr":
        return block.binary(opcode, x, _pick("ult", block, count, most))
    fits = block.icmp("ule", count, most)
    return block.select(fits, block.binary(opcode, x, count), block.constant(x.element, 0))


def _arithmetic(name: str, block: BasicBlock, *inputs: Value) -> Value:
    return block.arithmetic(name, *inputs)


def _compare_floats(predicate: str, block: BasicBlock, a: Value, b: Value) -> Value:
    return block.fcmp("une" if predicate == "ne" else "o" + predicate, a, b)


def _bits(block: BasicBlock, x: Value) -> Value:
    return block.cast("bitcast", x, "i32" if x.element == "float" else "i64")


def _sign_bit(block: BasicBlock, element: str) -> Value:
    return _bits(block, block.constant(element, -0.0))


def _copysign(block: BasicBlock, x: Value, sign: Value) -> Value:
    bits = _bits(block, x)
    different = block.binary("xor", bits, _bits(block, sign))
    flip = block.binary("and", different, _sign_bit(block, x.element))
    return block.cast("bitcast", block.binary("xor", bits, flip), x.element)


def _fabs(block: BasicBlock, x: Value) -> Value:
    bits = _bits(block, x)
    mask = block.constant(bits.element, 2 ** (int(bits.element[1:]) - 1) - 1)
    return block.cast("bitcast", block.binary("and", bits, mask), x.element)


def _against_infinity(predicate: str, block: BasicBlock, x: Value) -> Value:
    """On the bits, as that raises no flag even for a signalling NaN."""
    infinity = _bits(block, block.constant(x.element, math.inf))
    return block.icmp(predicate, _bits(block, _fabs(block, x)), infinity)


_FOR_ANY: dict[str, Rule] = {
    "identity": _same,
    "where": _where,
    "logical_not": _not,
    **{name: partial(_logical, opcode) for name, opcode in _LOGICAL.items()},
}

_ALWAYS_FINITE: dict[str, Rule] = {
    name: partial(_always, name == "isfinite") for name in ("isnan", "isinf", "isfinite")
}

_FOR_BOOLS: dict[str, Rule] = {
    **_ALWAYS_FINITE,
    **{name: partial(_compare_bools, predicate) for name, predicate in _COMPARISONS.items()},
    **{name: partial(_logical, opcode) for name, opcode in _BITWISE.items()},
    **dict.fromkeys(("add", "maximum", "fmax"), partial(_logical, "or")),
    **dict.fromkeys(("multiply", "minimum", "fmin"), partial(_logical, "and")),
    "absolute": as_bit,
    "invert": _not,
}


def _for_integers(sign: str) -> dict[str, Rule]:
    return {
        **_ALWAYS_FINITE,
        **{name: partial(_compare_integers, sign, x) for name, x in _COMPARISONS.items()},
        **{name: partial(_binary, opcode) for name, opcode in _BITWISE.items()},
        **dict.fromkeys(("positive", "conjugate", "floor", "ceil", "trunc"), _same),
        **dict.fromkeys(("minimum", "fmin"), partial(_pick, sign + "lt")),
        **dict.fromkeys(("maximum", "fmax"), partial(_pick, sign + "gt")),
        "clip": partial(_clip, sign),
        "add": partial(_binary, "add"),
        "subtract": partial(_binary, "sub"),
        "multiply": partial(_binary, "mul"),
        "square": lambda block, x: block.binary("mul", x, x),
        "negative": _negative,
        "absolute": (
            _same if sign == "u" else lambda block, x: _pick("sgt", block, x, _negative(block, x))
        ),
        "invert": lambda block, x: block.binary("xor", x, block.constant(x.element, -1)),
        "left_shift": partial(_shift, "shl"),
        "right_shift": partial(_shift, "lshr" if sign == "u" else "ashr"),
    }


_FOR_FLOATS: dict[str, Rule] = {
    **{name: partial(_compare_floats, predicate) for name, predicate in _COMPARISONS.items()},
    **{name: partial(_arithmetic, name) for name in ("sqrt", "floor", "ceil", "trunc")},
    **dict.fromkeys(("positive", "conjugate"), _same),
    **dict.fromkeys(("absolute", "fabs"), _fabs),
    "rint": partial(_arithmetic, "nearbyint"),
    "add": partial(_arithmetic, "fadd"),
    "subtract": partial(_arithmetic, "fsub"),
    "multiply": partial(_arithmetic, "fmul"),
    "divide": partial(_arithmetic, "fdiv"),
    "square": lambda block, x: block.arithmetic("fmul", x, x),
    "reciprocal": lambda block, x: block.arithmetic("fdiv", block.constant(x.element, 1), x),
    "negative": lambda block, x: block.emit(x.element, f"fneg {block.typed(x)}"),
    "copysign": _copysign,
    "signbit": lambda block, x: _is_negative(block, _bits(block, x)),
    "isnan": partial(_against_infinity, "sgt"),
    "isinf": partial(_against_infinity, "eq"),
    "isfinite": partial(_against_infinity, "slt"),
}

_BY_KIND = {"b": _FOR_BOOLS, "i": _for_integers("s"), "u": _for_integers("u"), "f": _FOR_FLOATS}
