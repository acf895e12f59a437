"""Replays among tasks, threads, groups and event loops; and when their ops fail."""

import asyncio
import gc
import threading
import warnings
from concurrent.futures import CancelledError

import numpy as np
import pytest
import trio

import runnext
from runnext.backends import native
from support import interrupted_in, workers_held

X = np.arange(1.0, 7).reshape(2, 3)


def line_of(fn, offset):
    return f"{__file__}:{fn.__code__.co_firstlineno + offset}"


def test_a_replay_returns_before_its_input_is_ready(ex):
    graph, source = ex.capture(lambda x: x * 2, X), runnext.Future()
    result = graph(ex.tensor(source, spec=runnext.TensorSpec(X.shape, X.dtype)))
    assert not result.event.done()
    source.set_result(X)
    assert result.tolist() == (X * 2).tolist()


@pytest.mark.parametrize("size", [3, 300_000])
def test_replays_from_many_tasks_overlap(ex, eager_switching, size):
    fn = lambda x: np.roll(np.roll(x + 1, 1) * 2, 1) - x  # noqa: E731
    graph = ex.capture(fn, np.ones(size))

    def is_right(n):
        x = np.arange(size) * float(n)
        return np.array_equal(graph(x).numpy(), fn(x))

    assert all(ex.map(is_right, range(24)))


def test_threads_lose_no_update(either, eager_switching):
    total = either.tensor(np.zeros(3))

    def add(x):
        total[...] += x

    graph = either.capture(add, X[0])
    threads = [threading.Thread(target=lambda: [graph(X[0]) for _ in range(100)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.tolist() == [400, 800, 1200]


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
@pytest.mark.parametrize("size", [3, 300_000])
def test_a_result_can_be_awaited(ex, run, size):
    graph = ex.capture(lambda x: np.sqrt(x * 4), np.ones(size))

    async def main():
        return await graph(np.ones(size))

    assert (run(main) == 2).all()


def test_a_cancelled_group_cancels_its_replay(ex):
    graph, x = ex.capture(lambda x: x + 1, X), ex.tensor(X)
    ex._dispatcher.inline_seconds = -1
    with workers_held(ex), ex.group() as group:
        result = graph(x)
        group.cancel()
    with pytest.raises(CancelledError):
        result.numpy()
    assert graph(x).tolist() == (X + 1).tolist()


def two_branches(x):
    good = x + 1
    bad = np.linalg.inv(x[:, :2] * 0)
    return good, bad + 1


def test_a_failing_op_names_its_line_and_fails_only_what_follows(either):
    graph = either.capture(two_branches, X)
    good, bad = graph(X)
    assert good.tolist() == (X + 1).tolist()
    with pytest.raises(np.linalg.LinAlgError) as raised:
        bad.numpy()
    assert raised.value.__notes__ == [
        f"raised by the tensor op 'inv', issued at {line_of(two_branches, 2)}"
    ]


def test_a_failing_op_fails_its_group(either):
    graph = either.capture(two_branches, X)
    with pytest.raises(ExceptionGroup) as raised, either.group():
        graph(X)
    assert [type(x) for x in raised.value.exceptions] == [np.linalg.LinAlgError]


def test_an_unread_failure_is_logged_once(either, caplog):
    either.capture(two_branches, X)(X)
    either.shutdown()
    gc.collect()
    assert [("nobody read" in x.message) for x in caplog.records] == [True]


def test_a_bad_index_fails_one_replay(either):
    graph = either.capture(lambda x, picks: x[picks] * 2, X, np.zeros(1, int))
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        graph(X, np.array([2])).numpy()
    assert graph(X, np.array([1])).tolist() == [[8, 10, 12]]


def test_a_failed_input_fails_only_what_is_made_from_it(either):
    graph = either.capture(lambda x, y: (x + 1, y + 1), X, X)
    spec = runnext.TensorSpec(X.shape, X.dtype)
    bad, good = graph(either.tensor(either.submit(lambda: 1 / 0), spec=spec), X)
    assert good.tolist() == (X + 1).tolist()
    with pytest.raises(ZeroDivisionError):
        bad.numpy()


def divide(x):
    y = x - 1
    return y, 1 / y


def test_a_warning_is_on_the_functions_line(either):
    graph = either.capture(divide, X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph(X + 1)[1].numpy()
        assert not caught
        assert graph(X)[1][0, 0].item() == np.inf
    assert [(str(x.message), f"{x.filename}:{x.lineno}") for x in caught] == [
        ("divide by zero encountered in divide", line_of(divide, 2))
    ]


def test_the_errstate_is_that_of_the_replay(either):
    with np.errstate(all="ignore"):
        graph = either.capture(divide, X)
    with np.errstate(all="raise"):
        good, bad = graph(X)
    assert good.tolist() == (X - 1).tolist()
    with pytest.raises(FloatingPointError) as raised:
        bad.numpy()
    assert line_of(divide, 2) in raised.value.__notes__[0]
    calls = []
    with np.errstate(all="call", call=lambda text, flag: calls.append(text)):
        graph(X)[1].numpy()
    assert calls == ["divide by zero"]


def test_the_functions_own_errstate_is_kept(either):
    graph = either.capture(np.errstate(divide="ignore")(divide), X)
    with np.errstate(all="raise"):
        assert graph(X)[1][0, 0].item() == np.inf


def test_a_write_that_fails_leaves_its_tensor_failed(either):
    w = either.tensor(X)

    def step(x):
        w[...] /= x

    graph = either.capture(step, X)
    with np.errstate(all="raise"):
        graph(X * 0)
    with pytest.raises(FloatingPointError):
        w.numpy()


@pytest.mark.not_in_race_mode
def test_ctrl_c_ends_the_wait_and_the_replay_goes_on(ex, ctrl_c):
    graph, source = ex.capture(lambda x: x * 2, X), runnext.Future()
    result = graph(ex.tensor(source, spec=runnext.TensorSpec(X.shape, X.dtype)))
    with interrupted_in(runnext.tensor.access.export):
        result.numpy()
    source.set_result(X)
    assert result.tolist() == (X * 2).tolist()


def test_it_runs_after_shutdown_as_other_ops_do(ex):
    x = np.ones(300_000)
    graph = ex.capture(lambda x: np.sin(x) * 2, x)
    ex.shutdown()
    np.testing.assert_array_equal(graph(x).numpy(), np.sin(x) * 2)


@pytest.mark.not_in_race_mode
@pytest.mark.skipif(not native.is_available(), reason="the native engine is not in use")
def test_independent_branches_are_separate_nodes(ex):
    x = np.ones(20_000)
    graph = ex.capture(lambda x, y: (np.sin(np.sin(x)), np.cos(np.cos(y))), x, x[1:])
    assert graph._plan.compiled.schedule.after == [(), ()]
    assert not graph._plan.is_serial


def test_race_mode_runs_it_op_by_op():
    def program(ex):
        w = ex.tensor(np.zeros(3))

        def add():
            w[...] = w + 1

        graph = ex.capture(add)
        assert "one by one" in graph.explain()
        graph()
        graph()
        assert w.tolist() == [2, 2, 2]

    runnext.explore(program, runs=5)
