"""The stall log, and leaving a hang with Ctrl-C."""

import concurrent.futures
import os
import queue
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest

import runnext
from runnext.core import stall_report, stalls
from runnext.core.lock_waits import Blockage, blockage_of
from runnext.core.stacks import frames_by_thread
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import sleeping
from support import PATIENCE, fail, run_child, until

pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.exact_order]


class Looker:
    """Looks in the monitor's place, by a clock of its own."""

    def __init__(self, ex):
        self.watch, self.now = ex._scheduler.stalls, 0.0

    def over(self, seconds):
        found = []
        for _ in range(seconds):
            self.now += 1
            found += self.watch.look(self.now)
        return found

    def next_stall(self):
        found = []
        until(lambda: found.extend(self.over(1)) or found)
        [stall] = found
        return stall


@pytest.fixture
def looker(monkeypatch, ex):
    monkeypatch.setattr(stalls.StallWatch, "review", lambda self: None)
    return Looker(ex)


@contextmanager
def ending(ex, *members, release):
    """A group that waits at its end, on another thread."""

    def block():
        with suppress(ExceptionGroup), ex.group() as group:
            for member in members:
                group.submit(member)

    (thread := threading.Thread(target=block)).start()
    until(lambda: any(scope.is_ending for scope in [*ex._scheduler.scopes]))
    try:
        yield
    finally:
        release()
        thread.join()


def until_waited_for(event, threads):
    """On its way into a timed wait, a thread takes locks with no timeout.

    The looker's seconds pass in no time, so it could take that moment for a stall.
    """
    until(lambda: len(event._cond._waiters) == threads)


def enter(lock):
    with lock:
        pass


@pytest.mark.parametrize(
    "wait", [enter, lambda x: x.acquire(), lambda x: x.acquire(blocking=True)], ids=range(3)
)
def test_the_ways_to_wait_for_a_lock(wait):
    (lock := threading.Lock()).acquire()
    (thread := threading.Thread(target=wait, args=(lock,), daemon=True)).start()
    until(lambda: blockage_of(frames_by_thread()[thread.ident]) is Blockage.LOCK)
    lock.release()
    thread.join()


def test_blocked_workers_are_reported_once_and_later_again_after_twice_as_long(ex, looker):
    items = queue.Queue()
    for _ in range(2):
        ex.submit(lambda: [*iter(items.get, None)])
    ex.submit(int)
    first = looker.next_stall()
    assert (first.cause, first.seconds) == (stall_report.WORKERS_BLOCKED, 10)
    assert not looker.over(100)
    if SYSTEM.has_thread_clocks:
        items.put(1)
        assert looker.next_stall().seconds == 20
    items.put(None), items.put(None)


def test_a_group_s_stall_shows_the_error_that_it_holds(ex, looker):
    items, has_begun = queue.SimpleQueue(), threading.Event()
    members = (
        lambda: has_begun.set() or items.get(),
        lambda: has_begun.wait(PATIENCE) and fail(ValueError("bad row")),
    )
    with ending(ex, *members, release=partial(items.put, 1)):
        stall = looker.next_stall()
        assert stall.cause is stall_report.TASKS_BLOCKED
        assert "ValueError: bad row" in stall.text()
        assert "1 error held by a group: ValueError" in stall.text()
        assert not looker.over(100)


def test_an_async_member_that_waits_on_a_channel_is_reported(ex, looker):
    channel = runnext.Channel()
    with ending(ex, channel.areceive, release=channel.close):
        assert looker.next_stall().cause is stall_report.TASKS_WAITING


@pytest.mark.parametrize(
    "kind", ["timed", "io", "timer", "timeout", "pool", "thread", "executor", "busy"]
)
def test_a_slow_member_keeps_its_blocked_neighbour_from_being_reported(ex, looker, kind):
    stop, channel, timer = threading.Event(), runnext.Channel(), runnext.timer(3600)
    reading, writing = os.pipe()

    def release():
        stop.set(), channel.close(), timer.cancel(), os.write(writing, b"x")

    with concurrent.futures.ThreadPoolExecutor(1) as pool, runnext.Executor(1) as other:
        slow = {
            "timed": partial(stop.wait, PATIENCE),
            "io": partial(os.read, reading, 1),
            "timer": timer.result,
            "timeout": partial(channel.areceive, 3600),
            "pool": lambda: pool.submit(stop.wait, PATIENCE).result(),
            "thread": lambda: (x := threading.Timer(0, stop.wait, [PATIENCE])).start() or x.join(),
            "executor": lambda: other.submit(stop.wait, PATIENCE).result(),
            "busy": partial(until, stop.is_set),
        }[kind]
        with ending(ex, stop.wait, slow, release=release):
            until_waited_for(stop, 2 if kind in ("timed", "pool", "thread", "executor") else 1)
            until(lambda: "queued" not in runnext.dump())
            assert not looker.over(500)
    os.close(reading), os.close(writing)


def test_a_member_that_waits_for_a_thread_to_start_is_not_reported(ex, looker):
    stop = threading.Event()

    class LateThread(threading.Thread):
        def _bootstrap(self):
            stop.wait()
            super()._bootstrap()

    late = LateThread()
    with ending(ex, stop.wait, late.start, release=stop.set):
        until_waited_for(stop, 2)
        until_waited_for(late._started, 1)
        assert not looker.over(500)
    late.join()


