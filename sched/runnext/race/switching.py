"""Where a run may switch from one task or thread to another."""

from collections.abc import Iterable
from typing import NamedTuple

from runnext.core.lowlevel import OUR_PACKAGES

SWITCHES = ("lines", "sync", "tasks")  # tokens hold an index into this
_MODELLED = frozenset({*OUR_PACKAGES, "threading", "queue", "concurrent", "importlib"})


class Switching(NamedTuple):
    switch: str = "lines"
    include: tuple[str, ...] = ()  # installed modules and packages that count as the user's code

    @staticmethod
    def checked(switch: str, include: Iterable[str] = ()) -> "Switching":
        if switch not in SWITCHES:
            raise ValueError(f"switch must be 'lines', 'sync' or 'tasks', not {switch!r}")
        if isinstance(include, str) or not isinstance(include, Iterable):
            raise TypeError(f"include must be a list of module names, not {include!r}")
        names = list(include)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"include takes the names of modules, not {name!r}")
            if not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"include takes names as they are imported, not {name!r}")
            if name.partition(".")[0] in _MODELLED:
                raise ValueError(f"{name!r} cannot be included, as race mode itself runs on it")
        if names and switch == "tasks":
            raise ValueError("include has no effect with switch='tasks'")
        return Switching(switch, tuple(sorted(set(names))))


AT_TASKS = Switching("tasks")
