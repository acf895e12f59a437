"""Telling the user's own code from that of the libraries it calls."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from runnext.core.packages import OUR_PACKAGES

_INSTALLED = frozenset({"site-packages", "dist-packages"})
_NEVER_THEIRS = frozenset({*OUR_PACKAGES, "numpy"})


class Authors:
    """Theirs is whatever is not installed, and the package of the function that they wrapped."""

    def __init__(self, fn: Any) -> None:
        self._package = _package(getattr(getattr(fn, "func", fn), "__module__", None))

    def wrote(self, module_globals: Mapping[str, Any]) -> bool:
        """The standard library counts too, since it acts on their behalf."""
        package = _package(module_globals.get("__name__"))
        if package in _NEVER_THEIRS:
            return False
        return package == self._package or not _is_installed(str(module_globals.get("__file__")))

    def own(self, module_globals: Mapping[str, Any]) -> bool:
        """As `wrote`, without the standard library."""
        package = _package(module_globals.get("__name__"))
        is_standard = package in sys.stdlib_module_names and package != self._package
        return not is_standard and self.wrote(module_globals)

    def own_class(self, kind: type) -> bool:
        name = str(kind.__module__)
        return self.own(getattr(sys.modules.get(name), "__dict__", None) or {"__name__": name})


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    return not _INSTALLED.isdisjoint(PurePath(file).parts)
