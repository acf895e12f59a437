"""`async def` tasks, and `await` under trio and asyncio."""

import asyncio
import concurrent.futures as cf
import contextvars
import threading

import pytest
import trio
import trio.testing

import runnext
from support import PATIENCE, fail, until


@pytest.fixture(params=["trio", "asyncio", "runnext"])
def run(request, ex):
    return {
        "trio": trio.run,
        "asyncio": lambda main: asyncio.run(main()),
        "runnext": lambda main: ex.submit(main).result(PATIENCE),
    }[request.param]


@pytest.mark.not_in_race_mode
def test_await_gives_the_result_whether_or_not_it_is_ready(ex, run):
    async def main():
        gate = runnext.Future()
        future = ex.submit(abs, gate)
        ex.submit(lambda: until(lambda: future._listeners) or gate.set_result(-7))
        return await future, await future

    assert run(main) == (7, 7)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, StopIteration, GeneratorExit])
def test_any_exception_settles_a_task_and_its_dependants(ex, run, kind):
    error = kind()

    async def main():
        source, seen = ex.submit(fail, error), []
        for future in (ex.submit(abs, source), ex.gather([source]), source):
            try:
                await future
            except BaseException as caught:
                seen.append(caught)
        return seen

    seen = run(main)
    if kind is StopIteration:
        assert [(type(e), e.__cause__) for e in seen] == [(RuntimeError, error)] * 3
    else:
        assert seen == [error] * 3
    barrier = threading.Barrier(2)
    assert sorted(ex.map(barrier.wait, [PATIENCE] * 2)) == [0, 1], "a worker was lost"


def test_await_on_a_cancelled_future_raises(run):
    async def main():
        future = runnext.Future()
        future.cancel()
        try:
            await future
        except cf.CancelledError:
            return "cancelled"

    assert run(main) == "cancelled"


def test_asyncio_takes_it_as_an_executor():
    async def main():
        loop, ex = asyncio.get_running_loop(), runnext.Executor(2, "ours")
        loop.set_default_executor(ex)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wrap_future(ex.submit(next, iter([])))
        thread = await asyncio.to_thread(threading.current_thread)
        return thread.name[:5], await loop.run_in_executor(ex, abs, -7)

    assert asyncio.run(main()) == ("ours_", 7)


def test_a_cancelled_awaiter_leaves_the_future_alone():
    future = runnext.Future()

    async def under_trio():
        with trio.move_on_after(0.001) as scope:
            await future
        return scope.cancelled_caught

    async def under_asyncio():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await future

    assert trio.run(under_trio)
    asyncio.run(under_asyncio())
    assert not future.done()
    assert not future._listeners


def test_under_trio_every_await_is_a_checkpoint(ex):
    future, tensor = ex.submit(int), ex.zeros(1)
    future.result()

    async def main():
        for ready in (future, tensor, tensor.event):
            with trio.testing.assert_checkpoints():
                await ready

    trio.run(main)


def test_parked_tasks_hold_no_thread_and_cannot_be_cancelled(ex):
    signal = runnext.Future()

    async def add(number):
        return number + await signal

    futures = [ex.submit(add, number) for number in range(5000)]
    until(lambda: len(signal._listeners) == 5000)
    assert (futures[0].running(), futures[0].cancel()) == (True, False)
    ex.shutdown(wait=False, cancel_futures=True)
    signal.set_result(1)
    ex.shutdown()
    assert [future.result(0) for future in futures] == list(range(1, 5001))
    assert ex.stats().tasks_run == 5000
    assert ex.stats().peak_threads <= 2


def test_deep_async_recursion_needs_no_stack(ex):
    async def depth(n):
        return await ex.submit(depth, n - 1) + 1 if n else 0

    assert ex.submit(depth, 10_000).result() == 10_000


def test_an_async_task_keeps_its_context_across_steps(single):
    variable = contextvars.ContextVar("variable")

    async def remember(value):
        variable.set(value)
        await single.submit(int)
        await asyncio.sleep(0)  # a bare yield
        return variable.get()

    assert list(single.map(remember, range(5))) == list(range(5))


def test_awaiting_another_library_s_object_is_a_clear_error(ex):
    async def main():
        await trio.lowlevel.cancel_shielded_checkpoint()

    with pytest.raises(RuntimeError, match="can await only"):
        ex.submit(main).result(PATIENCE)


@pytest.mark.parametrize("sleep", [asyncio.sleep, trio.sleep], ids=["asyncio", "trio"])
def test_a_task_that_needs_an_event_loop_is_told_once_what_to_do(ex, sleep):
    async def outer():
        await ex.submit(sleep, 0.1)

    error = ex.submit(outer).exception(PATIENCE)
    assert type(error) is RuntimeError
    assert sum("await runnext.timer(seconds)" in note for note in error.__notes__) == 1


def test_await_inside_blocking_is_a_clear_error(ex):
    async def main():
        with runnext.blocking():
            await runnext.Future()

    with pytest.raises(RuntimeError, match=r"inside runnext\.blocking"):
        ex.submit(main).result(PATIENCE)
