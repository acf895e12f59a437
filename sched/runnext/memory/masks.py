"""The memory that an array stands for."""

import numpy as np

from runnext.memory.layout import Array


def with_mask(array: Array) -> tuple[Array, ...]:
    """The array, and its mask if it has one, which lies elsewhere and other arrays may share."""
    if type(array) is np.ndarray:  # which spares importing numpy.ma
        return (array,)
    mask = np.ma.getmask(array)
    return (array, mask) if isinstance(mask, np.ndarray) else (array,)
