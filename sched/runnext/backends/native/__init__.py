"""Fused kernels on the host: blocks that fit the first-level cache, and NumPy's own inner loops.

A kernel is compiled to stages of independent tiles, which any thread may run without the GIL.
"""

from runnext.backends.native.extension import is_available
from runnext.backends.native.kernel import Bound, NativeKernel, compile_kernel
from runnext.backends.native.loops import has_loop

__all__ = ["Bound", "NativeKernel", "compile_kernel", "has_loop", "is_available"]
