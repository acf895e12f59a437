"""Compiles a run of exactly rounded `Map` nodes to one loop for this CPU, in the background.

The loop has the bits of NumPy's own, apart from the payloads of NaNs, so it can be swapped in at
any time. `structure` is the key of a loop, `source` writes its LLVM text from `operations`, `casts`
and `instructions`, `machine` compiles that, and `compiler` queues and caches the requests.
"""

from runnext.backends.jit.compiler import LLVM, is_available, is_loaded, request, wait
from runnext.backends.jit.operations import can_compile

__all__ = ["LLVM", "can_compile", "is_available", "is_loaded", "request", "wait"]
