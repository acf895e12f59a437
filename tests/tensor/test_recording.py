"""When ops join a graph, when it starts, and who runs it."""

import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest

import runnext
from deferring import X, deferring, is_deferring
from runnext.tensor.dispatch import INLINE_SECONDS
from runnext.tensor.graphs import pending, recorder
from runnext.tensor.runtime import backpressure
from support import (
    PATIENCE,
    assert_same,
    programs_seen,
    sum_as_numpy_up_to,
    workers_held,
)

# Race mode defers nothing.
pytestmark = [pytest.mark.not_in_race_mode, pytest.mark.usefixtures(deferring.__name__)]


def test_a_dropped_value_is_kept_for_a_later_graph(ex):
    with workers_held(ex):
        first = ex.tensor(X) + 1
        ex._dispatcher.start_deferred()
        second = first * 2
        del first
    assert_same(second, (X + 1) * 2)


def test_a_backlog_shrinks_back_to_its_window(monkeypatch):
    blocked = [None] * 11
    scheduler = SimpleNamespace(load=SimpleNamespace(blocked=blocked.__len__))
    op = SimpleNamespace(_wait=lambda timeout: blocked.pop())
    monkeypatch.setattr(backpressure, "_running_op", lambda _: op)
    backpressure.throttle(scheduler, 8)
    assert len(blocked) == 8


def test_an_operand_whose_shape_arrives_while_the_op_is_planned(ex, monkeypatch):
    source, cache = runnext.Future(), ex._dispatcher._meta_cache
    x, plan = ex.tensor(source), cache.look_up

    def look_up_and_deliver(record):
        made = plan(record)
        source.set_result(X)
        assert x.shape == X.shape
        return made

    monkeypatch.setattr(cache, "look_up", look_up_and_deliver)
    assert_same(x + 1, X + 1)


def test_a_graph_starts_by_itself_once_it_is_full(ex):
    x = ex.tensor(X)
    for _ in range(recorder.MAX_OPS - 1):
        x += 1
    assert is_deferring(ex)
    x += 1
    assert not is_deferring(ex)


