import io
import logging
import queue
import threading
import warnings
import weakref
from concurrent.futures import CancelledError
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import runnext
from runnext.admission import forced_progress
from runnext.memory.sizeof import size_of
from support import PATIENCE, fail, run_child, until

MEGABYTE = 1_000_000


class Loader:
    """Knows how many of its arrays have been alive at once."""

    def __init__(self, size=MEGABYTE, wrap=lambda array: array):
        self.size, self.wrap = size, wrap
        self.made, self.counts = [], []

    def __call__(self, *unused):
        self.made.append(weakref.ref(array := np.empty(self.size, np.uint8)))
        self.counts.append(sum(made() is not None for made in self.made.copy()))
        return self.wrap(array)


@pytest.fixture
def patient(monkeypatch):
    """No task starts over the limit, however slow the machine."""
    for name in ("_GRACE", "_SLEEPING_STALL", "_BUSY_STALL"):
        monkeypatch.setattr(forced_progress, name, 10 * PATIENCE)


def is_stalled(ex):
    scheduler = ex._scheduler
    return scheduler.is_holding() and scheduler.pool.idle and not scheduler.pool.has_work()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"parts": [x, 1]}, lambda x: x[::-1]])
def test_loaders_are_held_back_for_their_slow_reducers(patient, wrap):
    load = Loader(8 * MEGABYTE, wrap)
    with runnext.Executor(2, memory_limit="200MB") as ex:
        submitted = threading.Event()
        slow = ex.submit(until, lambda: submitted.is_set() and is_stalled(ex))
        reduced = [ex.submit(lambda *_: 1, ex.submit(load), slow) for _ in range(1000)]
        submitted.set()
        assert sum(future.result() for future in reduced) == 1000
    assert 25 <= max(load.counts) <= 25 + 2


def test_readers_of_one_large_result_are_held_too(patient):
    load, gate = Loader(), runnext.Future()
    with runnext.Executor(2, memory_limit=5 * MEGABYTE) as ex:
        shared = runnext.Future()
        reduced = [ex.submit(lambda *_: 1, ex.submit(load, shared), gate) for _ in range(100)]
        shared.set_result(np.ones(10_000))
        until(lambda: is_stalled(ex))
        gate.set_result(None)
        assert sum(future.result() for future in reduced) == 100
    assert max(load.counts) <= 5 + 2


def test_an_array_counts_after_its_future_is_gone(patient):
    load = Loader()
    with runnext.Executor(1, memory_limit=MEGABYTE) as ex:
        kept = ex.submit(load).result()
        held = ex.submit(int)
        until(lambda: is_stalled(ex))
        assert not held.running()
        assert ex.submit(len, kept).result() == MEGABYTE
        assert not held.done()
        del kept
        assert held.result() == 0


def test_the_users_own_references_give_one_warning_and_one_task_at_a_time():
    running, counts = [], []

    def load():
        running.append(None)
        counts.append(len(running))
        array = np.ones(MEGABYTE // 8)
        running.pop()
        return array

    with (
        warnings.catch_warnings(record=True) as caught,
        runnext.Executor(3, memory_limit="1MB") as ex,
    ):
        warnings.simplefilter("always")
        first = ex.submit(load).result()
        kept = ex.gather([ex.submit(load) for _ in range(50)]).result()
    assert len([first, *kept]) == 51
    assert set(counts) == {1}
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, __file__)]
    assert "memory_limit is 1,000,000" in str(caught[0].message)


def test_a_warning_that_is_an_error_is_logged(caplog):
    with runnext.Executor(1, memory_limit=1) as ex:
        kept = ex.submit(Loader()).result()
        assert ex.submit(int).result() == 0 < len(kept)
    assert "memory_limit is 1," in caplog.text


@pytest.mark.filterwarnings("ignore:live results")
def test_a_task_that_blocks_on_held_ones_does_not_hang(hasty):
    items = queue.SimpleQueue()
    with runnext.Executor(2, memory_limit=1) as ex:
        consumer = ex.submit(lambda _: [items.get() for _ in range(5)], ex.submit(Loader()))
        until(consumer.running)
        for index in range(5):
            ex.submit(items.put, index)
        assert consumer.result() == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:live results")
