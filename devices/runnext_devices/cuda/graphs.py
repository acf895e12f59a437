"""A CUDA graph that is a chain of kernels.

It is built node by node through the driver's own library. CuPy can only capture a graph from a
stream, during which any thread's wait for the whole card is an error, and cannot update one.
"""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any, NamedTuple

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class KernelNode(NamedTuple):
    function: Any  # CuPy's
    grid: tuple[int, int]
    threads: int
    argument: int  # the host address of its one argument, which is read again at each update


class _Parameters(ctypes.Structure):
    """The first version of CUDA_KERNEL_NODE_PARAMS, which the unsuffixed functions take."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


@cache
def _libraries() -> tuple[Any, Any]:
    """For calls that may wait, and for brief ones, which keep the GIL."""
    return ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)


class KernelChain:
    """For one thread, on which its card is current."""

    def __init__(self, cupy: Any, kernels: Sequence[KernelNode]) -> None:
        self._cuda, self._kernels = cupy.cuda, kernels  # which keep their modules loaded
        self._waiting, self._brief = _libraries()
        graph = c_void_p()
        self._executable = c_void_p()
        weakref.finalize(self, _destroy, self._waiting, graph, self._executable).atexit = False
        self._check(self._brief.cuGraphCreate(byref(graph), 0))
        self._nodes: list[tuple[c_void_p, Any]] = []
        for function, grid, threads, argument in kernels:
            arguments = (c_void_p * 1)(argument)
            parameters = byref(_Parameters(function.ptr, (*grid, 1), (threads, 1, 1), 0, arguments))
            node = c_void_p()
            after = (byref(self._nodes[-1][0]), c_size_t(1)) if self._nodes else (None, c_size_t(0))
            self._check(self._brief.cuGraphAddKernelNode(byref(node), graph, *after, parameters))
            self._nodes.append((node, parameters))
        instantiate = self._waiting.cuGraphInstantiateWithFlags
        self._check(instantiate(byref(self._executable), graph, c_ulonglong(0)))

    def update(self, kernel: int) -> None:
        """Its argument has changed. Launches that are queued keep the one that they had."""
        set_parameters = self._brief.cuGraphExecKernelNodeSetParams
        self._check(set_parameters(self._executable, *self._nodes[kernel]))

    def launch(self) -> None:
        """On the current stream."""
        stream = c_void_p(self._cuda.get_current_stream().ptr)
        self._check(self._waiting.cuGraphLaunch(self._executable, stream))

    def _check(self, status: int) -> None:
        if status:
            raise self._cuda.driver.CUDADriverError(status)


def _destroy(library: Any, graph: c_void_p, executable: c_void_p) -> None:
    """CUDA lets a launch that is under way finish."""
    if executable:
        library.cuGraphExecDestroy(executable)
    if graph:
        library.cuGraphDestroy(graph)
