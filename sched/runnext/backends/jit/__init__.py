"""Compiles a run of exactly rounded `Map` nodes to one loop for this CPU, in the background."""

from runnext.backends.jit.compiler import LLVM, is_available, is_loaded, request, wait
from runnext.backends.jit.operations import can_compile

__all__ = ["LLVM", "can_compile", "is_available", "is_loaded", "request", "wait"]
