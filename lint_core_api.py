"""Holds other packages to the members that `runnext.core.lowlevel` offers.

import-linter sees only imports. This sees attributes, by name. Run it from the repository's root.
"""

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from runnext.core.lowlevel import FUTURE_API, SCHEDULER_INTERNALS, WRITABLE

CORE = Path("sched/runnext/core")
OWNERS = ("future.py", "task.py", "scheduler.py")  # of the objects that others get to hold
ROOTS = ("sched/runnext", "stress/runnext_stress")
# Race mode's instrumentation looks into the core for a living.
EXEMPT = {
    "sched/runnext/race/simulation/channel_probes.py",
    "sched/runnext/race/simulation/probes.py",
    "sched/runnext/race/simulation/stepper.py",
    "sched/runnext/race/simulation/tasks.py",
}


def private_members(trees: Iterable[ast.AST]) -> set[str]:
    names = set()
    for kind in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(kind, ast.ClassDef):
            for member in kind.body:
                if isinstance(member, ast.FunctionDef):
                    names.add(member.name)
                elif isinstance(member, ast.AnnAssign | ast.Assign):
                    names |= {
                        x.id for x in ast.walk(member) if _is_set(x) and isinstance(x, ast.Name)
                    }
            names |= {x.attr for x in _attributes(kind) if _is_set(x) and _is_own(x)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def violations(tree: ast.AST, private: set[str]) -> Iterator[tuple[int, str]]:
    """A subclass may use what it inherits, through `self`."""
    for node in _attributes(tree):
        if node.attr in SCHEDULER_INTERNALS and ast.unparse(node.value).endswith("scheduler"):
            yield node.lineno, f"`{node.attr}` is internal to the scheduler"
        elif node.attr in private and not _is_own(node):
            if _is_set(node) and node.attr not in WRITABLE:
                yield node.lineno, f"only the core, or a subclass on itself, sets `{node.attr}`"
            elif node.attr not in FUTURE_API:
                yield node.lineno, f"`{node.attr}` is not in runnext.core.lowlevel.FUTURE_API"


def main() -> int:
    trees = {x: ast.parse(x.read_bytes()) for root in ROOTS for x in Path(root).rglob("*.py")}
    core = private_members(trees[CORE / name] for name in OWNERS)
    packages: dict[tuple[str, ...], list[Path]] = {}
    for path in sorted(trees):
        if CORE not in path.parents and path.as_posix() not in EXEMPT:
            packages.setdefault(path.parts[:3], []).append(path)
    lines = [
        f"{path}:{line}: {text}"
        for paths in packages.values()
        for own in [private_members(map(trees.__getitem__, paths))]
        for path in paths
        for line, text in violations(trees[path], core - own)
    ]
    print("\n".join(lines) or "Other packages keep to the core's API.")
    return bool(lines)


def _attributes(tree: ast.AST) -> Iterator[ast.Attribute]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))


def _is_set(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _is_own(node: ast.Attribute) -> bool:
    return ast.unparse(node.value) in ("self", "super()")


if __name__ == "__main__":
    sys.exit(main())
