"""Plain text for terminals."""

from collections.abc import Sequence


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """The first `left` columns are aligned on the left, and the rest on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if column < left else '>'}{width}" for column, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
