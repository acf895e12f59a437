"""Fused kernels on the CPU, which call NumPy's own inner loops, so that the bits are NumPy's.

A kernel walks its operands in *blocks* that fit the first-level cache, and runs the same *steps* on
each. A *tile* is a run of blocks, which any thread may compute without the GIL. A *stage* is a set
of independent tiles. A kernel has one stage, and more if a reduction leaves partial results.

`grid` cuts a stage, `stage_plan` numbers its operands, and `emitter` and `assembler` write its
steps from the inner loops that `loops` finds. `kernel` and `routine` put those together, `program`
binds them to data, and `hot` brings in the JIT. `runnext_devices/cpu/kernels.h` has the encoding.
"""

from runnext.backends.native.extension import is_available, kernels
from runnext.backends.native.kernel import NativeKernel
from runnext.backends.native.loops import has_loop
from runnext.backends.native.program import Bound, Code, NativeProgram
from runnext.backends.native.routine import NativeRoutine, can_run, stream_product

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
