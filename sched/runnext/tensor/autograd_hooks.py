"""Where gradient tapes listen. A tape marks the storages that it holds, and sees their uses."""

import dis
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from runnext.memory.storage import Storage
from runnext.tensor.bound_op import BoundOp
from runnext.tensor.call_site import user_frame
from runnext.tensor.impl import TensorImpl
from runnext_devices.sync.platform import SYSTEM

# Keys of tapes, and not the tapes: a task keeps its context for as long as it is pending.
OPEN_HERE: ContextVar[tuple[object, ...]] = ContextVar("runnext open tapes", default=())

# Every tape that has marked a storage.
LISTENERS: dict["weakref.ref[TapeListener]", None] = {}

_STORE_ITEM = dis.opmap["STORE_SUBSCR"]
_MARKING = SYSTEM.reentrant_lock()  # guards the making of a storage's `tapes`


class FallbackCall(NamedTuple):
    """A function with no op, about to be called on the values of its tensors."""

    name: str
    fn: Callable[..., Any] | str  # a string names a method of the first argument
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    tensors: list[tuple[Any, TensorImpl]]  # each with its value
    plain: list[Any]
    may_write: bool


class TapeListener(Protocol):
    is_live: bool

    def storages(self) -> list[Storage]:
        """Those that it has marked."""

    def before_op(self, bound: BoundOp) -> Callable[[list[Any]], None]:
        """Returns what to call with the op's new tensors, once it has been issued."""

    def before_call(self, call: FallbackCall) -> Callable[[Any], None]:
        """Returns what to call with the result."""

    def before_export(self, tensor: TensorImpl, way: str) -> None:
        """Its value is about to leave tensors behind, and the user has not asked for that."""

    def before_read(self, tensor: TensorImpl) -> None:
        """The user has asked for its value, as with `numpy()` or `float`."""


def mark(storage: Storage, listener: TapeListener) -> None:
    """The mark goes when the listener does."""
    with _MARKING:
        tapes = storage.tapes = {} if storage.tapes is None else storage.tapes
    tapes.setdefault(weakref.ref(listener, tapes.pop))
    LISTENERS.setdefault(weakref.ref(listener, LISTENERS.pop))


def live_listeners() -> list[TapeListener]:
    listeners = [reference() for reference in [*LISTENERS]]
    return [listener for listener in listeners if listener is not None and listener.is_live]


def is_held(tensor: TensorImpl) -> bool:
    """Whether a tape holds its memory, perhaps through another borrower."""
    storage = tensor._storage
    if storage.tapes and listeners_of([tensor]):
        return True
    may_share = storage.exports or (storage.borrowed is not None and storage.borrowed.is_users)
    tapes = live_listeners() if may_share else []
    return any(x.history is storage.history for tape in tapes for x in tape.storages())


def listeners_of(operands: Iterable[Any]) -> list[TapeListener]:
    found: dict[TapeListener, None] = {}
    for x in operands:
        if isinstance(x, TensorImpl) and (tapes := x._storage.tapes):
            for reference in [*tapes]:
                if (listener := reference()) is not None and listener.is_live:
                    found[listener] = None
    return [*found]


def note_number(tensor: TensorImpl) -> None:
    """`array[i] = t` asks for a number just as `float(t)` does. The instruction tells which."""
    if tensor._storage.tapes:
        frame = user_frame(1)
        if frame.f_code.co_code[frame.f_lasti] == _STORE_ITEM:
            note_export(tensor, "written to a NumPy array")


def note_export(tensor: TensorImpl, way: str) -> None:
    if tensor._storage.tapes:
        for listener in listeners_of([tensor]):
            listener.before_export(tensor, way)


def note_read(tensor: TensorImpl) -> None:
    for listener in listeners_of([tensor]):
        listener.before_read(tensor)
