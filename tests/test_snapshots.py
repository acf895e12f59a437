"""A snapshot of a list or dict that other threads change is `[*x]` or `{**x}`, never `x.copy()`.

On Python 3.11, `copy` reads the size on one side of an allocation and the items on the other. The
collector can run in between, and with it finalizers and other threads.
"""

import ast
import gc
from pathlib import Path

import numpy as np
import pytest

import runnext
import runnext_devices
from runnext.core.future import DONE
from runnext.memory.history import Work
from runnext.tensor.runtime.transfers import replica_for
from runnext_devices.cpu import HOST


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def test_no_list_or_dict_is_copied_by_its_method():
    roots = [Path(package.__file__).parent for package in (runnext, runnext_devices)]
    nodes = [
        (path, node)
        for root in roots
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    kinds = {}
    for _, node in nodes:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Attribute):
            kind = ast.unparse(node.annotation).partition("[")[0]
            kinds.setdefault(node.target.attr, set()).add(kind)
    shared = {name for name, seen in kinds.items() if seen & {"list", "dict", "ClaimCell"}}
    shared -= {name for name, seen in kinds.items() if seen & {"set", "deque"}}  # which are safe
    assert {"writes", "blocked", "idle"} <= shared
    assert not [
        f"{path}:{node.lineno}"
        for path, node in nodes
        if isinstance(node, ast.Attribute) and node.attr == "copy"
        if last_name(node.value) in shared
    ]


@pytest.mark.parametrize("allocations", range(4))
def test_a_write_may_end_during_a_collection(ex, allocations):
    storage = ex.tensor(np.ones(3))._storage
    writes = storage.history.writes
    writes.update(dict.fromkeys(Work(DONE, DONE, HOST) for _ in range(3)))
    needs, thresholds = [], gc.get_threshold()

    def end_one(phase, info):
        if len(writes) == 3:
            writes.popitem()

    gc.collect()
    unrecycled = [({}, []) for _ in range(100)]  # so that the next ones are really allocated
    gc.callbacks.append(end_one)
    gc.set_threshold(gc.get_count()[0] + allocations - 1)
    try:
        replica_for(ex._scheduler, storage, HOST, needs)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(end_one)
    del unrecycled
    assert needs in ([DONE] * 2, [DONE] * 3)
