"""The part of CuPy that runnext uses, over the simulator, so that the CUDA driver's code runs.

`test_cupy_names` holds every public name and parameter here to those of the real wheel.
"""

import ctypes
import itertools
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

import host_cuda
from runnext_devices.cuda import graphs
from runnext_devices.simulated.array import SimulatedArray
from runnext_devices.simulated.driver import SimulatedDriver
from runnext_devices.simulated.pool import MemoryPool
from runnext_devices.simulated.timeline import SimulatedFault, Timeline
from runnext_devices.sync.platform import SYSTEM

__version__ = "mock"

_cards = []
_pinned = []
_events = {}
_functions = {}
_thread = None


class _Thread(threading.local):
    def __init__(self):
        self.card = 0
        self.cards_left = []
        self.stacks = [[_Stream.null] for _ in _cards]
        self.linalg = "ignore"
        self.allocator = None
        self.plans = {}
        self.has_handle = False

    def make_current(self, stream):
        _cards[stream._card].timeline.entered.streams[:] = [stream._inner]


def _install(monkeypatch, cards, memory, physical=1 << 40):
    """Returns the simulated driver beneath each card. `memory` is the limit of its pool."""
    global _thread
    _cards[:] = [
        SimulatedDriver(
            f"cuda:{i}", Timeline(SYSTEM, 100e-6, 10e9, None), MemoryPool(SYSTEM, memory)
        )
        for i in range(cards)
    ]
    for index, card in enumerate(_cards):
        card.index = index
        card.timeline.default_stream.outer = _Stream.null
        card.limit, card.physical, card.handle_bytes = memory, physical, 0
        card.is_open = False
        _take_outside_the_pool(card, 0)
    _pinned.clear()
    _events.clear()
    _functions.clear()
    library = _DriverLibrary()
    monkeypatch.setattr(graphs, "_libraries", lambda: (library, library))
    _thread = _Thread()
    monkeypatch.setitem(sys.modules, "cupy", sys.modules[__name__])
    monkeypatch.setitem(sys.modules, "cupyx", cupyx)
    for name in ("data", "device", "set", "get", "copy", "__dlpack__"):
        monkeypatch.setattr(SimulatedArray, name, vars(ndarray)[name], raising=False)
    return _cards.copy()


def _error_class(name, field="status"):
    def __init__(self, code):
        RuntimeError.__init__(self, f"CUDA error {code}")
        setattr(self, field, code)

    return type(name, (RuntimeError,), {"__init__": __init__, "__module__": __name__})


_CUDARuntimeError = _error_class("CUDARuntimeError")
_CUBLASError = _error_class("CUBLASError")


def _take_outside_the_pool(card, nbytes, error=None):
    """As a library or another process does. The pool does not give way."""
    if nbytes > card.physical - card.pool.total:
        raise error
    card.physical -= nbytes
    card.pool.capacity = min(card.limit, card.physical)


def _mem_get_info():
    card = _cards[_thread.card]
    card.is_open = True
    with _faults_as_cuda_errors():
        card.timeline.check()
    return card.physical - card.pool.total, card.physical


@contextmanager
def _faults_as_cuda_errors():
    try:
        yield
    except SimulatedFault:
        raise _CUDARuntimeError(700) from None


def _require_card(index):
    assert _thread.card == index, f"card {index} is used while card {_thread.card} is current"


class _Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        _thread.cards_left.append(_thread.card)
        self.use()

    def __exit__(self, *args):
        _Device(_thread.cards_left.pop()).use()

    def use(self):
        _cards[self.id].is_open = True
        _thread.card = self.id


class _Event:
    def __init__(self, block=False, disable_timing=False):
        self._card, self._marker = _thread.card, None
        _cards[self._card].is_open = True
        self.ptr = id(self)
        _events[self.ptr] = self

    def synchronize(self):
        with _faults_as_cuda_errors():
            self._marker.synchronize()


class _Stream:
    def __init__(self, null=False, non_blocking=False):
        assert non_blocking
        self._card, self._inner = _thread.card, _cards[_thread.card].stream()
        self._inner.outer, self.ptr = self, id(self)

    def __enter__(self):
        self.use()
        _thread.stacks[self._card].append(self)

    def __exit__(self, *args):
        stack = _thread.stacks[self._card]
        stack.pop()
        _thread.make_current(stack[-1])

    def use(self):
        _require_card(self._card)
        _thread.make_current(self)

    def record(self, event=None):
        event = event or _Event()
        assert event._card == self._card
        with _faults_as_cuda_errors():
            event._marker = self._inner.record()
        return event

    def wait_event(self, event):
        with _faults_as_cuda_errors():
            self._inner.wait(event._marker)

    def synchronize(self):
        self.record().synchronize()


