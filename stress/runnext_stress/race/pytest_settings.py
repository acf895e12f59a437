"""AccessKind one test is explored: pytest's options, overridden by the test's markers."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import pytest

from runnext.exploring import DEFAULT_RUNS
from runnext.race.modes import DEFAULT_TIMEOUT, checked_seed
from runnext.race.switching import Switching
from runnext_stress.race.pytest_selection import MARKER


@dataclass
class Settings:
    """Making one raises `TypeError` or `ValueError` for a bad value."""

    runs: int = DEFAULT_RUNS
    seed: int = 0
    switch: str = Switching().switch
    include: Iterable[str] = ()
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if not isinstance(self.runs, int) or self.runs < 1:
            raise ValueError(f"the number of runs must be an integer above 0, not {self.runs!r}")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"the timeout must be a number above 0, not {self.timeout!r}")
        self.seed = checked_seed("seed", self.seed)
        self.switching = Switching.checked(self.switch, self.include)

    @staticmethod
    def from_options(option: Namespace) -> "Settings":
        given = {
            "runs": option.runnext_race,
            "seed": option.runnext_seed,
            "switch": option.runnext_switch,
            "include": option.runnext_include,
            "timeout": option.runnext_timeout,
        }
        return Settings(**{name: value for name, value in given.items() if value is not None})

    def with_markers(self, item: pytest.Item) -> "Settings":
        """A test's own marker overrides its class's, and that its module's."""
        names, settings = [field.name for field in fields(self)], self
        for marker in reversed(list(item.iter_markers(MARKER))):
            if marker.args or not marker.kwargs.keys() <= set(names):
                raise TypeError(f"it takes only the keywords {', '.join(names)}")
            settings = replace(settings, **marker.kwargs)
        return settings
