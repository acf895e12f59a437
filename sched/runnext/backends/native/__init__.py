"""Fused kernels on the host: blocks that fit the first-level cache, and NumPy's own inner loops.

A kernel is compiled to stages of independent tiles, which any thread may run without the GIL.
"""

from runnext.backends.native.extension import is_available, kernels
from runnext.backends.native.kernel import NativeKernel
from runnext.backends.native.loops import has_loop
from runnext.backends.native.program import Bound, Code, NativeProgram
from runnext.backends.native.routine import NativeRoutine, can_run
from runnext.backends.native.streaming import stream_product

__all__ = [
    "Bound",
    "Code",
    "NativeKernel",
    "NativeProgram",
    "NativeRoutine",
    "can_run",
    "has_loop",
    "is_available",
    "kernels",
    "stream_product",
]