class _NullStream(_Stream):
    """One object for all cards: it means the current one's."""

    ptr = 0
    _card = property(lambda self: _thread.card)
    _inner = property(lambda self: _cards[_thread.card].timeline.default_stream)

    def __init__(self):
        pass


_Stream.null, _Stream.ptds = _NullStream(), _NullStream()


def _device_synchronize():
    with _faults_as_cuda_errors():
        for marker in [stream.record() for stream in _cards[_thread.card].timeline.streams]:
            marker.synchronize()


class _UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self._card = ptr, size, owner, device_id
        while not hasattr(owner, "memory"):  # down to the simulator's block
            owner = owner._array._owner if hasattr(owner, "_array") else owner._owner
        self.memory = owner.memory


class _MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, value):
        return _MemoryPointer(self.mem, self.ptr - self.mem.ptr + value)

    def copy_from_host_async(self, mem, size, stream=None):
        self._copy(self.ptr, mem, mem, size, stream)

    def copy_to_host_async(self, mem, size, stream=None):
        self._copy(mem, self.ptr, mem, size, stream)

    def copy_from_device_async(self, src, size, stream=None):
        assert cuda.runtime.deviceCanAccessPeer(self.mem._card, src.mem._card)
        for pointer in (self, src):
            assert 0 <= pointer.ptr - pointer.mem.ptr <= pointer.mem.size - size
        alive, target, source = (self.mem.memory, src.mem.memory), self.ptr, src.ptr
        with _faults_as_cuda_errors():
            stream._inner.run(lambda alive=alive: ctypes.memmove(target, source, size))

    def _copy(self, target, source, host, size, stream):
        assert any(0 <= host - x.ctypes.data <= x.nbytes - size for x in _pinned)
        assert 0 <= self.ptr - self.mem.ptr <= self.mem.size - size
        with _faults_as_cuda_errors():
            stream._inner.run(lambda alive=self.mem.memory: ctypes.memmove(target, source, size))


class ndarray:
    def __new__(cls, shape, dtype=float, memptr=None, strides=None):
        mem = memptr.mem
        data = np.ndarray(shape, dtype, mem.memory, memptr.ptr - mem.ptr, strides)
        assert data.flags.aligned
        return SimulatedArray(_cards[mem._card], data, mem)

    @property
    def data(self):
        mem = _UnownedMemory(0, 0, self._owner, self._driver.index)
        mem.ptr, mem.size = mem.memory.ctypes.data, mem.memory.nbytes
        return _MemoryPointer(mem, self._data.ctypes.data - mem.ptr if self.size else 0)

    @property
    def device(self):
        return _Device(self._driver.index)

    def set(self, arr, stream=None):
        self.data.copy_from_host_async(arr.ctypes.data, arr.nbytes, stream)

    def get(self, stream=None, order="C", out=None, blocking=True):
        if not blocking:
            return self.data.copy_to_host_async(out.ctypes.data, out.nbytes, stream)
        self._driver.current_stream().record().synchronize()
        return self._data.copy()

    def copy(self, order="C"):
        if self.dtype.names and not self.dtype.isalignedstruct:
            raise ValueError("the fields of a structured dtype must be aligned")
        return self.__getattr__("copy")(order)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None):
        return self


class ufunc:
    def __init__(self, inner):
        self._inner = inner

    def __call__(self, *args, **kwargs):
        for x in args:
            if isinstance(x, SimulatedArray):
                _require_card(x._driver.index)
        if self._inner is np.matmul and not _thread.has_handle:
            card = _cards[_thread.card]
            _take_outside_the_pool(card, card.handle_bytes, _CUBLASError(3))
            _thread.has_handle = True
        return self._inner(*args, **kwargs)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(np, name)
    return ufunc(found) if isinstance(found, np.ufunc) else found


def empty(shape, dtype=float):
    with _faults_as_cuda_errors():
        return _cards[_thread.card].namespace.empty(shape, dtype)


def asarray(a, *, blocking=False):
    array, staged = empty(a.shape, a.dtype), a.copy()
    array._driver.current_stream().run(lambda data=array._data: np.copyto(data, staged))
    if blocking:
        array.get()
    return array


def get_default_memory_pool():
    def pool():
        return _cards[_thread.card].pool

    return SimpleNamespace(
        get_limit=lambda: _cards[_thread.card].limit,
        used_bytes=lambda: pool().used(),
        free_bytes=lambda: pool().total - pool().used(),
        total_bytes=lambda: pool().total,
        free_all_blocks=lambda: pool().free_all_blocks(),
    )


def _compile_using_nvrtc(source, options=(), *, cache_in_memory=False):
    assert "--fmad=false" in options
    return host_cuda.Library(source), None


