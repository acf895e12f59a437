"""A tensor's data, without `Tensor`'s NumPy interface: what dispatch and transfers work on."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from runnext.core.lowlevel import Dependency
from runnext.memory.layout import Array, Layout, address
from runnext.memory.storage import Replica, Storage
from runnext.ops.spec import Shape, TensorSpec, is_known
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.sync.platform import SYSTEM

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher


class OpenGraph:
    """A graph that still takes ops.

    Most of its results are dropped before it runs, so a result gets a storage only when someone
    asks for that.
    """

    __slots__ = ()

    def store(self, tensor: "TensorImpl") -> None:
        """Give a storage to a tensor that this graph will compute."""
        raise NotImplementedError


class TensorImpl(Dependency):
    """A layout over a storage, and the device on which its ops run.

    Most tensors are temporaries, so the fast paths leave the `STORED_FIELDS` unset. The first use
    of one reaches `Tensor.__getattr__`, which calls `_store`. `_cached_in` tells the states apart:

    - `LAZY_STORAGE`: `_cached` is the value itself, and nothing else refers to its memory.
    - An `OpenGraph`: that graph will compute it, and `_cached` is the number of its buffer there.
    - A `Replica`: `_cached` is its value in that replica, valid while the storage keeps the
      replica.
    - None: nothing is cached.
    """

    __slots__ = (
        "__weakref__",
        "_cached",
        "_cached_in",
        "_device",
        "_dispatcher",
        "_expected",
        "_layout",
        "_storage",
        "_view_copy",
    )

    def __init__(
        self,
        dispatcher: "Dispatcher",
        storage: Storage,
        device: Device,
        known: Layout | TensorSpec,
    ) -> None:
        self._dispatcher = dispatcher
        self._storage = storage
        self._device = device
        # With no layout of its own it is the whole storage, whose producer will supply one.
        self._layout = known if isinstance(known, Layout) else None
        self._expected = known if isinstance(known, TensorSpec) else _UNKNOWN
        self._view_copy: Replica | None = None  # of this view on a device, kept alive by this
        self._cached: Any = None
        self._cached_in: Any = None

    @classmethod
    def _fresh(cls, dispatcher: "Dispatcher", value: Any) -> Self:
        """A tensor of a new value on the host. Its storage is made only if someone asks."""
        tensor = _new(cls)
        tensor._dispatcher, tensor._device = dispatcher, HOST
        tensor._cached, tensor._cached_in = value, LAZY_STORAGE
        return tensor

    def _fresh_view(self, value: Array) -> Self:
        """A tensor of a writeable, non-empty view of `_cached`.

        Its layout is worked out on need.
        """
        view = _new(type(self))
        view._dispatcher, view._device, view._storage = self._dispatcher, HOST, self._storage
        view._cached, view._cached_in = value, self._cached_in
        return view

    def _store(self) -> None:
        """Fill in the fields that were left out as it was made. `_expected` is the last."""
        if isinstance(graph := self._cached_in, OpenGraph):
            graph.store(self)
            return
        with _STORING:
            try:
                object.__getattribute__(self, "_expected")
            except AttributeError:
                self._fill_in(np.asarray(self._cached))

    def _take(self, storage: Storage) -> None:
        """Receive a storage from its graph.

        These lines make no call, so Ctrl-C cannot part them.
        """
        self._storage, self._view_copy, self._expected = storage, None, _UNKNOWN
        self._cached_in = None

    def _fill_in(self, array: Array) -> None:
        layout, replica = Layout.of(array, scalar=array is not self._cached), self._cached_in
        if replica is None or replica is LAZY_STORAGE:
            self._layout, storage = layout, Storage(HOST, array, layout)
            self._cached_in, self._storage = storage.replicas[HOST], storage
        else:
            self._layout = layout._replace(offset=address(array) - address(replica.buffer))
        self._view_copy, self._expected = None, _UNKNOWN

    def _view(self, layout: Layout) -> Self:
        view = type(self)(self._dispatcher, self._storage, self._device, layout)
        view._view_copy = self._view_copy
        return view

    def _layout_now(self) -> Layout | None:
        return self._layout or self._storage.layout

    def _shape_now(self) -> Shape:
        layout = self._layout or self._storage.layout
        return self._expected.shape if layout is None else layout.shape

    def _dtype_now(self) -> np.dtype[Any] | None:
        layout = self._layout or self._storage.layout
        return self._expected.dtype if layout is None else layout.dtype

    def _has_spec(self) -> bool:
        return is_known(self._shape_now()) and self._dtype_now() is not None

    def _final_layout(self) -> Layout:
        """If the layout depends on values, this waits for the op that makes it, and may raise."""
        while (layout := self._layout or self._storage.layout) is None:
            for work in [*self._storage.history.writes]:
                work.done.result()
        return layout


_UNKNOWN = TensorSpec()
_STORING = SYSTEM.reentrant_lock()
_new = object.__new__

LAZY_STORAGE = Replica()  # in `_cached_in`: nothing else can know of this value
STORED_FIELDS = frozenset({"_storage", "_layout", "_expected", "_view_copy"})
