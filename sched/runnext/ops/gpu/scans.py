"""`cumsum` and `cumprod`."""

from typing import Any

import numpy as np

from runnext.ops.gpu.arrays import along_one_axis, as_rows, cast, from_rows


def scan(name: str, xp: Any, array: Any, axis: Any = None, dtype: Any = None) -> Any:
    dtype = np.cumsum(np.zeros(0, array.dtype), dtype=dtype).dtype
    array, axis = along_one_axis(array, axis)
    if not array.size:
        return xp.empty(array.shape, dtype)
    # Integers wrap round alike in any width, and a count is true if any of its terms is.
    working = np.dtype(np.int64) if dtype.kind in "biu" else dtype
    rows = cast(cast(as_rows(array, [axis]), dtype), working)
    # With no axis CuPy uses CUB, which is quicker.
    scanned = getattr(xp, name)(rows, axis=None if rows.ndim == 1 else 1)
    return from_rows(cast(scanned, dtype), array.shape, axis)
