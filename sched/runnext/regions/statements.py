"""A region's statements, and the names that it needs from outside."""

import ast
from collections.abc import Sequence

from runnext.regions.syntax import names_in, walk

RESIDENCE = "_runnext_residence"  # under `device=`, a variable of the function and of its regions


class Statement:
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
    roots: dict[str, None] = {}
    bound: set[str] = set()
    for statement in run:
        roots.update((name, None) for name in statement.reads if name not in bound)
        bound.update(statement.binds)
    return [*roots]