class _Module:
    def load(self, cubin):
        self._library, self._card = cubin, _thread.card

    def get_function(self, name):
        def launch(grid, block, args):
            _require_card(self._card)
            card, (arguments,) = _cards[self._card], args
            assert arguments.size == 1
            assert arguments.nbytes == self._library.argument_bytes <= 4096
            call = partial(self._library.run, name, grid, *block, arguments.tobytes())
            # A card gives no memory back while a kernel is queued.
            segments = [*card.pool._segments.values()]
            with _faults_as_cuda_errors():
                card.current_stream().run(lambda alive=segments: call())

        launch.ptr, launch.argument_bytes = id(launch), self._library.argument_bytes
        _functions[launch.ptr] = launch
        return launch


class _DriverLibrary:
    """The calls that build a graph. Like CUDA's, each copies a node's argument at once."""

    def __init__(self):
        self.graphs, self.executables, self.updates = {}, {}, 0
        self._handles = itertools.count(1)

    def _node(self, parameters):
        given = parameters._obj
        function = _functions[given.function]
        data = ctypes.string_at(given.arguments[0], function.argument_bytes)
        argument = np.frombuffer(data, (np.void, len(data)))
        return partial(function, tuple(given.grid[:2]), (given.block[0],), (argument,))

    def cuGraphCreate(self, graph, flags):
        graph._obj.value = next(self._handles)
        self.graphs[graph._obj.value] = {}

    def cuGraphAddKernelNode(self, node, graph, after, count, parameters):
        nodes = self.graphs[graph.value]
        assert [*nodes][-1:] == ([after._obj.value] if count.value else [])
        node._obj.value = next(self._handles)
        nodes[node._obj.value] = self._node(parameters)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable._obj.value = next(self._handles)
        self.executables[executable._obj.value] = {**self.graphs[graph.value]}

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        assert node.value in self.executables[executable.value]
        self.executables[executable.value][node.value] = self._node(parameters)
        self.updates += 1

    def cuGraphLaunch(self, executable, stream):
        assert stream.value == cuda.get_current_stream().ptr
        for launch in self.executables[executable.value].values():
            launch()

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable.value]

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]


def _current_stream(device_id=-1):
    return _cards[_thread.card if device_id < 0 else device_id].current_stream().outer


def _alloc_pinned_memory(size):
    _pinned.append(np.empty(size + 64, np.uint8))
    return _pinned[-1].data


def _get_allocator():
    card = _cards[_thread.card]
    return _thread.allocator or (lambda size: card.pool.allocate(size, card.current_stream()))


@contextmanager
def _using_allocator(allocator=None):
    before, _thread.allocator = _thread.allocator, allocator
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "allocator", before)
        stack.enter_context(_cards[_thread.card].user_code(lambda _, size: allocator(size)))
        yield


@contextmanager
def _errstate(*, linalg=None):
    before, _thread.linalg = _thread.linalg, linalg
    try:
        yield
    finally:
        _thread.linalg = before


class _Fft:
    """A plan keeps a work area from the pool, for as long as it is in its thread's cache."""

    config = SimpleNamespace(get_plan_cache=lambda: _thread.plans)

    def __getattr__(self, name):
        def transform(array, *args, **kwargs):
            key = name, array.shape, array.dtype
            if key not in _thread.plans:
                _thread.plans[key] = empty(array.nbytes, np.uint8)
            return getattr(np.fft, name)(array, *args, **kwargs)

        return transform


fft = _Fft()
cupyx = SimpleNamespace(errstate=_errstate)
cuda = SimpleNamespace(
    Device=_Device,
    Event=_Event,
    Module=_Module,
    compiler=SimpleNamespace(compile_using_nvrtc=_compile_using_nvrtc),
    Stream=_Stream,
    MemoryPointer=_MemoryPointer,
    UnownedMemory=_UnownedMemory,
    alloc_pinned_memory=_alloc_pinned_memory,
    get_allocator=_get_allocator,
    using_allocator=_using_allocator,
    get_current_stream=_current_stream,
    runtime=SimpleNamespace(
        CUDARuntimeError=_CUDARuntimeError,
        eventQuery=lambda event: 0 if _events[event]._marker.reached else 600,
        deviceCanAccessPeer=lambda device, peerDevice: int(device != peerDevice),
        deviceSynchronize=_device_synchronize,
        getDevice=lambda: _thread.card,
        getDeviceCount=lambda: len(_cards),
        memGetInfo=_mem_get_info,
        getDeviceProperties=lambda device: {
            "name": b"Mock",
            "totalGlobalMem": _cards[device].physical,
        },
    ),
)
