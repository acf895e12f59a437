"""What a region does to arrays, once the types of its operands are known.

A value is a `Known`, a `Pending`, a `SliceOf`, a tuple of values, or `STORED`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

STORED: Any = object()  # the value of a statement whose target is an array, which it has written


class CannotFuse(Exception):
    """A statement cannot be in the region. The text says why."""


class Known:
    """A real object, which the region has before it runs."""

    __slots__ = ("is_literal", "name", "value")

    def __init__(self, name: str, value: Any, *, is_literal: bool = False) -> None:
        self.name = name  # of its variable in generated code
        self.value = value  # only while that code is being made, unless it is a literal
        self.is_literal = is_literal


class Pending:
    """The result of a call on arrays. `fn` is a function, or the name of a method."""

    __slots__ = ("args", "fn", "keywords", "line", "scalars", "temporaries")

    def __init__(self, fn: Any, args: tuple[Any, ...], keywords: dict[str, Any], line: int) -> None:
        self.fn = fn
        self.args = args
        self.keywords = keywords
        self.line = line
        self.scalars: list[Known] = []  # the arguments that are bound as the program runs
        self.temporaries: tuple[bool, ...] = ()  # of a binary operator: which may have no name

    @property
    def known(self) -> list[Known]:
        return [x for x in leaves((self.args, *self.keywords.values())) if type(x) is Known]


class SliceOf:
    """A slice whose start, stop and step are values."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Any) -> None:
        self.parts = parts


class Traced(NamedTuple):
    """One statement, as steps."""

    line: int
    steps: list[Pending]
    value: Any
    names: Any  # the local that takes the value, or a tuple of such; None for any other target
    binds: list[str]
    live: frozenset[str]
    may_run_code: bool  # as the function makes its store


def leaves(value: Any) -> Iterator[Any]:
    if type(value) is SliceOf:
        value = value.parts
    if type(value) is tuple:
        for part in value:
            yield from leaves(part)
    else:
        yield value


def build(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple(build(x, leaf) for x in value)
    return slice(*build(value.parts, leaf)) if type(value) is SliceOf else leaf(value)


def text_of(value: Any, leaf: Callable[[Any], str]) -> str:
    if type(value) is tuple:
        return f"({''.join(text_of(x, leaf) + ', ' for x in value)})"
    return f"slice{text_of(value.parts, leaf)}" if type(value) is SliceOf else leaf(value)
