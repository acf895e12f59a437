"""A program that runs again and again with the same scalars, as one CUDA graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from runnext.backends.cuda import launching
from runnext.backends.cuda.source import THREADS
from runnext.graph.program import Program
from runnext_devices.cuda.graphs import KernelChain, KernelNode

# Fewer kernels are launched as quickly one by one.
MIN_KERNELS = 2
_ALIGNMENT = 256  # bytes, as CUDA's own blocks have


class GraphedProgram:
    """Only the thread that is submitting to the device may use it.

    It owns no device memory, so its tensors can be evicted and its results kept, and no input has
    to be copied. Each run tells it the addresses instead.
    """

    def __init__(self, xp: Any, program: Program, scalars: Sequence[Any]) -> None:
        kernels, partial_bytes = launching.load(xp, program)
        sizes = [-(-x // _ALIGNMENT) * _ALIGNMENT for x in (*program.scratch, partial_bytes)]
        *starts, self.scratch_bytes = accumulate(sizes, initial=0)
        self._starts = np.array(starts, np.int64)
        self._addresses = np.zeros(program.given + len(starts), np.int64)  # as the graph has them
        with np.errstate(all="ignore"):  # a scalar may overflow its dtype
            packed = [x.arguments.pack(self._addresses.tolist(), scalars) for x, _ in kernels]
        self._words = np.concatenate([x.view(np.int64) for x in packed])  # of all the arguments
        nodes: list[KernelNode] = []
        pointers: list[tuple[int, int, int, int]] = []
        first_word = 0
        for (source, functions), argument in zip(kernels, packed, strict=True):
            for function, grid in functions:
                own = source.arguments.pointers(first_word)
                pointers += [(len(nodes), *x) for x in own]
                address = self._words[first_word:].ctypes.data
                nodes.append(KernelNode(function, grid, THREADS, address))
            first_word += argument.nbytes // 8
        self._pointers = np.array(pointers, np.int64).T.copy()
        self._chain = KernelChain(xp, nodes)
        self.launches = len(nodes)

    def run(self, blocks: Sequence[Any], scratch: Any) -> None:
        """Only the kernels whose blocks have moved since the last run are updated."""
        given = np.array([x.data.ptr for x in blocks], np.int64)
        addresses = np.concatenate([given, self._starts + scratch.data.ptr])
        node, word, block, offset = self._pointers
        has_moved = addresses != self._addresses
        self._addresses[has_moved] = -1  # in case an update fails
        self._words[word] = addresses[block] + offset
        for number in {*node[has_moved[block]].tolist()}:
            self._chain.update(number)
        self._addresses = addresses
        self._chain.launch()