@pytest.mark.parametrize("inline", [True, False])
def test_nested_waits_over_the_limit(inline):
    with runnext.Executor(2, memory_limit=1, inline=inline) as ex:
        kept = ex.submit(Loader()).result()

        def fib(n):
            return n if n < 2 else sum(f.result() for f in [ex.submit(fib, n - i) for i in (1, 2)])

        async def parent():
            return await ex.submit(fib, 7)

        assert ex.submit(parent).result() == 13 < len(kept)


@pytest.fixture
def hasty(monkeypatch):
    for name in ("_SLEEPING_STALL", "_BUSY_STALL"):
        monkeypatch.setattr(forced_progress, name, 0.005)


@pytest.mark.filterwarnings("ignore:live results")
def test_workers_that_all_block_on_held_tasks_get_another(hasty, monkeypatch):
    monkeypatch.delenv("RUNNEXT_WORKERS", raising=False)
    monkeypatch.setattr("runnext.executor.usable_cpus", lambda: 2)
    monkeypatch.setattr("runnext.core.monitor.STILL_CORES", 0)  # which stops those lent for I/O
    items = queue.SimpleQueue()
    with runnext.Executor(memory_limit=1) as ex:
        ex._scheduler.policies[0]._forced_progress._grace = 10 * PATIENCE
        loaded = ex.submit(Loader())
        loaded.result()
        for _ in range(2):
            ex.submit(items.put, 1)
        until(lambda: len(ex._scheduler.policies[0].held()) == 2 and is_stalled(ex))
        consumers = [ex.submit(lambda _: items.get(), loaded) for _ in range(2)]
        assert [consumer.result() for consumer in consumers] == [1, 1]


@pytest.mark.filterwarnings("ignore:live results")
@pytest.mark.parametrize("has_sleeper", [False, True])
def test_a_stream_of_submits_does_not_starve_held_tasks(hasty, has_sleeper):
    release = threading.Event()
    with runnext.Executor(2, memory_limit=1) as ex:
        loaded = ex.submit(Loader())
        if has_sleeper:
            ex.submit(lambda _: release.wait(PATIENCE), loaded)
        loaded.result()
        first = ex.submit(int)
        until(lambda: ex.submit(int) and first.done())
        release.set()
    assert first.result() == 0


@pytest.mark.filterwarnings("ignore:live results")
def test_a_timed_wait_for_held_children_is_not_taken_for_a_sleep(monkeypatch):
    monkeypatch.setattr(forced_progress, "_SLEEPING_STALL", 10 * PATIENCE)
    monkeypatch.setattr(forced_progress, "_BUSY_STALL", 10 * PATIENCE)
    with runnext.Executor(2, memory_limit=1) as ex:
        load = Loader()
        parent = ex.submit(lambda: ex.gather([ex.submit(load) for _ in range(9)]).result(PATIENCE))
        assert len(parent.result()) == 9


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reader_that_waits_for_something_else_is_waited_for(monkeypatch, is_async):
    monkeypatch.setattr(forced_progress, "_SLEEPING_STALL", 10 * PATIENCE)
    monkeypatch.setattr(forced_progress, "_BUSY_STALL", 10 * PATIENCE)
    monkeypatch.setattr(forced_progress, "_GRACE", 0)
    elsewhere, load = runnext.Future(), Loader()

    async def read_later(_):
        await elsewhere

    read = read_later if is_async else lambda _: elsewhere.result()
    with runnext.Executor(2, memory_limit=MEGABYTE) as ex:
        ex.submit(read, loaded := ex.submit(load))
        until(lambda: ex._scheduler.waits)
        del loaded
        held = ex.submit(load)
        until(lambda: is_stalled(ex))
        assert not ex._scheduler.load.is_at_rest()
        elsewhere.set_result(None)
        held.result()
    assert load.counts == [1, 1]


def test_a_held_task_that_ran_for_its_waiter_is_not_kept(patient):
    load = Loader()
    with runnext.Executor(2, memory_limit=2 * MEGABYTE) as ex:

        def parent():
            futures = [ex.submit(load) for _ in range(50)]
            until(lambda: is_stalled(ex))
            while futures:
                futures.pop().result()

        ex.submit(parent).result()
    assert max(load.counts) <= 4