def test_a_task_at_work_outside_the_group_only_delays_the_report(ex, looker):
    stop = threading.Event()
    ex.submit(stop.wait, PATIENCE)
    until_waited_for(stop, 1)
    with ending(ex, stop.wait, release=stop.set):
        assert looker.next_stall().seconds == 60


@pytest.mark.parametrize("is_map", [False, True])
def test_resubmitted_work_is_reported_and_a_long_map_is_not(single, looker, is_map):
    turns, begun, looker = threading.Semaphore(0), [], Looker(single)

    def step(*_):
        begun.append(1)
        assert turns.acquire(timeout=PATIENCE)
        if not is_map and len(begun) < 40:
            single.submit(step)

    results = single.map(step, range(40)) if is_map else single.submit(step)
    (thread := threading.Thread(target=single.shutdown)).start()
    until(looker.watch.is_needed)
    found = []
    for count in range(1, 41):
        until(lambda count=count: len(begun) == count)
        found += looker.over(1)
        turns.release()
    thread.join()
    del results
    assert [x.cause for x in found] == [stall_report.RESUBMITTING] * (not is_map)


@pytest.mark.parametrize("kind", ["task", "bare"])
def test_a_failed_group_s_block_is_reported_only_if_what_it_waits_for_is_still(ex, looker, kind):
    stop, bare = threading.Event(), runnext.Future()
    awaited = {"task": ex.submit(stop.wait, PATIENCE), "bare": bare}[kind]

    def block():
        with suppress(ExceptionGroup), ex.group() as group:
            group.submit(fail, ValueError("bad row")).exception()
            awaited.result()

    (thread := threading.Thread(target=block)).start()
    until(lambda: awaited._listeners and thread.ident in sleeping())
    until_waited_for(stop, 1)
    found = looker.over(100)
    stop.set(), bare.cancel()
    thread.join()
    assert [x.cause for x in found] == [stall_report.BLOCK_WAITING] * (kind == "bare")


def test_a_blocked_member_does_not_hide_one_that_resubmits(ex, looker):
    turns, begun, stop = threading.Semaphore(0), [], threading.Event()

    def step():
        begun.append(1)
        assert turns.acquire(timeout=PATIENCE)
        if not stop.is_set():
            ex.submit(step)

    def take_a_turn():
        count = len(begun)
        found.extend(looker.over(1))
        turns.release()
        until(lambda: len(begun) > count)
        return found

    found = []
    with ending(ex, stop.wait, step, release=lambda: (stop.set(), turns.release())):
        until(take_a_turn)
    assert [x.cause for x in found] == [stall_report.RESUBMITTING]


HANG = """
import asyncio, logging, queue, selectors, signal, sys, threading, time, runnext
from runnext.core import stalls
from runnext_devices.sync.waiting import Parker
signal.signal(signal.SIGINT, signal.default_int_handler)
stalls.PATIENCE = 0.02
has_begun, is_logged, main = threading.Event(), threading.Event(), threading.get_ident()
emit = logging.lastResort.emit
logging.lastResort.emit = lambda record: (emit(record), is_logged.set())

def stuck():
    has_begun.set()
    queue.Queue().get()

def fails():
    has_begun.wait()
    raise ValueError("bad row")

def press(times):
    asleep = Parker.park.__code__, selectors.DefaultSelector.select.__code__
    is_logged.wait()
    for _ in range(times):
        while (frame := sys._current_frames()[main]).f_code not in asleep:
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGINT)
        while sys._current_frames()[main] is frame:
            time.sleep(0.001)

def block():
    with runnext.Executor(2) as ex, ex.group() as group:
        group.submit(stuck), group.submit(fails)

async def async_block():
    async with runnext.Executor(2) as ex, ex.group() as group:
        group.submit(stuck), group.submit(fails)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs pthread_kill")
@pytest.mark.parametrize("run", ["block()", "asyncio.run(async_block())"])
def test_a_stall_is_printed_and_two_ctrl_cs_end_the_process(run):
    child = run_child(
        f"{HANG}\nthreading.Thread(target=press, args=(2,), daemon=True).start()\n{run}"
    )
    assert child.stderr.startswith("runnext has stalled: a group has waited")
    assert "interrupted at exit" in child.stderr
    assert "'fails' failed, and nobody read its error" in child.stderr


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("ex.submit(stuck)", "the exit has waited"),
        (
            "ex.submit(lambda: (t := threading.Thread(target=stuck)).start() or t.join())",
            "the exit",
        ),
        (
            "from concurrent.futures import ThreadPoolExecutor as Pool\n"
            "with ex: ex.submit(lambda: Pool(1).submit(stuck).result())",
            "shutdown has waited",
        ),
        ("with ex: ex.submit(stuck); fails()", "ValueError: bad row"),
        ("with ex.group() as g: g.submit(fails); stuck()", "its block has not moved"),
    ],
)
def test_the_monitor_wakes_for_each_kind_of_wait(program, expected):
    leave = "threading.Thread(target=lambda: is_logged.wait() and os._exit(0), daemon=True).start()"
    child = run_child(f"{HANG}\nimport os\n{leave}\nex = runnext.Executor(2)\n{program}")
    assert child.returncode == 0
    assert expected in child.stderr
    assert "_monitor'" not in child.stderr
