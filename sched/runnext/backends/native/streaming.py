"""The engine's own product of float32, for a piece that is computed outside a graph."""

from runnext.backends.native.extension import is_available, kernels
from runnext.memory.layout import Array


def stream_product(a: Array, b: Array, result: Array) -> bool:
    """False if it is left to BLAS. It decides as the routine "product" does, for the same bits."""
    return is_available() and kernels.stream_product(a, b, result)
