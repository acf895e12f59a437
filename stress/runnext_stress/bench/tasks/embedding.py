"""The benchmarks of runnext inside a host: under trio, and beside BLAS's own threads."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

import runnext
from runnext_stress.bench.model import Benchmark, Case, Setup
from runnext_stress.bench.timing import Way

_BATCH = 64
_PAUSE = 0.2  # seconds; BLAS's threads spin for a while after their last job


async def _gathered(executor: runnext.Executor, calls: int) -> list[int]:
    return await executor.gather([executor.submit(abs, -n) for n in range(calls)])


async def _in_turn(call: Callable[..., Any], calls: int) -> list[int]:
    return [await call(abs, -n) for n in range(calls)]


async def _in_a_nursery(calls: int) -> list[int]:
    import trio

    results = [-1] * calls

    async def one(n: int) -> None:
        results[n] = await trio.to_thread.run_sync(abs, -n)

    async with trio.open_nursery() as nursery:
        for n in range(calls):
            nursery.start_soon(one, n)
    return results


@contextmanager
def _under_trio(all_at_once: bool, setup: Setup) -> Iterator[Case]:
    import trio  # only here, as it would slow the start of every command

    calls = setup.scaled(10_000)
    with runnext.Executor(setup.workers) as executor:
        submit: Callable[..., Any] = executor.submit
        ours = partial(trio.run, _in_turn, submit, calls)
        theirs = [partial(trio.run, _in_turn, trio.to_thread.run_sync, calls)]
        if all_at_once:
            ours = partial(trio.run, _gathered, executor, calls)
            theirs.append(partial(trio.run, _in_a_nursery, calls))
        contenders: dict[str, Sequence[Way]] = {"runnext": [ours], "trio.to_thread": theirs}
        yield Case(calls, contenders, lambda got: got == list(range(calls)))


def _square(full_size: int, setup: Setup) -> Any:
    size = max(2, round(full_size * setup.scale ** (1 / 3)))
    return np.random.default_rng(0).random((size, size))


def _pause(setup: Setup) -> None:
    time.sleep(_PAUSE * min(1, setup.scale))


def _batch(executor: Executor, matrix: Any) -> list[Any]:
    futures = [executor.submit(np.matmul, matrix, matrix) for _ in range(_BATCH)]
    return [future.result() for future in futures]


def _on_one_blas_thread(way: Way) -> Way:
    controller = ThreadpoolController()

    def limited() -> Any:
        with controller.limit(limits=1):
            return way()

    return limited


@contextmanager
def _blas_batch(setup: Setup) -> Iterator[Case]:
    matrix = _square(512, setup)
    expected = matrix @ matrix
    with runnext.Executor(setup.workers) as executor, ThreadPoolExecutor(setup.workers) as pool:
        contenders: dict[str, Sequence[Way]] = {
            "runnext": [partial(_batch, executor, matrix)],
            "pool, 1 BLAS thread": [_on_one_blas_thread(partial(_batch, pool, matrix))],
            "ThreadPoolExecutor": [partial(_batch, pool, matrix)],
        }
        rest = partial(_pause, setup)
        yield Case(_BATCH, contenders, lambda got: np.allclose(got, expected), rest)


@contextmanager
def _blas_lone(setup: Setup) -> Iterator[Case]:
    """One large product, a pause after a batch of smaller ones."""
    small, large = _square(512, setup), _square(2048, setup)
    other = large.copy()
    expected = large @ other
    with runnext.Executor(setup.workers) as executor:
        left, right = executor.tensor(large), executor.tensor(other)

        def batch_and_pause() -> None:
            _batch(executor, small)
            _pause(setup)

        def product() -> Any:
            return large @ other

        contenders: dict[str, Sequence[Way]] = {
            "runnext": [lambda: (left @ right).numpy()],
            "runnext, as a task": [lambda: executor.submit(product).result()],
            "NumPy, all cores": [product],
            "NumPy, 1 thread": [_on_one_blas_thread(product)],
        }
        yield Case(1, contenders, lambda got: np.allclose(got, expected), batch_and_pause)


BENCHMARKS = [
    Benchmark("trio-gather", partial(_under_trio, True)),
    Benchmark("trio-in-turn", partial(_under_trio, False)),
    Benchmark("blas-batch", _blas_batch, keeps_blas_threads=True),
    Benchmark("blas-lone", _blas_lone, keeps_blas_threads=True),
]