def test_a_result_that_many_tasks_get_by_value_does_not_exempt_them(patient):
    load, gate, go = Loader(), runnext.Future(), runnext.Future()
    with runnext.Executor(2, memory_limit=5 * MEGABYTE) as ex:
        mask, later = ex.submit(np.ones, 1000).result(), ex.options(after=[go])
        reduced = [ex.submit(lambda *_: 1, later.submit(load, mask), gate) for _ in range(100)]
        go.set_result(None)
        until(lambda: is_stalled(ex))
        gate.set_result(None)
        assert sum(future.result() for future in reduced) == 100
    assert max(load.counts) <= 5 + 2


def test_held_tasks_run_before_the_process_exits():
    child = run_child("""
        import warnings, numpy as np, runnext
        warnings.simplefilter("ignore")
        ex = runnext.Executor(2, memory_limit=1)
        kept = ex.submit(np.ones, 1000).result()
        for _ in range(10):
            ex.submit(print, "ran")
    """)
    assert (child.stdout.split(), child.stderr) == (["ran"] * 10, "")


def test_held_tasks_can_be_cancelled(patient):
    with runnext.Executor(1, memory_limit=1) as ex:
        kept = ex.submit(Loader())
        kept.result()
        with ex.group() as group:
            member, alone, last = group.submit(int), ex.submit(int), ex.submit(int)
            until(lambda: len(ex._scheduler.policies[0].held()) == 3)
            group.cancel()
        assert member.cancelled()
        assert alone.cancel()
        ex.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        last.result()


@pytest.mark.filterwarnings("ignore:live results")
def test_shutdown_waits_for_held_tasks():
    with runnext.Executor(2, memory_limit=1) as ex:
        futures = [ex.submit(Loader()) for _ in range(20)]
    assert all(future.done() for future in futures)


def test_a_failure_is_passed_on_over_the_limit(patient):
    with runnext.Executor(1, memory_limit=1) as ex:
        loaded = ex.submit(Loader())
        failed = ex.submit(lambda _: fail(OSError("bad")), loaded)
        assert isinstance(ex.submit(int, failed).exception(), OSError)


@pytest.mark.parametrize(
    ("given", "size"), [(1000, 1000), (2e9, 2 * 10**9), ("2GB", 2 * 10**9), (" 512 MiB ", 1 << 29)]
)
def test_ways_to_write_the_limit(given, size):
    with runnext.Executor(1, memory_limit=given) as ex:
        assert ex._scheduler.policies[0].meter.limit == size


@pytest.mark.parametrize("given", [0, -5, "lots", "", float("nan")])
def test_a_bad_limit(given):
    with pytest.raises(ValueError, match="memory_limit must be"):
        runnext.Executor(memory_limit=given)


@dataclass
class Record:
    data: object

    def __sizeof__(self):
        raise AssertionError("the user's code ran")


def looped():
    items = [np.ones(MEGABYTE, np.uint8)]
    items += [items, items[0]]
    return items


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(MEGABYTE),
        lambda: memoryview(bytes(MEGABYTE)),
        lambda: np.ones(4 * MEGABYTE, ">i1")[::4],
        lambda: np.broadcast_to(np.ones(MEGABYTE, bool), (50, MEGABYTE)),
        lambda: np.ma.masked_array(np.ones(MEGABYTE, bool)),
        lambda: np.array([bytes(10_000) for _ in range(100)], object),
        lambda: [bytearray(5000) for _ in range(200)],
        lambda: {index: np.ones(125) for index in range(1000)},
        lambda: Record((1, {"x": np.ones(MEGABYTE // 8)})),
        lambda: pd.DataFrame({"a": np.ones(MEGABYTE // 16), "b": np.ones(MEGABYTE // 16, int)}),
        lambda: {**dict.fromkeys(range(20), "note"), "data": np.ones(MEGABYTE // 8)},
        lambda: (file := io.BytesIO()).write(bytes(MEGABYTE)) and file,
        looped,
    ],
)
def test_results_of_a_megabyte(make):
    assert size_of(make()) == pytest.approx(MEGABYTE, rel=0.1)


def test_what_a_result_shares_with_the_program_does_not_count():
    settings = Record([bytes(MEGABYTE), logging.getLogger()])
    results = [Record(settings) for _ in range(100)]
    assert size_of(results[0]) < 1000


def test_a_mapped_file_counts_for_nothing(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.uint8, "w+", shape=MEGABYTE)
    assert size_of(mapped) == size_of(np.asarray(mapped)[1:]) == 0
