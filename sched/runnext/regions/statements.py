"""A region's statements, and the names that it needs from outside."""

import ast
from collections.abc import Sequence

from runnext.regions.syntax import names_in, walk

DEVICE_CACHE = "_runnext_cache"  # under `device=`, a variable of the function and of its regions


class Statement:
    """`watched` are the locals that can be read even if the statement raises."""

    def __init__(self, node: ast.stmt, live: frozenset[str], watched: frozenset[str]) -> None:
        self.node = node
        self.live = live  # what may be read after it
        self.binds = [*names_in(node, ast.Store)]
        self.reads = [*names_in(node, ast.Load), *(self.binds * isinstance(node, ast.AugAssign))]
        # Whether what it stores could be seen after an exception.
        self.is_seen = not watched.isdisjoint(self.binds) or any(
            isinstance(x, ast.Attribute | ast.Subscript) and isinstance(x.ctx, ast.Store)
            for x in walk(node)
        )


def roots_of(run: Sequence[Statement]) -> list[str]:
    """The variables that these statements read before they assign them."""
    roots: dict[str, None] = {}
    bound: set[str] = set()
    for statement in run:
        roots.update((name, None) for name in statement.reads if name not in bound)
        bound.update(statement.binds)
    return [*roots]
