"""The ops to which a GPU gives NumPy's answer. The rest run on the CPU."""

import numpy as np

from runnext_devices.device import Request

_MISSING = frozenset({"", "isnat", "matvec", "spacing", "vecdot", "vecmat"})
_ACCUMULATING = frozenset({"sum", "prod", "add.reduce", "multiply.reduce"})
# CuPy floors the rounded quotient, so 1.0 // 0.1 is 10 there, and 9 in NumPy.
_INTEGERS_ONLY = frozenset({"floor_divide", "remainder", "divmod"})
# For integers CuPy goes through doubles, or has a value of its own for 1 / 0.
_FLOATS_ONLY = frozenset({"fmod", "reciprocal"})
# Not to a double's precision in CuPy.
_ROUGH = frozenset({"logaddexp2"})
# Not ufuncs, so nothing tells how CuPy would promote their operands. With the dtypes they may have.
_REAL = "efd" + np.typecodes["AllInteger"]
_OF_ONE_TYPE = {
    "where": "?FD" + _REAL,
    "clip": _REAL,
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like"), "?FD" + _REAL),
}
_SCANS = frozenset({"cumsum", "cumprod"})
# Their kernels cast each operand themselves, by NumPy's rules.
_CASTING_FIRST = _SCANS | {
    *("sort", "argsort", "median", "take", "dot", "tensordot", "outer", "einsum", "hfft", "ihfft"),
    *(kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in ("", "2", "n")),
}


def gpus_agree_on(request: Request) -> bool:
    name, inputs, _, keywords = request
    if name in _CASTING_FIRST or "key" in keywords:
        return _library_kernel_agrees(request)
    if name in _MISSING or name in _ROUGH:
        return False
    if name.endswith(".reduce") and name not in _ACCUMULATING:
        return False
    if any(isinstance(x, int) and not -(2**63) <= x < 2**64 for x in inputs):
        return False
    if name == "astype":
        return True
    if name in _OF_ONE_TYPE:
        return _is_of_one_type(request)
    if "casting" in keywords:
        return False
    if (dtype := keywords.get("dtype")) is not None:
        return name in _ACCUMULATING and np.can_cast(inputs[0], dtype)
    common = np.result_type(*inputs)
    if common.kind in "iu":
        limits = np.iinfo(common)
        if not all(limits.min <= x <= limits.max for x in inputs if isinstance(x, int)):
            return False
    if name.startswith("logical_") and len({getattr(x, "kind", "") for x in inputs} & {*"iu"}) > 1:
        return False  # CuPy's loop for mixed signs is a comparison's
    if name == "power" and common.kind in "biu":
        # A negative exponent is an error, which a kernel cannot raise.
        return isinstance(inputs[1], int) and inputs[0] != np.bool_
    if name in _INTEGERS_ONLY:
        return common.kind in "iu"
    return name not in _FLOATS_ONLY or common.kind in "fc"


def _library_kernel_agrees(request: Request) -> bool:
    name, inputs, (result,), keywords = request
    if name in _SCANS and result == np.float16:
        return False  # NumPy rounds each partial sum in turn, so that a long one stalls
    if name == "take":
        return keywords.get("mode", "raise") in ("raise", "wrap", "clip")
    if keywords.get("optimize", False) and {*inputs} != {result}:
        return False  # NumPy then sums an operand in its own dtype, before any cast
    # Dropping an imaginary part comes with NumPy's warning.
    is_cast = name == "setitem" or keywords.get("dtype") is not None
    return not is_cast or result.kind == "c" or np.result_type(*inputs).kind != "c"


def _is_of_one_type(request: Request) -> bool:
    name, inputs, (result,), _ = request
    if result.char not in _OF_ONE_TYPE[name] or not isinstance(inputs[0], np.dtype):
        return False
    values = inputs[1:] if name == "where" else inputs
    dtypes = {x for x in values if isinstance(x, np.dtype)}
    numbers = [x for x in values if not isinstance(x, np.dtype)]
    if not dtypes:
        return all(np.dtype(type(x)) == result for x in numbers)
    if dtypes != {result} or np.result_type(*values) != result:
        return False
    return result.kind not in "iu" or all(
        np.iinfo(result).min <= x <= np.iinfo(result).max for x in numbers
    )
