"""Values are freed by their reference counts alone, once their last reader has ended."""

import asyncio
import concurrent.futures as cf
import contextvars
import gc
import logging
import weakref

import numpy as np
import pytest
import trio

import runnext
from support import PATIENCE, until, workers_held

pytestmark = pytest.mark.usefixtures("no_collector")


@pytest.fixture(autouse=True)
def _no_log_records():
    """pytest would keep them, and so their tracebacks."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def broken(*values):
    raise KeyError


async def broken_later(value):
    raise KeyError


def caught(call, *arguments):
    try:
        call(*arguments)
    except BaseException:
        del call  # as with any future, a frame in its error's traceback must not hold it
        return
    raise AssertionError("it did not fail")


def cancelled(ex, value):
    with workers_held(ex):
        assert ex.submit(id, value).cancel()


def in_context(ex, value):
    variable, context = contextvars.ContextVar("variable"), contextvars.Context()
    context.run(variable.set, value)
    context.run(ex.submit, int).result()


def grouped(ex, fn, value):
    with ex.group() as group:
        group.submit(fn, value)


async def grouped_async(ex, fn, value):
    async with ex.group() as group:
        group.submit(fn, value)


async def awaited(ex, fn, value):
    await ex.submit(fn, value)


def failed_op(ex, value):
    with np.errstate(all="raise"):
        return np.log(ex.tensor(value, copy=False))


async def awaited_op(ex, value):
    await failed_op(ex, value)


USES = {
    "argument": lambda ex, x: ex.submit(id, x).result(),
    "keyword": lambda ex, x: ex.submit(np.sum, a=x).result(),
    "closure": lambda ex, x: ex.submit(lambda: x).result(),
    "unread result": lambda ex, x: ex.submit(np.asarray, x),
    "chain": lambda ex, x: ex.submit(id, ex.gather([ex.submit(np.asarray, x)])).result(),
    "map": lambda ex, x: list(ex.map(np.asarray, [x] * 3)),
    "standard wait": lambda ex, x: cf.wait([ex.submit(np.asarray, x)]),
    "as_completed": lambda ex, x: list(cf.as_completed([ex.submit(np.asarray, x)])),
    "context": in_context,
    "cancelled": cancelled,
    "group": lambda ex, x: grouped(ex, np.asarray, x),
    "trio": lambda ex, x: trio.run(awaited, ex, np.asarray, x),
    "asyncio": lambda ex, x: asyncio.run(awaited(ex, np.asarray, x)),
    "declared": lambda ex, x: [ex.submit(id, use(x)) for use in (runnext.writes, runnext.reads)],
    "borrowed": lambda ex, x: (ex.tensor(x, copy=False) + 1).numpy(),
    "declared tensor": lambda ex, x: ex.submit(id, runnext.writes(ex.tensor(x, copy=False))),
    "unread failure": lambda ex, x: ex.submit(broken, x),
    "failure": lambda ex, x: caught(ex.submit(broken, x).result),
    "exception()": lambda ex, x: ex.submit(broken, x).exception(),
    "failed input": lambda ex, x: caught(ex.submit(max, x, ex.submit(broken, x)).result),
    "failed map": lambda ex, x: caught(list, ex.map(broken, [x] * 3)),
    "failed child": lambda ex, x: caught(ex.submit(lambda: ex.submit(broken, x).result()).result),
    "failed coroutine": lambda ex, x: caught(ex.submit(broken_later, x).result),
    "failed await": lambda ex, x: caught(ex.submit(awaited, ex, broken, x).result),
    "failed group": lambda ex, x: caught(grouped, ex, broken, x),
    "failed inner group": lambda ex, x: caught(ex.submit(grouped, ex, broken, x).result),
    "failed async group": lambda ex, x: caught(ex.submit(grouped_async, ex, broken, x).result),
    "failed under trio": lambda ex, x: trio.run(swallowing, awaited, ex, broken, x),
    "failed trio group": lambda ex, x: trio.run(swallowing, grouped_async, ex, broken, x),
    "failed writer": lambda ex, x: caught(ex.submit(broken, runnext.writes(x)).result),
    "failed tensor writer": lambda ex, x: ex.submit(
        broken, runnext.writes(ex.tensor(x, copy=False))
    ),
    "failed op": lambda ex, x: caught(lambda: failed_op(ex, x).numpy()),
    "failed op, as an array": lambda ex, x: caught(lambda: np.asarray(failed_op(ex, x))),
    "failed op, as a number": lambda ex, x: caught(lambda: float(failed_op(ex, x).sum())),
    "failed op, fallback": lambda ex, x: caught(lambda: np.unique(failed_op(ex, x))),
    "failed op, as a list": lambda ex, x: caught(lambda: failed_op(ex, x).tolist()),
    "failed op, as an index": lambda ex, x: caught(lambda: len(ex.zeros(3)[failed_op(ex, x) > 0])),
    "failed op, plain out": lambda ex, x: caught(lambda: np.sin(failed_op(ex, x), out=np.ones(3))),
    "failed op's event": lambda ex, x: caught(lambda: failed_op(ex, x).event.wait()),
    "failed future's shape": lambda ex, x: caught(lambda: ex.tensor(ex.submit(broken, x)).shape),
    "failed op, awaited": lambda ex, x: trio.run(swallowing, awaited_op, ex, x),
}


async def swallowing(fn, *arguments):
    try:
        await fn(*arguments)
    except Exception:
        return
    raise AssertionError("it did not fail")


@pytest.mark.parametrize("use", USES)
def test_an_idle_executor_pins_nothing(either, use):
    value = np.zeros(3)
    watch = weakref.ref(value)
    USES[use](either, value)
    del value
    until(lambda: watch() is None)


def test_what_a_sleeping_worker_made_is_freed_when_it_is_dropped(single):
    freed = []

    class Value:
        def __del__(self):
            freed.append(True)

    future = single.submit(Value)
    future.result()
    until(lambda: single._scheduler.pool.idle)
    del future
    until(lambda: freed)


@pytest.mark.parametrize("in_group", [False, True])
def test_a_chain_holds_only_the_step_that_is_being_read(single, in_group):
    watches, steps = [], 100 if single._scheduler.has_gil else 10  # which then take 0.1 s each

    def step(previous):
        if single._scheduler.has_gil:
            assert all(watch() is None for watch in watches[:-1])
        else:  # an object is freed by the thread that made it, when that next wakes
            until(lambda: all(watch() is None for watch in watches[:-1]))
        watches.append(weakref.ref(value := np.zeros(3)))
        return value

    with single.group() as group, workers_held(single):
        future = None
        for _ in range(steps):
            future = (group if in_group else single).submit(step, future)
    future.result(PATIENCE)
    assert len(watches) == steps


def test_a_finished_future_keeps_no_argument(ex):
    value = np.zeros(3)
    watch, future = weakref.ref(value), ex.submit(len, ex.submit(np.asarray, value))
    del value
    assert future.result() == 3
    until(lambda: watch() is None)


def test_a_device_that_failed_does_not_keep_its_executor():
    def use_and_break():
        device = runnext.SimulatedDevice()
        with runnext.Executor(2, devices=[device]) as ex:
            ex.options(device=device).submit(int).result()
            tensor = ex.tensor(np.ones(4), device=device) + 1
            tensor.event.wait()
            device.inject_fault(after=1)
            tensor += 1
            with pytest.raises(runnext.DeviceError):
                tensor.numpy()
        return weakref.ref(ex)

    gone = use_and_break()
    until(lambda: gc.collect() is None or gone() is None)
