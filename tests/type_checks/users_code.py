"""Users' code for a type checker, which `make lint` gives to mypy. Nothing here is run.

A line that must be an error has a `type: ignore`, which strict mypy reports if it is not needed.
"""

import asyncio
import concurrent.futures
from collections.abc import Generator
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import runnext
import runnext.array_api as xp
from runnext import Executor, Future


def text(n: int) -> str:
    return str(n)


async def fetch(n: int) -> bytes:
    return bytes(n)


def scale(x: float, by: int, *, offset: float = 0.0) -> float:
    return x * by + offset


def three(a: int, b: str, c: float) -> int:
    return a


def five(a: int, b: int, c: int, d: int, e: int) -> int:
    return a


def norm(x: NDArray[np.float64]) -> float:
    return float(x @ x)


def plain_arguments(ex: Executor) -> None:
    assert_type(ex.submit(text, 1), Future[str])
    assert_type(ex.submit(text, n=1), Future[str])
    assert_type(ex.submit(scale, 1, 2, offset=3), Future[float])
    assert_type(ex.submit(five, 1, 2, 3, 4, 5), Future[int])
    assert_type(ex.submit(fetch, 1), Future[bytes])
    assert_type(ex.submit(lambda: [1]), Future[list[int]])
    assert_type(ex.options(name="a").submit(text, 1), Future[str])
    ex.submit(pow, 2.0, 3.0)
    ex.submit(sorted, ["a"], key=len)
    ex.submit(three, *(1, "b", 2.0))

    ex.submit(text, "x")  # type: ignore[arg-type]
    ex.submit(fetch, "x")  # type: ignore[arg-type]
    ex.submit(text, 1, 2)  # type: ignore[arg-type]
    ex.submit(scale, 1.0, 2.5)  # type: ignore[arg-type]
    ex.submit(three, 1, "b", "c")  # type: ignore[arg-type]
    ex.options(name="a").submit(text, "x")  # type: ignore[arg-type]
    ex.submit(1)  # type: ignore[call-overload]


def futures_as_arguments(ex: Executor, n: Future[int], either: int | Future[int]) -> None:
    assert_type(ex.submit(text, n), Future[str])
    assert_type(ex.submit(text, n=n), Future[str])
    assert_type(ex.submit(text, either), Future[str])
    assert_type(ex.submit(fetch, n), Future[bytes])
    assert_type(ex.submit(fetch, n=n), Future[bytes])
    assert_type(ex.submit(scale, 1.0, n), Future[float])
    assert_type(ex.submit(scale, 1.0, by=n, offset=2.0), Future[float])
    assert_type(ex.submit(three, 1, "b", n), Future[int])
    assert_type(ex.submit(five, 1, 2, 3, 4, n), Future[int])
    assert_type(ex.submit(five, *[n] * 5), Future[int])
    ex.submit(sum, ex.gather([n]))
    ex.submit(pow, n, 0.5)
    ex.submit(lambda value: value + 1, n)


def arrays_as_arguments(ex: Executor, a: NDArray[np.float64]) -> None:
    assert_type(ex.submit(norm, a), Future[float])
    assert_type(ex.submit(norm, ex.tensor(a)), Future[float])
    assert_type(ex.submit(norm, runnext.reads(a)), Future[float])
    ex.submit(np.copyto, runnext.writes(a), 2)
    ex.submit(np.add, a, 1.0, out=runnext.writes(a))
    ex.submit(np.sum, a, axis=0)


async def groups(ex: Executor, n: Future[int]) -> None:
    async with ex.group(limit=2) as group:
        assert_type(group.submit(text, 1), Future[str])
        assert_type(await group.asubmit(text, n), Future[str])
        assert_type(await (await group.asubmit(fetch, 1)), bytes)
        assert_type(group.map(text, [1]), Generator[str, None, None])

        group.submit(text, "x")  # type: ignore[arg-type]
        await group.asubmit(text, "x")  # type: ignore[arg-type]


def maps(ex: Executor, futures: list[Future[int]], rows: list[list[int]]) -> None:
    assert_type(list(ex.map(text, range(3))), list[str])
    assert_type(list(ex.map(text, futures, timeout=1, buffersize=2)), list[str])
    assert_type(list(ex.map(fetch, range(3))), list[bytes])
    assert_type(list(ex.map(scale, [1.0], futures)), list[float])
    assert_type(list(ex.map(three, [1], "b", [2.0])), list[int])
    assert_type(list(ex.map(five, [1], [2], [3], [4], [5])), list[int])
    assert_type(list(ex.map(lambda n: n + 1, range(3))), list[int])
    ex.map(abs, range(3))
    ex.map(len, rows)
    ex.map(five, *rows)

    ex.map(text, ["x"])  # type: ignore[arg-type]
    ex.map(scale, [1.0])  # type: ignore[arg-type]


def gathers(ex: Executor, n: Future[int], foreign: concurrent.futures.Future[str]) -> None:
    assert_type(ex.gather([n, n]), Future[list[int]])
    assert_type(ex.gather(ex.submit(text, i) for i in range(3)).result(), list[str])
    assert_type(ex.gather([foreign], progress=True), Future[list[str]])
    assert_type(ex.gather([n, "plain"]), Future[list[Any]])


def the_namespace(x: runnext.Tensor) -> None:
    assert_type(xp.zeros((2, 3), dtype=xp.float32, device=x.device), runnext.Tensor)
    assert_type(xp.finfo(x).eps, float)
    xp.sum(xp.sort(x, descending=True))

    xp.zeros(2, xp.float32)  # type: ignore[call-arg]
    xp.sort(x, reverse=True)  # type: ignore[call-arg]


def as_a_standard_executor(ex: Executor, loop: asyncio.AbstractEventLoop) -> None:
    standard: concurrent.futures.Executor = ex
    loop.set_default_executor(ex)
    loop.run_in_executor(standard, text, 1)
    concurrent.futures.wait([ex.submit(text, 1)])
    with Executor() as entered:
        assert_type(entered, Executor)


class Logging(Executor):
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        print(fn)
        return super().submit(fn, *args, **kwargs)
