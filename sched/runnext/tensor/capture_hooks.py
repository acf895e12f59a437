"""The hooks through which `capture` sees every op, and every request for a tensor's value.

They are below the rest of the package, so that any module can call them. Callers test `RECORDINGS`
first, so they pay for no call while nothing is being recorded.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from runnext.memory.layout import Array
from runnext.tensor.bound_op import BoundOp
from runnext_devices.device import Device

WRITES_TO_AN_ARRAY = (
    "writes to a NumPy array; make that a tensor, as `np.zeros_like(t)` and `ex.zeros` do, "
    "or an argument"
)


class CaptureError(RuntimeError):
    """`Executor.capture` cannot record a function, because a replay could not repeat what it does.

    A replay runs the function's tensor ops, and none of its Python. So a function is refused if it
    asks for a tensor's value (with `if`, `float` or `print`, for example), if it does something
    different when it is called again, or if it uses a writeable NumPy array that is not one of its
    arguments. The message names the line, and says what to change.

    It is also raised by a read of a tensor that the function made while it was being recorded,
    since such a tensor has no value. It is a subclass of `RuntimeError`.
    """


class RecordingHooks(Protocol):
    """What the rest of the package calls on the `Recording` that is open in this context."""

    def add(self, bound: BoundOp) -> list[Any]:
        """Record an op without running it. Returns its new tensors, which have no values."""

    def add_call(
        self,
        name: str,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Record a call, on tensors, of a NumPy function that has no op."""

    def tensor_of(self, value: Any, device: Device, *, is_borrowed: bool = False) -> Any:
        """A tensor with the value that an array or a scalar has now."""

    def note_plain(self, array: Array) -> None:
        """The elements of a plain NumPy array are about to be read."""

    def refuse(self, reason: str) -> NoReturn: ...


RECORDINGS: dict[RecordingHooks, None] = {}  # those that are open; each adds and removes itself
HERE: ContextVar[RecordingHooks | None] = ContextVar("runnext recording", default=None)


def recording_here() -> RecordingHooks | None:
    """The open recording of this context, if any. A task's context may outlive the recording."""
    recording = HERE.get()
    return recording if recording in RECORDINGS else None
