"""The lint that holds other packages to the core's internal API."""

import ast
import runpy
from pathlib import Path

import pytest

LINT = runpy.run_path(str(Path(__file__).parent.parent / "lint_core_api.py"))


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("task._done and task._wait(None)", 0),
        ("self._args = super()._args", 0),
        ("task._done = True", 1),
        ("print(task._args)", 1),
        ("self._scheduler.pool.wake()", 1),
    ],
)
def test_what_it_refuses(source, count):
    assert len([*LINT["violations"](ast.parse(source), {"_args", "_done", "_wait"})]) == count
