"""Channels: there and back, a stream, and what a parked task takes."""

import gc
import queue
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import runnext
from runnext_stress.bench.model import Benchmark, Case, Reading, Setup
from runnext_stress.bench.timing import Way

_CAPACITY = 64

Send: TypeAlias = Callable[[int], Any]
Receive: TypeAlias = Callable[[], Any]


async def _ping(send: Send, receive: Receive, trips: int) -> int:
    ball = 0
    for _ in range(trips):
        await send(ball)
        ball = await receive()
    return ball


async def _pong(send: Send, receive: Receive, trips: int) -> None:
    for _ in range(trips):
        await send(await receive() + 1)


def _between_tasks(executor: runnext.Executor, trips: int) -> int:
    there, back = runnext.Channel[int](), runnext.Channel[int]()
    executor.submit(_pong, back.asend, there.areceive, trips)
    return executor.submit(_ping, there.asend, back.areceive, trips).result()


async def _under_trio(capacity: int, trips: int) -> int:
    import trio

    send_there, receive_there = trio.open_memory_channel[int](capacity)
    send_back, receive_back = trio.open_memory_channel[int](capacity)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_pong, send_back.send, receive_there.receive, trips)
        ball = await _ping(send_there.send, receive_back.receive, trips)
    return ball


def _between_threads(pool: ThreadPoolExecutor, trips: int) -> int:
    there, back = queue.Queue[int](), queue.Queue[int]()

    def ping() -> int:
        ball, put, get = 0, there.put, back.get
        for _ in range(trips):
            put(ball)
            ball = get()
        return ball

    def pong() -> None:
        put, get = back.put, there.get
        for _ in range(trips):
            put(get() + 1)

    pool.submit(pong)
    return pool.submit(ping).result()


@contextmanager
def _ping_pong(setup: Setup) -> Iterator[Case]:
    import trio  # only here, as it would slow the start of every command

    trips = setup.scaled(5000)
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(2) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_between_tasks, executor, trips)],
            "threads, queue.Queue": [partial(_between_threads, pool, trips)],
            "trio": [partial(trio.run, _under_trio, capacity, trips) for capacity in (0, 1)],
        }
        yield Case(trips, contenders, lambda got: got == trips, task="round trip")


def _produce(send: Send, count: int) -> None:
    for value in range(count):
        send(value)


def _consume(receive: Receive, count: int) -> list[int]:
    return [receive() for _ in range(count)]


@contextmanager
def _stream(setup: Setup) -> Iterator[Case]:
    count = setup.scaled(50_000)

    def through_channel() -> list[int]:
        channel = runnext.Channel[int](_CAPACITY)
        executor.submit(_produce, channel.send, count)
        return executor.submit(_consume, channel.receive, count).result()

    def through_queue() -> list[int]:
        values = queue.Queue[int](_CAPACITY)
        pool.submit(_produce, values.put, count)
        return pool.submit(_consume, values.get, count).result()

    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(2) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [through_channel],
            "threads, queue.Queue": [through_queue],
        }
        yield Case(count, contenders, lambda got: got == [*range(count)], task="value")


async def _receive_one(channel: runnext.Channel[None]) -> None:
    await channel.areceive()


def _park(workers: int, tasks: int, shared: runnext.Channel[None] | None) -> tuple[float, int]:
    """The bytes for each task, with its future and any channel of its own, and the new threads."""
    threads = threading.active_count()
    with runnext.Executor(workers) as executor:
        gc.collect()
        tracemalloc.start()
        try:
            futures = [
                executor.submit(_receive_one, shared or runnext.Channel()) for _ in range(tasks)
            ]
            while executor.stats().global_queue_length or executor._scheduler.load.running():
                time.sleep(0.01)
            if any(future.done() for future in futures):
                raise RuntimeError("a task did not stay parked")
            return tracemalloc.get_traced_memory()[0] / tasks, threading.active_count() - threads
        finally:
            tracemalloc.stop()
            executor.shutdown(cancel_futures=True)


def _parked(setup: Setup) -> Reading:
    tasks = setup.scaled(100_000)
    on_one, _ = _park(setup.workers, tasks, runnext.Channel())
    on_own, threads = _park(setup.workers, tasks, None)
    values = {"on one channel": on_one, "on a channel each": on_own, "threads, in all": threads}
    return Reading("bytes per parked task", values)


BENCHMARKS = [
    Benchmark("channel-ping-pong", _ping_pong),
    Benchmark("channel-stream", _stream),
    Benchmark("channel-parked", _parked),
]
