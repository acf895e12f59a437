"""Work on a device as a future, and the report of an error there that nobody reads.

A device passes an error from one op to the next by itself, when the first op's future may be
gone already. So the error carries its own report, which lasts for as long as it can be met.
"""

import traceback
from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

from runnext.core.lowlevel import EventFuture, WatchedFailure, safe_to_raise
from runnext_devices.device import Device, DeviceError
from runnext_devices.streams.device import StreamDevice

_KEY = "_runnext_report"


class _Report(WatchedFailure):
    """Logs a device's error if nobody reads it.

    It holds a copy of the error, since a cycle would put off the log until a collection.
    """

    __slots__ = ("has_failed_an_op",)

    has_failed_an_op: bool  # unset while only transfers have met it

    def log_if_unread(self) -> None:
        if hasattr(self, "has_failed_an_op"):
            super().log_if_unread()

    __del__ = log_if_unread

    def __reduce__(self) -> tuple[Any, ...]:
        """It stays behind when its error is pickled."""
        return type(None), ()


class Transfer(EventFuture):
    """The future of a copy.

    Its failure is not logged: it is tried again, or fails what needed it.
    """

    __slots__ = ()

    def _record(self, result: Any, error: BaseException | None) -> None:
        if error is None or isinstance(error, CancelledError):
            super()._record(result, error)
            return
        self._result, self._exception = self._report(error), safe_to_raise(error)
        self._done = True

    def _report(self, error: BaseException) -> _Report:
        return _report_of(error, self._label())


class DeviceOp(Transfer):
    """The future of a kernel. Its failure is logged if nobody reads it."""

    __slots__ = ()

    def _report(self, error: BaseException) -> _Report:
        report = super()._report(error)
        if not hasattr(report, "has_failed_an_op"):
            report.label, report.has_failed_an_op = self._label(), True
        return report


def take_over(error: BaseException) -> None:
    """Mark a device's error as read: it is about to be raised to the user, or in a task."""
    _report_of(error, "").is_read = True


def log_unread_faults(devices: Iterable[Device]) -> None:
    """A device keeps its fault for good, so that report would otherwise wait for the exit."""
    for device in devices:
        for fault in device._parts.context.faults if isinstance(device, StreamDevice) else ():
            if (report := vars(fault).get(_KEY)) is not None:
                report.log_if_unread()


def _report_of(error: BaseException, label: str) -> _Report:
    # A fault gives each op an error of its own, all with one cause.
    cause = error.__cause__ if isinstance(error, DeviceError) else None
    fields = vars(error if cause is None else cause)
    if fields.get(_KEY) is None:
        if _KEY in fields:  # it has been through pickle
            del fields[_KEY]
        fields.setdefault(_KEY, _Report(_copy_of(error), label))
    report: _Report = fields[_KEY]
    return report


def _copy_of(error: BaseException, with_cause: bool = True) -> BaseException:
    """Not by `copy`, which calls `__init__` with arguments that it may not take."""
    copy: BaseException
    try:
        copy = type(error).__new__(type(error), *error.args)
        object.__setattr__(copy, "args", error.args)
        vars(copy).update(vars(error))
        is_alike = str(copy) == str(error)
    except Exception:
        is_alike = False
    if not is_alike:
        copy = DeviceError(*traceback.format_exception_only(error)[:1])
        vars(copy).update(vars(error))
    vars(copy).pop(_KEY, None)
    if with_cause and error.__cause__ is not None:
        object.__setattr__(copy, "__cause__", _copy_of(error.__cause__, with_cause=False))
    return copy
