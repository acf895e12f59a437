"""Whether a CuPy ufunc would compute in the types that NumPy's does."""

from typing import Any

import numpy as np

from runnext_devices.device import Request

_PLAIN_CODES = frozenset("?bBhHiIlLqQefdFD")


def has_numpys_loop(cupy: Any, request: Request) -> bool:
    ours = getattr(np, request.name, None)
    if not isinstance(ours, np.ufunc) or ours.signature is not None:
        return True
    theirs = getattr(cupy, request.name, None)
    if not isinstance(theirs, cupy.ufunc):
        return False
    given = [np.dtype(bool) if isinstance(x, bool) else x for x in request.inputs]
    weak = [x if isinstance(x, np.dtype) else type(x) for x in given]
    loop = ours.resolve_dtypes((*weak, *[None] * ours.nout))
    # A Python number takes the type of the loop.
    inputs = [
        x if isinstance(x, np.dtype) else ideal for x, ideal in zip(given, loop, strict=False)
    ]
    for signature in theirs.types:  # CuPy takes the first that loses nothing
        accepted, results = signature.split("->")
        if _PLAIN_CODES.issuperset(accepted) and all(map(np.can_cast, inputs, accepted)):
            return tuple(map(np.dtype, results)) == loop[ours.nin :] and all(
                code not in "efF" or np.can_cast(ideal, code)  # as precise as NumPy's
                for ideal, code in zip(loop, accepted, strict=False)
            )
    return False
