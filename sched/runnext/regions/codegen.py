"""Building a small function from lines of text.

Objects reach it as named constants, so no text of the user's is ever compiled.
"""

from collections.abc import Callable, Iterable
from typing import Any


class FunctionBuilder:
    def __init__(self, **names: Any) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"__name__": __name__, **names}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def define(self, parameters: Iterable[str], lines: Iterable[str]) -> Callable[..., Any]:
        text = f"def region({', '.join(parameters)}):\n    " + "\n    ".join(lines)
        exec(compile(text, "<runnext region>", "exec"), self.names)
        function: Callable[..., Any] = self.names.pop("region")
        return function


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
