"""Values and errors as bytes.

Dask sees nothing else of a user's objects. So it looks inside no container, its scheduler
imports none of the user's modules, and a function that changes an argument changes a copy.
"""

import pickle
import traceback
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

from runnext_devices.device import DeviceError


def pack(value: Any, what: str) -> bytes:
    try:
        packed: bytes = cloudpickle.dumps(value, protocol=5)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled, which a cluster needs: {error}") from error
    return packed


def unpack(packed: bytes, what: str) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        error.add_note(f"raised while unpickling {what}")
        raise


class PackedError(Exception):
    """Raised on a worker in place of another error.

    Left to Dask, `SystemExit` would end the worker, and a task's own `CancelledError`
    or `OSError` could not be told from trouble with the cluster.
    """

    packed = b""

    @staticmethod
    def of(error: BaseException) -> "PackedError":
        story = "".join(traceback.format_exception(error)).rstrip()
        wrapper = PackedError(f"{type(error).__name__}: {_text_of(error)[:200]}")
        wrapper.packed = pickle.dumps((_pack_error(error), f"on the cluster:\n{story}"))
        return wrapper

    def original(self) -> BaseException:
        packed, story = pickle.loads(self.packed)
        error: BaseException
        try:
            error = pickle.loads(packed)
        except Exception as cause:
            error = DeviceError(f"a task on the cluster raised {self}, which cannot be unpickled")
            error.__cause__ = cause
        try:
            error.add_note(story)
        except Exception:
            pass  # a frozen dataclass takes no notes
        return error


class _WithoutInit:
    """Unpickles as an error. Pickle's own way calls `__init__` with `args`, which may not fit."""

    def __init__(self, kind: type[BaseException], args: Any, fields: dict[str, Any]) -> None:
        self._parts = kind, args, fields

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: Any, fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    object.__setattr__(error, "args", args)
    vars(error).update(fields)
    return error


def _pack_error(error: BaseException) -> bytes:
    """The fullest form that survives pickling."""
    kind, text = type(error), _text_of(error)
    for form in (error.with_traceback(None), _WithoutInit(kind, error.args, vars(error))):
        if (packed := _tried(form, kind, text)) is not None:
            return packed
    return _tried(_WithoutInit(kind, (text,), {}), kind, None) or pickle.dumps(
        DeviceError(f"a task on the cluster raised {kind.__name__}, which cannot be pickled")
    )


def _tried(form: object, kind: type[BaseException], text: str | None) -> bytes | None:
    try:
        packed: bytes = cloudpickle.dumps(form)
        copy = pickle.loads(packed)
    except Exception:
        return None
    # An `__init__` that builds the message from its argument has now built it twice.
    is_alike = text is None or type(form) is _WithoutInit or _text_of(copy) == text
    return packed if type(copy) is kind and is_alike else None


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
