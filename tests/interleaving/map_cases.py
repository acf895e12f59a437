"""Cases for a map whose calls share tasks."""

from collections import Counter
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import wraps

import pytest

from interleaving.workshop import Workshop
from runnext.core import batch, mapping
from runnext_devices.sync.waiting import Latch
from support import make_cheap


def _map(submitter, fn, names):
    """In a batch, however short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "_CALLS_PER_CARRIER", 0)
        patch.setattr(mapping, "_pays_to_batch", lambda *_: True)
        patch.setattr(mapping, "has_short_calls", lambda *_: True)
        return submitter.map(fn, names)


def _with(owner, name, value):
    def decorate(case):
        @wraps(case)
        def patched(stage):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(owner, name, value)
                case(stage)

        return patched

    return decorate


_one_call_each = _with(batch, "STRETCH_SECONDS", -1.0)
_reader_asks_at_once = _with(batch.Results, "_would_chase", lambda _: False)


def _read_until_cancelled(results):
    read = []
    with suppress(CancelledError):
        read.extend(results)
    return read


def _read_a_stretch(stage, *, is_late):
    """The second call goes on only once the first result has been read."""
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    has_begun, was_read = Latch(stage), Latch(stage)

    def call(name):
        has_begun.set()
        if name == "b":
            was_read.block(None)
        return shop.cheap(name)

    results = _map(shop.ex, make_cheap(shop.ex, call), "abc")
    with stage.exploring():
        if is_late:
            has_begun.block(None)
        assert next(results) == "a"
        was_read.set()
        assert [*results] == ["b", "c"]
    shop.finish("abc")


@_reader_asks_at_once
def reader_awaits_a_stretch(stage):
    _read_a_stretch(stage, is_late=False)


@_reader_asks_at_once
def reader_arrives_during_a_stretch(stage):
    _read_a_stretch(stage, is_late=True)


def two_workers_share_a_map(stage):
    shop = Workshop(stage, 2, slow_tasks=True)
    shop.warm_up(arm_monitor=True)
    results = _map(shop.ex, shop.cheap, "abcdef")
    shop.pool.unpark_all()
    with stage.exploring():
        stage.settle()
    assert Counter(shop.ran) == Counter("abcdef"), "a call was lost or ran twice"
    assert [*results] == [*"abcdef"]
    assert shop.ex.stats().tasks_run == 6, "a call was not counted"
    shop.finish("abcdef")


@_one_call_each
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


@_one_call_each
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


@_one_call_each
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


@_one_call_each
def group_exit_and_map(stage):
    shop = Workshop(stage, 1)
    shop.warm_up(arm_monitor=True)
    with stage.exploring(), shop.ex.group() as group:
        _map(group, shop.costly, "ab")
    shop.check_ran("ab")
    shop.finish("ab")


CASES = [
    reader_awaits_a_stretch,
    reader_arrives_during_a_stretch,
    two_workers_share_a_map,
    calls_meet_ahead_of_a_later_task,
    cancelling_shutdown_and_map,
    group_cancels_under_a_reader,
    group_exit_and_map,
]
