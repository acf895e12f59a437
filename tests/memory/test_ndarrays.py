import threading

import numpy as np
import pytest

import runnext
from runnext.memory.domains import PROCESS_DOMAIN
from runnext.memory.layout import Layout
from runnext.memory.ndarrays import borrow, hand_out
from runnext.memory.storage import Export, Storage
from runnext_devices.cpu import HOST
from support import PATIENCE


def borrowed(array):
    storage = Storage(HOST, None, None)
    borrow(runnext.Executor()._scheduler, array, storage)
    return storage


def test_borrowers_share_a_history_once_they_overlap():
    array = np.zeros(30)
    left, right, apart = borrowed(array[:10]), borrowed(array[10:20]), borrowed(array[25:])
    assert len({left.history, right.history, apart.history}) == 3
    bridge = borrowed(array[12:7:-1])
    assert left.history is bridge.history is right.history is not apart.history
    assert PROCESS_DOMAIN.addresses.histories_of(array) == [left.history, apart.history]
    assert PROCESS_DOMAIN.addresses.histories_of(array[20:25]) == []


def test_a_dropped_borrower_is_forgotten():
    array = np.zeros(3)
    borrowed(array)
    assert PROCESS_DOMAIN.addresses.histories_of(array) == []


def test_a_storage_is_exposed_while_any_view_of_what_was_handed_out_lives():
    block = np.zeros((4, 4))
    storage = Storage(HOST, block, Layout.of(block))
    view = hand_out(storage, block, storage.layout).T[1:].reshape(3, 2, 2)[0].view(np.int64)
    assert storage.is_exposed()
    del view
    assert not storage.is_exposed()


@pytest.mark.not_in_race_mode
def test_a_task_that_ends_during_the_check_does_not_expose_its_tensor(ex, monkeypatch):
    tensor, started, release = ex.tensor(np.zeros(4)), threading.Event(), threading.Event()
    task = ex.submit(lambda _: started.set() or release.wait(PATIENCE), runnext.writes(tensor))
    started.wait(PATIENCE)
    has_escaped = Export.has_escaped

    def after_the_task(claim):
        release.set()
        task.result()
        return has_escaped(claim)

    monkeypatch.setattr(Export, "has_escaped", after_the_task)
    assert not tensor._storage.is_exposed()
    assert task.done()
