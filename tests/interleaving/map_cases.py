"""Cases for a map whose calls share tasks."""

from collections import Counter
from concurrent.futures import CancelledError
from contextlib import suppress

import pytest

from interleaving.workshop import Workshop
from runnext.core import mapping
from runnext_devices.sync.waiting import Latch
from support import make_cheap


def _map(submitter, fn, names):
    """In a batch, however short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "_CALLS_PER_CARRIER", 0)
        patch.setattr(mapping, "_pays_to_batch", lambda *_: True)
        return submitter.map(fn, names)


def _read_until_cancelled(results):
    read = []
    with suppress(CancelledError):
        read.extend(results)
    return read


def reader_follows_a_stretch(stage):
    """The second call goes on only once the first result has been read."""
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    was_read = Latch(stage)

    def call(name):
        if name == "b":
            was_read.block(None)
        return shop.cheap(name)

    results = _map(shop.ex, make_cheap(shop.ex, call), "abc")
    with stage.exploring():
        assert next(results) == "a"
        was_read.set()
        assert [*results] == ["b", "c"]
    shop.finish("abc")


def two_workers_share_a_map(stage):
    shop = Workshop(stage, 2, slow_tasks=True)
    shop.warm_up(arm_monitor=True)
    results = _map(shop.ex, shop.cheap, "abcd")
    shop.pool.unpark_all()
    with stage.exploring():
        stage.settle()
    assert Counter(shop.ran) == Counter("abcd"), "a call was lost or ran twice"
    assert [*results] == [*"abcd"]
    assert shop.ex.stats().tasks_run == 4, "a call was not counted"
    shop.finish("abcd")


def calls_meet_ahead_of_a_later_task(stage):
    """Each holds its worker until the one that it meets has started."""
    shop = Workshop(stage, 2)
    shop.warm_up(arm_monitor=True)
    started = {name: Latch(stage) for name in "abcz"}

    def meet(name):
        started[name].set()
        started[{"a": "c", "z": "c"}.get(name, name)].block(None)
        shop.costly(name)

    _map(shop.ex, meet, "abc")
    shop.ex.submit(meet, "z")
    shop.pool.unpark_all()
    with stage.exploring():
        stage.settle()
    shop.check_ran("abcz")
    shop.finish("abcz")


def cancelling_shutdown_and_map(stage):
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    results, ran_by_then = _map(shop.ex, shop.costly, "abc"), []

    def close():
        shop.ex.shutdown(wait=False, cancel_futures=True)
        ran_by_then.extend(shop.ran)

    with stage.exploring():
        stage.spawn(close)
        stage.settle()
    assert len(shop.ran) <= len(ran_by_then) + 1, "calls began after the shutdown"
    shop.check_ran(_read_until_cancelled(results))
    shop.shut_down()


def group_cancels_under_a_reader(stage):
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    with shop.ex.group() as group:
        results = _map(group, shop.costly, "ab")
        with stage.exploring():
            stage.spawn(group.cancel)
            read = _read_until_cancelled(results)
            stage.settle()
    assert shop.ex.stats().cancellations == 2 - len(shop.ran), "a cancellation was miscounted"
    assert read == shop.ran[: len(read)]
    shop.finish("ab"[: len(shop.ran)])


def group_exit_and_map(stage):
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    with stage.exploring(), shop.ex.group() as group:
        _map(group, shop.costly, "ab")
    shop.check_ran("ab")
    shop.finish("ab")


CASES = [
    reader_follows_a_stretch,
    two_workers_share_a_map,
    calls_meet_ahead_of_a_later_task,
    cancelling_shutdown_and_map,
    group_cancels_under_a_reader,
    group_exit_and_map,
]
