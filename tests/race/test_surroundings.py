"""Race mode among event loops, other executors, files and unusual objects."""

import asyncio
import collections
import functools
import mmap
import queue
import threading
import time
import weakref

import numpy as np
import pytest
import trio

import runnext
from runnext.race.simulation import run as race_run
from runnext_devices.sync.platform import SYSTEM
from support import PATIENCE, fail, until


def in_asyncio(*functions):
    async def main():
        await asyncio.gather(*[function() for function in functions])

    asyncio.run(main())


def in_trio(*functions):
    async def main():
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(function)

    trio.run(main)


@pytest.mark.parametrize("together", [in_asyncio, in_trio])
def test_coroutines_of_one_loop_overlap(together):
    def racy(ex):
        x = np.zeros(2)

        async def fill(value):
            await ex.submit(x.fill, value)

        together(functools.partial(fill, 1), functools.partial(fill, 2))

    def handshake(ex):
        future = runnext.Future()

        async def wait():
            await future

        async def tell():
            future.set_result(await ex.submit(int))

        together(wait, tell, wait)

    with pytest.raises(runnext.RaceError, match="data race"):
        runnext.explore(racy)
    assert runnext.explore(handshake, runs=20) is None


@pytest.mark.parametrize("block", ["group", "async with"])
def test_no_block_waits_for_a_task_that_has_been_reported(monkeypatch, block):
    monkeypatch.setattr(race_run, "DEFAULT_TIMEOUT", 0.2)
    box = queue.Queue()

    def in_group():
        with runnext.Executor(race=1) as ex, ex.group() as group:
            group.submit(box.get)

    async def main():
        async with runnext.Executor(race=1) as ex:
            ex.submit(box.get)

    with pytest.raises((runnext.RaceError, ExceptionGroup)) as caught:
        in_group() if block == "group" else asyncio.run(main())
    box.put(None)
    assert "blocked outside the scheduler" in repr(caught.value)


def test_an_ordinary_executor_is_waited_for(ex):
    def program(raced):
        return raced.submit(str, ex.submit(time.sleep, 0.01)).result(timeout=PATIENCE)

    assert runnext.explore(program, runs=1) == "None"


def test_polling_lets_time_pass_and_keeps_to_a_lock():
    def program(ex):
        lock = threading.Lock()
        sleeper = ex.submit(runnext.Event().wait, 10 * PATIENCE)

        def look():
            with lock:
                return sleeper.done(), sleeper.done()

        ex.submit(look)
        ex.submit(look)
        while not sleeper.done():
            pass

    assert runnext.explore(program, runs=10) is None


class Node:
    def __init__(self):
        self.links = []


def tangle():
    nodes = [Node() for _ in range(30)]
    for node in nodes:
        node.links += nodes
    return nodes


@pytest.mark.parametrize("make", [tangle, lambda: weakref.proxy(Node())])
def test_any_result_can_be_compared(make):
    def program(ex):
        return [ex.submit(lambda x: [make()], np.zeros(1)).result()]

    assert len(runnext.explore(program, runs=3)) == 1


def test_a_returned_future_may_have_failed():
    def program(ex):
        future = ex.submit(fail, KeyError())
        future.exception()
        return future

    assert isinstance(runnext.explore(program, runs=3).exception(), KeyError)


@pytest.mark.parametrize("kind", ["map", "OrderedDict"])
def test_order_counts_in_a_result_that_has_one(kind):
    def program(ex):
        table = collections.OrderedDict()
        results = ex.map(lambda key: table.setdefault(key) or len(table), "ab")
        return results if kind == "map" else table

    with pytest.raises(runnext.RaceError, match="the result differs"):
        runnext.explore(program)


def test_a_mapped_file_may_shrink(tmp_path):
    def program(ex):
        mapped = np.memmap(tmp_path / "data", mode="w+", shape=1 << 16)
        ex.submit(mapped.fill, 1).result()
        (tmp_path / "data").write_bytes(b"")
        ex.submit(int).result()

    assert runnext.explore(program, runs=3) is None


@pytest.mark.skipif(not SYSTEM.has_gil, reason="the view is freed only when its maker next runs")
def test_a_task_may_close_a_mapping():
    def program(ex):
        mapping = mmap.mmap(-1, 64)
        views = [np.frombuffer(mapping)]
        ex.submit(lambda: views.clear() or mapping.close()).result()

    assert runnext.explore(program, runs=3) is None


HOLDERS = {
    "UserDict": lambda x: (collections.UserDict(x=x), lambda held: held["x"]),
    "dict values": lambda x: ({0: x}.values(), lambda held: next(iter(held))),
    "memoryview": lambda x: (memoryview(x), np.asarray),
    "lru_cache": lambda x: (functools.lru_cache(lambda: x), lambda held: held()),
    "staticmethod": lambda x: (staticmethod(lambda: x), lambda held: held()),
    "mask": lambda x: (np.ma.array(x, mask=False), lambda held: held.mask.view("u1")),
    "long list": lambda x: ([*range(1999)], lambda held: x),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_is_found_behind(holder):
    def program(ex):
        held, take = HOLDERS[holder](np.zeros(2))
        for value in (1, 2):
            ex.submit(lambda held, value: take(held).fill(value), held, value)

    with pytest.raises(runnext.RaceError, match="data race"):
        runnext.explore(program, runs=1)


def test_it_is_no_failure_that_a_thread_outside_answers_early_in_one_run_and_late_in_another():
    asked, answers = queue.Queue(), queue.Queue()

    def program(ex):
        threading.Thread(target=asked.put, args=[True]).start()  # which runs once this one waits
        answer = answers.get()
        (idler := threading.Thread(target=int)).start()
        idler.join()
        return answer

    def serve():
        answers.put(7)
        asked.get()
        while asked.get():
            answers.put(7)

    (server := threading.Thread(target=serve, daemon=True)).start()
    try:
        until(answers.qsize)
        assert runnext.explore(program, runs=3) == 7
    finally:
        asked.put(False)
        server.join(PATIENCE)
