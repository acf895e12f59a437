"""Names, places and tables as plain text."""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """The first `left` columns are aligned on the left, and the rest on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if column < left else '>'}{width}" for column, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def label_of(fn: Any) -> str:
    try:
        fn = getattr(fn, "func", fn)
        return str(getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__name__))
    except Exception:  # a callable may compute its attributes
        return type(fn).__name__


def name_of(fn: Any) -> str:
    return label_of(fn).rpartition(".")[2]


def line_text(file: str, line: int | None) -> str:
    return f"{printable(file)}:{line}"
