"""Where `capture` listens. Every op, and every request for a tensor's bytes, passes one of these.

Callers look at `RECORDINGS` first, so that they pay for no call while nothing is being recorded.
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
    """A function does something that a replay could not repeat."""


class RecordingHooks(Protocol):
    def add(self, bound: BoundOp) -> list[Any]:
        """Returns the op's new tensors, which have no values."""

    def add_call(
        self,
        name: str,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Of a function with no op, on tensors."""

    def tensor_of(self, value: Any, device: Device, *, is_borrowed: bool = False) -> Any:
        """Of an array or a scalar, as it is now."""

    def note_plain(self, array: Array) -> None:
        """Its elements are about to be read."""

    def refuse(self, reason: str) -> NoReturn: ...


RECORDINGS: dict[RecordingHooks, None] = {}  # those that are open; each adds and removes itself
HERE: ContextVar[RecordingHooks | None] = ContextVar("runnext recording", default=None)


def recording_here() -> RecordingHooks | None:
    """A task keeps its submitter's context, and may outlive the recording."""
    recording = HERE.get()
    return recording if recording in RECORDINGS else None
