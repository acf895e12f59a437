"""Giving an op's floating-point warnings and errors later, as NumPy would have at the call.

An op may run on another thread, and long after it was issued. So it keeps the user's line, the
`np.errstate` and the warning filters of that moment.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context
from functools import lru_cache
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from runnext.core.lowlevel import variable_set_by
from runnext.ops.float_errors import ErrorLog, own_errstate, report_flags
from runnext.tensor.call_site import CallSite, user_frame

_QUIET = frozenset({"ignore", "warn"})

# NumPy's token for an `errstate`, the warning filters, and that `errstate`.
_Settings: TypeAlias = tuple[object, list[Any], Mapping[str, str]]
# What an `IssueInfo` is made from: a frame's code, offset and globals, and the settings.
Origin: TypeAlias = tuple[CodeType, int, dict[str, Any], _Settings]


class IssueInfo:
    """Where an op was issued, under which settings, and how its graph is to run it."""

    __slots__ = ("context", "errstate", "filters", "may_fail", "risks", "seconds", "site")

    def __init__(
        self,
        site: CallSite,
        errstate: Mapping[str, str],
        seconds: float,
        filters: Sequence[Any] | None = None,
    ) -> None:
        self.site = site
        self.errstate = errstate
        self.filters = filters  # of warnings; None if it runs as it is issued
        self.seconds = seconds  # by the op table
        self.context: Context | None = None  # set if it is a call to NumPy, which runs in it
        self.may_fail = False
        self.risks: Iterable[int] = ()  # the numbers of the ops whose failure it would share

    @own_errstate
    def call(self, fn: Callable[[], Any], *, once: bool) -> Any:
        """Run an op that is a task by itself, and then report its floating-point errors.

        With `once`, an error that several pieces of the op have had is reported one time.
        """
        if not can_report(frozenset(self.errstate.values())):
            return fn()
        log = ErrorLog()
        with np.errstate(all="log", call=log):
            result = fn()
        for bit, function in dict.fromkeys(log.take()) if once else log.take():
            self.report(bit, function)
        return result

    def report(self, flags: int, function: str) -> None:
        """Warn or raise for each floating-point flag that NumPy's `function` has set."""
        if not flags:
            return
        # The modes that call the user's code need NumPy's settings, which are not in force now.
        modes = {x: y if can_report(frozenset([y])) else "warn" for x, y in self.errstate.items()}
        report_flags(flags, function, modes, self._warn)

    def _warn(self, message: str) -> None:
        """The filters may have changed since, as at the end of a `catch_warnings` block."""
        site, (file, line) = self.site, self.site.place
        for action, text, category, module, only_line in self.filters or ():
            if (
                issubclass(RuntimeWarning, category)
                and _matches(text, message)
                and _matches(module, site.module_name)
                and only_line in (0, line)
            ):
                if action == "ignore":
                    return
                if action == "error":
                    raise RuntimeWarning(message)
                break
        registry = site.globals.setdefault("__warningregistry__", {})
        try:
            warnings.warn_explicit(message, RuntimeWarning, file, line, site.module_name, registry)
        except RuntimeWarning as warning:
            if self.filters is None:
                raise
            warnings.showwarning(warning, RuntimeWarning, file, line)


_ERRSTATE = variable_set_by(lambda: np.seterr(all="ignore"))


@lru_cache(maxsize=16)
def _errstate_for(token: object) -> tuple[Mapping[str, str], frozenset[str]]:
    errstate: Any = np.geterr()
    return errstate, frozenset(errstate.values())


def current_errstate() -> tuple[Mapping[str, str], frozenset[str]]:
    """As `np.geterr`, at a tenth of the cost; and the modes that are in it."""
    return _errstate_for(_ERRSTATE.get())


def can_report(modes: frozenset[str]) -> bool:
    """Whether `IssueInfo` can act on these modes of `np.errstate`. The rest are left to NumPy."""
    return modes <= {*_QUIET, "raise"}


def issue_info_now(seconds: float, own_frames: int) -> IssueInfo | None:
    """For the op that is being issued. None if a floating-point error in it would have to raise."""
    origin = origin_now(own_frames + 1)
    return None if origin is None else issue_info_from(origin, seconds)


def issue_info_of_task(site: CallSite) -> IssueInfo:
    """For the op that is being issued, which fails alone and so may have any settings."""
    return IssueInfo(site, current_errstate()[0], 0.0, [*current_filters()])


def issue_info_from(origin: Origin, seconds: float) -> IssueInfo:
    code, offset, names, (_, filters, errstate) = origin
    return IssueInfo(CallSite.at(code, offset, names), errstate, seconds, filters)


def origin_now(own_frames: int) -> Origin | None:
    """Like `issue_info_now`, but a tuple, which takes a third of the time to make."""
    global _harmless
    frame, settings = user_frame(own_frames + 1), _harmless
    if _ERRSTATE.get() is not settings[0] or current_filters() != settings[1]:
        errstate, modes = current_errstate()
        settings = _ERRSTATE.get(), [*current_filters()], errstate
        if not may_raise(modes):
            _harmless = settings
        elif may_raise(modes, CallSite(frame).module_name):
            return None
    return frame.f_code, frame.f_lasti, frame.f_globals, settings


def cannot_raise() -> bool:
    """Whether a floating-point error in the user's code would at most warn."""
    token, filters, _ = _harmless
    return (_ERRSTATE.get() is token and current_filters() == filters) or bool(origin_now(1))


# The last settings under which no op could raise. Any thread sets it.
_harmless: _Settings = None, [], {}


def may_raise(modes: frozenset[str], module_name: str | None = None) -> bool:
    """Whether an error could be an exception, or call the user's code: in that module, or any."""
    if not modes <= _QUIET:
        return True
    if "warn" in modes:
        for action, message, category, module, line in current_filters():
            if not issubclass(RuntimeWarning, category):
                continue
            if module_name is None or _matches(module, module_name):
                if action == "error":
                    return True
                if message is None and not line and (module_name or module is None):
                    break
    return False


def _filters() -> Sequence[Any]:
    return warnings.filters


# From Python 3.14, `catch_warnings` may keep them in a context variable.
current_filters = getattr(warnings, "_get_filters", _filters)


def _matches(wanted: re.Pattern[str] | str | None, text: str) -> bool:
    return bool(wanted.match(text)) if isinstance(wanted, re.Pattern) else wanted in (None, text)
