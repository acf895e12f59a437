"""The calls of library ops to which a GPU gives NumPy's answer. The rest run on the CPU.

Ops that become generated kernels are not asked about here.
"""

import numpy as np

from runnext_devices.device import Request

_MISSING = frozenset({"", "matvec", "vecdot", "vecmat"})
# CuPy's own functions, whose `dtype=` and `casting=` are not quite NumPy's.
_PASSED_ON = frozenset({"matmul", "concatenate", "stack", "hstack", "vstack"})


def gpus_agree_on(request: Request) -> bool:
    """Whether CuPy's function gives NumPy's result for this call."""
    name, inputs, outputs, keywords = request
    has_dtype = keywords.get("dtype") is not None
    if name in _MISSING:
        return False
    if name in _PASSED_ON:
        return not has_dtype and "casting" not in keywords
    if name in ("cumsum", "cumprod") and outputs[0] == np.float16:
        return False  # NumPy rounds each partial sum in turn, so that a long one stalls
    if name == "take":
        return keywords.get("mode", "raise") in ("raise", "wrap", "clip")
    if keywords.get("optimize", False) and {*inputs} != {*outputs}:
        return False  # `einsum` then sums an operand in its own dtype, before any cast
    if (has_dtype or name == "setitem") and outputs[0].kind != "c":
        return np.result_type(*inputs).kind != "c"  # dropping an imaginary part has a warning
    return True