def test_a_group_waits_for_its_deferred_ops(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    with ex.group():
        x *= 2
        assert is_deferring(ex)
    assert_same(array, X * 2)


def test_shutdown_runs_an_open_graph(ex):
    array = X.copy()
    x = ex.tensor(array, copy=False)
    x += 1
    doubled = x * 2
    assert is_deferring(ex)
    ex.shutdown()
    assert_same(array, X + 1)
    assert_same((doubled, doubled.sum()), ((X + 1) * 2, (X + 1).sum() * 2))


def test_the_graph_of_a_thread_that_has_ended_runs_when_it_is_needed(ex):
    x = ex.tensor(X)

    def add():
        with np.errstate(all="ignore"):
            np.add(x, 1, out=x)

    thread = threading.Thread(target=add)
    thread.start()
    thread.join()
    assert is_deferring(ex)
    assert_same(x * 2, (X + 1) * 2)


def in_threads(count, work):
    """Each thread's result. All are alive at once, so that each has a graph of its own."""
    meeting, results = threading.Barrier(count), {}

    def run(index):
        with np.errstate(all="ignore"):
            results[index] = work(index, lambda: meeting.wait(PATIENCE))

    threads = [threading.Thread(target=run, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[index] for index in range(count)]


@pytest.mark.usefixtures("eager_switching")
def test_threads_read_one_pending_tensor_and_write_their_own_parts_of_another(ex):
    shared, target = ex.tensor(X) * 2, ex.zeros((4, *X.shape))

    def work(index, meet):
        meet()
        total = shared * index
        for _ in range(40):
            target[index] += shared + index
            total = total + shared
        return total

    assert_same(in_threads(4, work), [X * 2 * (index + 40) for index in range(4)])
    assert_same(target, np.stack([(X * 2 + index) * 40 for index in range(4)]))


def test_threads_that_take_turns_see_each_others_deferred_writes(ex):
    x, expected = ex.tensor(X), X.copy()

    def take_turn(x, turn):
        seen = x + 0
        x[1:] = x[:-1] * 3 % 101 + turn
        return seen

    def work(index, meet):
        seen = []
        for turn in range(30):
            if turn % 3 == index:
                seen.append(take_turn(x, turn))
            meet()
        return seen

    seen = [take_turn(expected, turn) for turn in range(30)]
    assert_same(in_threads(3, work), [seen[index::3] for index in range(3)])
    assert_same(x, expected)


def test_a_waiter_runs_the_graphs_that_it_needs_while_every_worker_is_busy(ex):
    with workers_held(ex):
        x = ex.tensor(X)
        for _ in range(3 * recorder.MAX_OPS + 1):
            x = x + 1
        assert_same(x, X + 3 * recorder.MAX_OPS + 1)


def test_the_graphs_of_a_loop_share_their_program(ex):
    def steps(x):
        for _ in range(300):
            x = np.sqrt((x + 1) * x - x / 2)
        return x

    with programs_seen() as seen:
        assert_same(steps(ex.tensor(X)), steps(X))
    assert len(seen) > 10
    assert len(set(seen)) <= 3


def _step(u, x):
    u[1:] = np.roll(x, 1, 0)[1:] ** 2 % 7
    u += x
    return np.where(u > 3, -u, x.sum(0)[:1]) % 5


def test_a_loop_works_out_hazards_only_in_its_first_step(ex, monkeypatch):
    sum_as_numpy_up_to(monkeypatch, X.size)
    u, x, plain_u, plain_x = ex.tensor(X), ex.tensor(X), X.copy(), X
    for _ in range(50):
        x, plain_x = _step(u, x), _step(plain_u, plain_x)
        monkeypatch.setattr(recorder, "Hazards", None)
    assert_same((u, x), (plain_u, plain_x))


def test_a_result_that_dies_in_its_graph_never_has_a_storage(ex, monkeypatch):
    made, storage = [], pending.Storage
    monkeypatch.setattr(pending, "Storage", lambda *args: made.append(args) or storage(*args))
    x = ex.tensor(X)
    for _ in range(20):
        x = x + 1
    assert_same(x, X + 20)
    assert len(made) == 1


def test_a_result_with_no_storage_shares_the_cancellation_of_its_graph(ex):
    x = ex.tensor(X) + 1 + 1
    ex.shutdown(cancel_futures=True)
    for tensor in (x + 1, x):
        with pytest.raises(CancelledError):
            tensor.numpy()


@pytest.mark.parametrize("step", ["origin_now", "find_dependencies"])
def test_a_graph_may_start_while_an_op_is_joining_it(ex, monkeypatch, step):
    x, real = ex.tensor(X), getattr(recorder, step)
    y = x + x + x

    def start_it_first(*args):
        monkeypatch.setattr(recorder, step, real)
        ex._dispatcher.start_deferred()
        return real(*args)

    monkeypatch.setattr(recorder, step, start_it_first)
    assert_same(y + x, 4 * X)


@pytest.mark.parametrize(
    ("step", "size", "reads", "joins"),
    [
        (np.sin, 2048, False, True),
        (np.sin, 2048, True, False),
        (np.sin, 512, False, False),
        (np.negative, 2048, False, False),
        (np.negative, 20_000, False, True),
        (np.negative, 20_000, True, False),
    ],
)
def test_a_run_of_mid_sized_ops_joins_graphs_if_that_pays(ex, step, size, reads, joins):
    ex._dispatcher.inline_seconds = INLINE_SECONDS
    x = ex.tensor(expected := np.ones(size))
    with programs_seen() as seen:
        for _ in range(200):
            x, expected = step(x), step(expected)
            if reads:
                float(x[0])
        assert_same(x, expected)
    assert bool(seen) == joins
