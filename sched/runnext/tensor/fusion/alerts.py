"""The floating-point errors of fused ops: one report for each op and kind, naming the op's line."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runnext.tensor.fusion.steps import Step
from runnext.tensor.sites import Site

# What NumPy calls each kind in a message and in `errstate`, in the order in which it reports them.
_KINDS = {
    "divide by zero": "divide",
    "overflow": "over",
    "underflow": "under",
    "invalid value": "invalid",
}
_QUIET = frozenset({"ignore", "warn"})
_REPORTABLE = _QUIET | {"raise"}


class Alert(NamedTuple):
    message: str
    is_error: bool
    site: Site

    def report(self) -> None:
        if self.is_error:
            raise FloatingPointError(self.message)
        site, module = self.site, self.site.module_name
        registry = site.globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(self.message, RuntimeWarning, *site.place, module, registry)


def alerts_of(steps: Iterable[Step]) -> list[Alert]:
    alerts = []
    for step in steps:
        for kind, setting in _KINDS.items() if step.alerts else ():
            if kind in step.alerts and (mode := step.entry.errstate[setting]) != "ignore":
                message = f"{kind} encountered in {step.alerts[kind]}"
                alerts.append(Alert(message, mode == "raise", step.entry.site))
    return alerts


def can_report(errstate: Mapping[str, str]) -> bool:
    """The other modes call the user's own code, which only NumPy does as NumPy would."""
    return _REPORTABLE.issuperset(errstate.values())


def may_raise(errstate: Mapping[str, str], site: Site) -> bool:
    """Whether a floating-point error at `site` could be an exception."""
    modes = set(errstate.values())
    if not modes <= _QUIET:
        return True
    if "warn" in modes:
        for action, message, category, module, line in current_filters():
            if issubclass(RuntimeWarning, category) and _matches(module, site.module_name):
                if action == "error":
                    return True
                if message is None and not line:
                    break
    return False


def current_filters() -> Sequence[Any]:
    # From Python 3.14, `catch_warnings` may keep them in a context variable.
    filters: Sequence[Any] = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    return filters


def _matches(module: re.Pattern[str] | str | None, name: str) -> bool:
    return (
        module in (None, name) if not isinstance(module, re.Pattern) else bool(module.match(name))
    )
