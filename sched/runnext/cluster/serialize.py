"""Values and errors as bytes.

Dask sees nothing else of a user's objects. So it reorders no array and searches no container, its
scheduler imports none of the user's modules, and a function that changes an argument changes a
copy.
"""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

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
        details = "".join(traceback.format_exception(error)).rstrip()
        wrapper = PackedError(f"{type(error).__name__}: {_text_of(error)[:200]}")
        wrapper.packed = pickle.dumps((_pack_error(error), f"on the cluster:\n{details}"))
        return wrapper

    def original(self) -> BaseException:
        packed, details = pickle.loads(self.packed)
        error: BaseException
        try:
            error = pickle.loads(packed)
        except Exception as cause:
            error = DeviceError(f"a task on the cluster raised {self}, which cannot be unpickled")
            error.__cause__ = cause
        try:
            error.add_note(details)
        except Exception:
            pass  # a frozen dataclass takes no notes
        return error


class _Reduced:
    """Pickles by the given `reduce`, and not by Dask's reducer for errors, which loses fields."""

    def __init__(self, reduce: Callable[[], Any]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce()


def _without_init(kind: type[BaseException], args: Any, fields: dict[str, Any]) -> BaseException:
    """Pickle's own way calls `__init__` with `args`, which need not be what it takes."""
    error = kind.__new__(kind)
    object.__setattr__(error, "args", args)
    vars(error).update(fields)
    return error


def _pack_error(error: BaseException) -> bytes:
    """The fullest form that survives pickling."""
    kind, text = type(error), _text_of(error)
    return (
        _tried(error.__reduce__, kind, text)
        or _tried(lambda: (_without_init, (kind, error.args, vars(error))), kind)
        or _tried(lambda: (_without_init, (kind, (text,), {})), kind)
        or pickle.dumps(DeviceError(f"a task raised {kind.__name__}, which cannot be pickled"))
    )


def _tried(reduce: Callable[[], Any], kind: type, text: str | None = None) -> bytes | None:
    """The pickle that `reduce` gives, if it loads as the same kind of error. Otherwise None."""
    try:
        packed: bytes = cloudpickle.dumps(_Reduced(reduce))
        copy = pickle.loads(packed)
    except Exception:
        return None
    # An `__init__` that builds the message from its argument has now built it twice.
    return packed if type(copy) is kind and text in (None, _text_of(copy)) else None


def _text_of(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return ""
