"""What code a run went through, and what it could not see."""

import re
import sys
from types import CodeType
from typing import TYPE_CHECKING, NamedTuple

from runnext.race.actors import digest
from runnext.race.search.conflicts import conflicts
from runnext.race.simulation.code_origin import is_installed, is_within

if TYPE_CHECKING:
    from runnext.race.simulation.run import Run

# Their calls are atomic, or are switch points already.
_TRANSPARENT_PACKAGES = frozenset(
    {"builtins", "_thread", "threading", "_queue", "queue", "concurrent", "time", "itertools"}
)


class Coverage(NamedTuple):
    codes: list[CodeType]  # the user's
    libraries: set[str]  # whose objects two actors shared
    sampled_lines: set[tuple[str, int]]  # lines that were not always a switch point
    unmanaged_names: set[str]  # of threads
    included: set[str]  # the names in `include` whose code ran
    has_met_unmanaged: bool  # so their timing may have decided who had to wait

    @staticmethod
    def of(run: "Run") -> "Coverage":
        preemption, include = run.preemption, run.spec.switching.include
        packages = preemption.objects.libraries
        shared = {packages.get(conflict.number, "") for conflict in conflicts(run.trace)}
        return Coverage(
            list(preemption.codes.values()),
            {x for x in shared - _TRANSPARENT_PACKAGES - {*include} if _is_library(x)},
            preemption.sampled_lines,
            {re.sub(r"-[0-9_]+", "", name) for name in run.unmanaged_names},
            {x for x in include if any(is_within(module, x) for module in preemption.modules)},
            run.waits.has_met_unmanaged or run.expects_unmanaged or bool(run.unmanaged_names),
        )

    def source_mark(self) -> int:
        """Leaves out file names and line numbers, so that moving code does not change it."""
        return sum({digest(_position_free_text(code)) for code in self.codes}) % (1 << 21)


def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names or (isinstance(file, str) and is_installed(file))


def _position_free_text(code: CodeType) -> str:
    numbers = [hex(x) for x in code.co_consts if type(x) is int]
    return f"{code.co_name}{code.co_code.hex()}{code.co_names}{numbers}"
