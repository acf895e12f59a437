"""Sizes in bytes, as users write them."""

from math import inf


def parse_size(name: str, size: float | str) -> int:
    if isinstance(size, str):
        import humanfriendly

        try:
            size = humanfriendly.parse_size(size)
        except humanfriendly.InvalidSize:
            raise ValueError(f"{name} must be a size such as '512 MiB', not {size!r}") from None
    if not 1 <= float(size) < inf:
        raise ValueError(f"{name} must be at least one byte, and finite; got {size}")
    return int(size)
