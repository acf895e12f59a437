"""Compiles a run of exactly rounded `Map` nodes to one loop for this CPU, in the background."""

from runnext.backends.jit.compiler import is_available, request, wait
from runnext.backends.jit.operations import can_compile

__all__ = ["can_compile", "is_available", "request", "wait"]
