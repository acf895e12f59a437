"""Compiling a program's kernels, once for each card, and launching them.

A program takes all its memory before its first launch, so it can be tried again after an eviction.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from runnext.backends.cuda.source import THREADS, KernelSource, generate
from runnext.graph.program import Program
from runnext_devices.device import DeviceError

# With no fused multiply-add, each op rounds by itself as in NumPy, whatever it is fused with.
OPTIONS = ("--std=c++17", "--fmad=false")
_BLOCK = (THREADS,)


def run(xp: Any, program: Program, name: str, blocks: Sequence[Any], scalars: Sequence[Any]) -> int:
    kernels, partial_bytes = load(xp, program)
    partials = [xp.empty(partial_bytes, np.uint8)] if partial_bytes else []
    addresses = [block.data.ptr for block in (*blocks, *partials)]
    with np.errstate(all="ignore"):  # a scalar may overflow its dtype
        packed = [(source.arguments.pack(addresses, scalars),) for source, _ in kernels]
    launches = 0
    try:
        for (_, functions), arguments in zip(kernels, packed, strict=True):
            for function, grid in functions:
                function(grid, _BLOCK, arguments)
                launches += 1
    except Exception as error:
        if launches:  # so even for lack of memory it must not be tried again
            raise DeviceError(f"{name!r} failed part of the way through: {error}") from None
        raise
    return launches


_Functions = list[tuple[Any, tuple[int, int]]]


@lru_cache(maxsize=256)
def load(xp: Any, program: Program) -> tuple[list[tuple[KernelSource, _Functions]], int]:
    """Each kernel's functions with their grids, and the bytes that partial results need."""
    kernels = []
    for kernel in program.kernels:
        source = generate(kernel, program.blocks)
        module = _compile(xp, source.text)
        kernels.append((source, [(module.get_function(x), y) for x, y in source.grids.items()]))
    return kernels, max((source.partial_bytes for source, _ in kernels), default=0)


@lru_cache(maxsize=2048)
def _compile(xp: Any, text: str) -> Any:
    """This avoids `RawKernel`, which compiles so that subnormal floats are flushed to zero."""
    binary, _ = xp.cuda.compiler.compile_using_nvrtc(text, OPTIONS, cache_in_memory=True)
    module = xp.cuda.Module()
    module.load(binary)
    return module
