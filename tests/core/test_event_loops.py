"""A host's trio or asyncio loop keeps running, and its cancellations end our work."""

import asyncio
import contextlib
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import trio
import trio.testing

import runnext
from support import PATIENCE, fail, until, until_cancelled, workers_held


class Trio:
    run, sleep = staticmethod(trio.run), staticmethod(trio.sleep)

    @staticmethod
    @contextlib.asynccontextmanager
    async def cancellable():
        with trio.CancelScope() as scope:
            yield scope.cancel

    @staticmethod
    def soon(fn):
        trio.lowlevel.current_trio_token().run_sync_soon(fn)


class Asyncio:
    sleep = staticmethod(asyncio.sleep)

    @staticmethod
    def run(main):
        return asyncio.run(main())

    @staticmethod
    @contextlib.asynccontextmanager
    async def cancellable():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                yield lambda: timeout.reschedule(0)

    @staticmethod
    def soon(fn):
        asyncio.get_running_loop().call_soon(fn)


@pytest.fixture(params=[Trio, Asyncio])
def loop(request):
    return request.param


def test_ten_thousand_awaits_take_no_thread_and_one_wake_up(ex, monkeypatch):
    gates, results, wake_ups = [runnext.Future() for _ in range(10_000)], [], []
    run_sync_soon = trio.lowlevel.TrioToken.run_sync_soon

    def counted(token, fn, *arguments, **options):
        wake_ups.append(fn)
        run_sync_soon(token, fn, *arguments, **options)

    async def wait_for(gate):
        results.append(await gate)

    async def main():
        threads = set(threading.enumerate())
        async with trio.open_nursery() as nursery:
            for gate in gates:
                nursery.start_soon(wait_for, gate)
            await trio.testing.wait_all_tasks_blocked()
            assert set(threading.enumerate()) <= threads
            ex.submit(lambda: [gate.set_result(n) for n, gate in enumerate(gates)]).result()

    monkeypatch.setattr(trio.lowlevel.TrioToken, "run_sync_soon", counted)
    trio.run(main)
    assert sorted(results) == list(range(10_000))
    assert len(wake_ups) == 1


@pytest.mark.parametrize("kind", ["future", "tensor", "event"])
def test_a_cancelled_await_raises_even_if_the_value_is_there(ex, kind):
    future = ex.submit(np.ones, 3)
    tensor = ex.tensor(future.result())
    subject = {"future": future, "tensor": tensor, "event": tensor.event}[kind]

    async def main():
        with trio.CancelScope() as scope:
            scope.cancel()
            await subject
        return scope.cancelled_caught

    assert trio.run(main)


@pytest.mark.parametrize("kind", ["tensor", "event", "executor", "group"])
def test_the_loop_runs_during_a_wait(loop, kind):
    async def main():
        ex, gate = runnext.Executor(1), runnext.Future()
        tensor = ex.tensor(gate, spec=runnext.TensorSpec((3,), float)) + 1
        loop.soon(lambda: gate.set_result(np.ones(3)))  # a blocked loop would never get to it
        if kind == "executor":
            async with ex:
                pass
        elif kind == "group":
            async with ex.group() as group:
                group.submit(len, tensor)
        else:
            await (tensor if kind == "tensor" else tensor.event)
        assert gate.done()
        assert tensor.numpy().tolist() == [2, 2, 2]

    loop.run(main)


@pytest.mark.parametrize("when", ["in the block", "while leaving"])
@pytest.mark.parametrize("block", ["group", "executor"])
def test_cancellation_drops_the_queue_and_waits_for_the_writer(single, loop, when, block):
    data, started, writing = np.zeros(1), [], threading.Event()

    async def main():
        loop_ran = threading.Event()

        def writer(array):
            writing.set()
            with pytest.raises(BaseException):  # noqa: B017, PT011
                until_cancelled()
            call_soon(loop_ran.set)
            array[0] = loop_ran.wait(PATIENCE)

        if loop is Trio:
            call_soon = trio.lowlevel.current_trio_token().run_sync_soon
        else:
            call_soon = asyncio.get_running_loop().call_soon_threadsafe
        async with loop.cancellable() as cancel:
            async with single.group() if block == "group" else single as submitter:
                submitter.submit(writer, runnext.writes(data))
                queued = [submitter.submit(started.append, None) for _ in range(1000)]
                writing.wait(PATIENCE)
                loop.soon(cancel)
                if when == "in the block":
                    await loop.sleep(PATIENCE)
            pytest.fail("the cancellation was swallowed")
        assert (data[0], started) == (1, [])
        assert all(future.cancelled() for future in queued)

    loop.run(main)


def test_a_deadline_round_a_group(ex):
    async def main():
        with workers_held(ex), trio.move_on_after(0.05) as scope:
            async with ex.group() as group:
                queued = [group.submit(int) for _ in range(1000)]
        return scope.cancelled_caught, all(future.cancelled() for future in queued)

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == (True, True)


def test_a_failure_interrupts_the_block(ex, loop):
    error = KeyError()

    async def main():
        async with ex.group() as group:
            group.submit(fail, error)
            await runnext.Future()

    with pytest.raises(ExceptionGroup) as caught:
        loop.run(main)
    assert caught.value.exceptions == (error,)


def test_cancel_interrupts_the_block_quietly(ex, loop):
    async def main():
        async with ex.group() as group:
            ex.submit(group.cancel)
            await runnext.Future()
        await loop.sleep(0)
        return "went on"

    assert loop.run(main) == "went on"


