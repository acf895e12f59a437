"""The catalogue of buggy programs. Each takes `fixed`, which makes it its own corrected twin."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

import runnext

EFFORT = int(os.environ.get("RUNNEXT_TEST_EFFORT", 1))


@dataclass(frozen=True)
class Bug:
    program: Callable
    phrases: tuple[str, ...]
    simulated: bool

    def options(self):
        return {"devices": [runnext.SimulatedDevice()]} if self.simulated else {}

    def expected(self):
        phrases = [re.sub("@(`.+?`)", r"(submitted at \1)", phrase) for phrase in self.phrases]
        return [re.sub("`(.+?)`", self._place_of, phrase) for phrase in phrases]

    def _place_of(self, quoted):
        lines, first = inspect.getsourcelines(self.program)
        body = next(index for index, line in enumerate(lines) if line.startswith("def "))
        (offset,) = [index for index in range(body, len(lines)) if quoted[1] in lines[index]]
        return f"{inspect.getfile(self.program)}:{first + offset}"


def bug(*phrases, simulated=False):
    """The report must hold these phrases.

    `code` stands for the file and line of that code, and @`code` for "(submitted at ...)" them.
    """
    return lambda program: Bug(program, phrases, simulated)


def bugs_in(*modules):
    return {name: x for module in modules for name, x in vars(module).items() if type(x) is Bug}
