"""Putting a bug into a real function, by editing its source."""

import inspect
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple


class Bug(NamedTuple):
    function: Callable
    edits: dict[str, str]  # each key must occur exactly once in the function
    case: Callable
    symptom: str  # part of the failure that the case must report
    needs_gil: bool = False


@contextmanager
def planted(function, edits):
    """Swaps the function's code, so that aliases and bound methods have the bug too."""
    original = function.__code__
    source = inspect.getsource(original)
    for old, new in edits.items():
        if (count := source.count(old)) != 1:
            raise LookupError(f"{function.__qualname__} has {old!r} {count} times, and not once")
        source = source.replace(old, new)
    # The `if` takes a method's indentation, and the blank lines keep its line numbers.
    padded = "\n" * (original.co_firstlineno - 2) + "if True:\n" + source
    constants = compile(padded, original.co_filename, "exec").co_consts
    [edited] = [c for c in constants if isinstance(c, CodeType) and c.co_name == original.co_name]
    function.__code__ = edited.replace(co_qualname=original.co_qualname)
    try:
        yield
    finally:
        function.__code__ = original
