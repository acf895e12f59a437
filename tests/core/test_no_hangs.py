"""No wait hangs when memory runs out, a signal handler shuts down, or anyio cancels."""

import asyncio
import itertools
import sys
import threading

import anyio
import pytest

import runnext
from runnext.core import async_exit, task
from support import PATIENCE, until

pytestmark = pytest.mark.not_in_race_mode


def test_a_failure_that_there_is_no_memory_to_record_is_still_raised(single, monkeypatch):
    def no_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr(task, "WatchedFailure", no_memory)
    with pytest.raises(ValueError, match="invalid literal"):
        single.submit(int, "x").result(PATIENCE)
    assert single.submit(abs, -1).result(PATIENCE) == 1


@pytest.mark.parametrize("cancel", [False, True])
@pytest.mark.parametrize("has_input", [False, True])
def test_a_signal_handler_may_shut_down_at_any_point_of_a_submit(cancel, has_input):
    def trial(point):
        ex, points, futures = runnext.Executor(2), itertools.count(), []
        (argument := runnext.Future()).set_result(1)

        def watch(frame, event, _):
            """Python runs a handler as a function starts and after a call to C."""
            if event in ("call", "c_return") and next(points) == point:
                ex.shutdown(cancel_futures=cancel)

        sys.setprofile(watch)
        try:
            futures.append(ex.submit(abs, argument if has_input else 1))
        except RuntimeError as error:
            if "after shutdown" not in str(error):
                raise
        finally:
            sys.setprofile(None)
        ex.shutdown()
        assert all(x.cancelled() or x.result(0) == 1 for x in futures)
        return next(points) > point

    assert next(point for point in itertools.count() if not trial(point)) > 20


def test_a_group_that_anyio_cancels_waits_without_spinning(ex, monkeypatch):
    started, may_end, waits, wait = threading.Event(), threading.Event(), [], async_exit._until
    monkeypatch.setattr(async_exit, "_until", lambda x: waits.append(x) or wait(x))

    async def end_later():
        for _ in range(100):
            await asyncio.sleep(0)
        may_end.set()

    async def main():
        other = asyncio.create_task(end_later())
        with anyio.CancelScope() as scope:
            async with ex.group() as group:
                group.submit(lambda: (started.set(), may_end.wait(PATIENCE)))
                started.wait(PATIENCE)
                scope.cancel()
        await other

    anyio.run(main)
    assert 0 < len(waits) < 5


def test_the_snapshot_that_asyncio_reads(ex):
    failed, pending, cancelled = ex.submit(int, "x"), runnext.Future(), runnext.Future()
    cancelled.cancel()
    (done := runnext.Future()).set_result(5)
    until(failed.done)
    assert done._get_snapshot() == (True, False, 5, None)
    assert pending._get_snapshot() == (False, False, None, None)
    assert cancelled._get_snapshot() == (True, True, None, None)
    assert failed._get_snapshot() == (True, False, None, failed._exception)
    assert failed._result.is_read