def test_an_error_in_cleanup_is_not_lost_to_the_cancellation(ex, loop):
    error, started = KeyError(), threading.Event()

    def untidy():
        started.set()
        try:
            until_cancelled()
        finally:
            raise error

    async def main():
        async with loop.cancellable() as cancel, ex.group() as group:
            group.submit(untidy)
            started.wait(PATIENCE)
            cancel()
            await runnext.Future()

    with pytest.raises(ExceptionGroup) as caught:
        loop.run(main)
    assert caught.value.exceptions == (error,)


def test_leaving_is_a_checkpoint(ex):
    async def main():
        for block in (ex.group(), ex):
            with trio.testing.assert_checkpoints():
                async with block:
                    pass

    trio.run(main)


def test_each_trio_task_s_ops_belong_to_its_own_group(ex):
    ex._dispatcher.inline_seconds = -1.0
    source, results = ex.tensor(np.ones(3)), {}

    async def request(name):
        async with ex.group() as group:
            await trio.testing.wait_all_tasks_blocked()
            results[name] = source + 1
            if name == "cancelled":
                group.cancel()

    async def main():
        async with trio.open_nursery() as nursery:
            with workers_held(ex):
                nursery.start_soon(request, "kept")
                nursery.start_soon(request, "cancelled")
                while len(results) < 2:
                    await trio.sleep(0.001)

    trio.run(main)
    assert results["kept"].numpy().tolist() == [2, 2, 2]
    assert "Cancelled" in repr(results["cancelled"].event)


def test_a_task_outlives_the_run_that_awaited_it(ex, loop, caplog, no_collector):
    gate = runnext.Future()
    future = ex.submit(abs, gate)

    async def abandon():
        async with loop.cancellable() as cancel:
            loop.soon(cancel)
            await future

    async def again():
        loop.soon(lambda: gate.set_result(-7))
        return await future

    loop.run(abandon)
    assert not future._listeners
    assert loop.run(again) == 7
    assert not caplog.records


@pytest.mark.parametrize(
    "op",
    [
        lambda tensor, plain: np.sin(tensor),
        lambda tensor, plain: tensor + plain,
        lambda tensor, plain: tensor @ plain,
        lambda tensor, plain: tensor.sum(axis=0),
    ],
)
def test_no_costly_op_runs_on_the_loop(ex, loop, op, monkeypatch):
    plain = np.ones((400, 400))
    tensor, expected = ex.tensor(plain), op(plain, plain)
    monkeypatch.setattr("runnext.tensor.inline.run", lambda *_: pytest.fail("ran inline"))

    async def main():
        with workers_held(ex):
            result = op(tensor, plain)
            plain[:] = 0
        np.testing.assert_array_equal(await result, expected)

    loop.run(main)


def test_a_loop_inside_a_task_frees_its_worker(single, loop):
    async def main():
        async with single.group() as group:
            future = group.submit(abs, -7)
        return await future

    assert single.submit(loop.run, main).result(PATIENCE) == 7
    until(lambda: not single._scheduler.scopes)


def test_an_executor_whose_block_failed_can_still_be_cancelled(single, loop):
    async def main():
        async with loop.cancellable() as cancel, single:
            single.submit(until_cancelled)
            queued.append(single.submit(int))
            loop.soon(cancel)
            raise KeyError

    queued = []
    with pytest.raises(KeyError):
        loop.run(main)
    assert queued[0].cancelled()


@pytest.mark.parametrize("who", ["block", "member"])
def test_a_cancellation_that_comes_wrapped_is_no_error(ex, who):
    started, error = threading.Event(), KeyError()

    def as_a_task_group_would():
        started.set()
        try:
            until_cancelled()
        except CancelledError as cancellation:
            raise ExceptionGroup("", [cancellation, *others]) from None

    def block():
        started.clear()
        with ex.group() as group:
            if who == "member":
                group.submit(as_a_task_group_would)
                started.wait(PATIENCE)
            group.cancel()
            if who == "block":
                as_a_task_group_would()

    others = []
    block()
    others.append(error)
    with pytest.raises(ExceptionGroup) as caught:
        block()
    assert [inner.exceptions for inner in caught.value.exceptions] == [(error,)]


@pytest.mark.parametrize("how", ["start_soon", "start"])
def test_only_trio_tasks_of_nurseries_inside_the_block_belong_to_it(ex, how):
    gate, results = runnext.Future(), {}
    source = ex.tensor(gate, spec=runnext.TensorSpec((), float))

    async def child(name, task_status=trio.TASK_STATUS_IGNORED):
        results[name] = source + 1
        task_status.started()

    async def main():
        async with trio.open_nursery() as outer, ex.group() as group, trio.open_nursery() as inner:
            for name, nursery in (("outer", outer), ("inner", inner)):
                if how == "start":
                    await nursery.start(child, name)
                else:
                    nursery.start_soon(child, name)
            await trio.testing.wait_all_tasks_blocked()
            group.cancel()

    trio.run(main)
    gate.set_result(1.0)
    assert float(results["outer"]) == 2
    with pytest.raises(CancelledError):
        float(results["inner"])


def test_an_op_does_not_block_the_loop_while_the_executor_closes(ex, loop):
    async def main():
        gate = runnext.Future()
        tensor = ex.tensor(gate, spec=runnext.TensorSpec((), float))
        loop.soon(lambda: results.append(tensor + 1) or gate.set_result(1.0))
        async with ex:
            pass

    results = []
    loop.run(main)
    assert float(results[0]) == 2
