"""What fails, or is cancelled, along with an op of a graph, and what is spared."""

from concurrent.futures import CancelledError

import numpy as np
import pytest

import runnext
from deferring import X, deferring, is_deferring, warnings_caught
from runnext.core.scheduler import Scheduler
from runnext.tensor.host import execution, jobs
from support import (
    PATIENCE,
    assert_same,
    fail,
    programs_seen,
    until,
    workers_held,
)

# Race mode defers nothing.
pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.usefixtures(deferring.__name__)]


def test_an_op_that_raises_fails_alone(ex):
    x = ex.tensor(X)
    before = x + 1
    with np.errstate(divide="raise"):
        failed = before / 0
    after, tainted = before * 2, failed + before
    assert_same((before, after), (X + 1, (X + 1) * 2))
    for tensor in (failed, tainted):
        with pytest.raises(FloatingPointError):
            tensor.numpy()


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x, small: small.__setitem__(..., (x * np.nan).max()), ValueError),
        (lambda x, small: small.__setitem__(..., x.astype(int).sum()), OverflowError),
        (lambda x, small: np.power(small, small - 1, out=x), ValueError),
        (lambda x, small: np.power(small, small - 1), ValueError),
    ],
)
def test_an_op_that_fails_on_a_value_spares_its_neighbours(ex, write, error):
    x, small, other = ex.tensor(X), ex.zeros(X.shape, np.int8), ex.tensor(X)
    before = other + 1
    result = write(x, small)
    assert_same((before, other + 2), (X + 1, X + 2))
    with pytest.raises(error):
        (small if result is None else result).numpy()


def test_a_failed_input_fails_only_what_depends_on_it(ex):
    source, x = runnext.Future(), ex.tensor(X)
    late = ex.tensor(source, spec=runnext.TensorSpec(X.shape, X.dtype))
    before, tainted, after = x + 1, (late + x) * 2, x + 2
    assert_same((before, after), (X + 1, X + 2))
    source.set_exception(KeyError("input"))
    with pytest.raises(KeyError, match="input"):
        tainted.numpy()


def test_a_failure_in_a_group_cancels_its_deferred_ops_and_no_others(ex):
    x, made = ex.tensor(X), []
    outside = x + 1

    def block():
        with ex.group() as group:
            made.append(x * 2)
            assert is_deferring(ex)
            group.submit(fail, KeyError("task")).exception()

    with pytest.raises(ExceptionGroup) as raised:
        block()
    assert [type(error) for error in raised.value.exceptions] == [KeyError]
    with pytest.raises(CancelledError):
        made[0].numpy()
    assert_same((outside, x * 3), (X + 1, X * 3))


def test_an_error_in_a_graph_fails_its_group(ex, monkeypatch):
    monkeypatch.setattr(execution, "HostRun", lambda *args: fail(MemoryError()))
    with pytest.raises(ExceptionGroup) as raised, ex.group():
        result = ex.tensor(X) * 2 + 1
    assert [type(error) for error in raised.value.exceptions] == [MemoryError]
    with pytest.raises(MemoryError):
        result.numpy()


def test_shutdown_can_cancel_an_open_graph(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    ex.shutdown(cancel_futures=True)
    with pytest.raises(CancelledError):
        x.numpy()
    assert_same(array, X)


def test_a_node_that_fails_takes_only_what_is_made_from_it(ex):
    array = X.copy()
    x, target = ex.tensor(X), ex.tensor(array, copy=False)
    with programs_seen() as seen, warnings_caught() as caught:
        before = x + 1
        failed = np.linalg.inv(before[:, :10] * 0)
        tainted = np.linalg.det(failed / 0) + before
        after = np.linalg.det(x[:2, :2]) + before
        target += tainted
        assert_same(after, np.linalg.det(X[:2, :2]) + (X + 1))
        for tensor in (failed, tainted, target):
            with pytest.raises(np.linalg.LinAlgError) as raised:
                tensor.numpy()
    assert "'inv'" in raised.value.__notes__[0]
    assert __file__ in raised.value.__notes__[0]
    assert (len(seen), caught) == (1, [])
    assert_same(array, X)


def test_a_node_that_fails_fails_its_group(ex):
    with pytest.raises(ExceptionGroup) as raised, ex.group():
        np.linalg.inv(ex.tensor(np.ones((2, 2))) * 2) + 1
    assert [type(error) for error in raised.value.exceptions] == [np.linalg.LinAlgError]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_worker_takes_over_a_graph_from_an_interrupted_waiter(ex, monkeypatch, is_cancelled):
    run_job, x = jobs.run_job, ex.tensor(X)

    def interrupted(*args):
        monkeypatch.setattr(jobs, "run_job", run_job)
        run_job(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "run_job", interrupted)
    with workers_held(ex):
        x += 1
        with pytest.raises(KeyboardInterrupt):
            x.numpy()
        if is_cancelled:
            ex.shutdown(wait=False, cancel_futures=True)
    if is_cancelled:
        with pytest.raises(CancelledError):
            x.event.wait(PATIENCE)
    else:
        assert x.event.wait(PATIENCE)
        assert_same(x, X + 1)


def test_ctrl_c_just_after_a_graph_is_queued_leaves_shutdown_nothing_to_wait_for(ex, monkeypatch):
    source, submit, enqueue = runnext.Future(), Scheduler.submit, Scheduler.enqueue
    result = ex.tensor(source, spec=runnext.TensorSpec(X.shape, X.dtype)) + 1

    def submit_once_ready(scheduler, graph, *rest):
        source.set_result(X)
        until(lambda: all(each.done() for each in graph._inputs))
        monkeypatch.setattr(Scheduler, "enqueue", interrupted_enqueue)
        submit(scheduler, graph, *rest)

    def interrupted_enqueue(scheduler, cell, *rest):
        monkeypatch.undo()
        enqueue(scheduler, cell, *rest)
        until(lambda: not cell)
        raise KeyboardInterrupt

    monkeypatch.setattr(Scheduler, "submit", submit_once_ready)
    with pytest.raises(KeyboardInterrupt):
        ex._dispatcher.start_deferred()
    is_left = bool(ex._scheduler.blocked)
    ex._scheduler.blocked.clear()  # so that a failure is no hang
    assert not is_left
    assert_same(result, X + 1)
