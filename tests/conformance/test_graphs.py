"""Which ops share a graph, when it starts, and that one op's failure stays its own."""

import asyncio
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

import runnext
from runnext.backends.cuda import launching
from runnext.tensor.graphs.recorder import MAX_OPS
from runnext.tensor.lowering import programs, templates
from runnext.tensor.runtime import device_program
from support import PATIENCE, assert_same, until

pytestmark = pytest.mark.not_in_race_mode

X = np.arange(24.0).reshape(4, 6)


def periodic_steps(u, steps):
    for _ in range(steps):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u = u + 0.1 * (around - 4 * u)
    return u


def test_a_periodic_stencil_takes_one_send_and_a_launch_a_step(ex, rig, put):
    grid = np.random.default_rng(0).random((40, 50))
    assert_same(periodic_steps(put(grid), 10), periodic_steps(grid, 10))
    stats = rig.stats()
    assert (stats.sends, stats.bytes_sent, stats.receives) == (1, grid.nbytes, 1)
    assert stats.launches == 10


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def set_edges(x):
    x[0], x[-1] = 1, 2
    return x


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda x: np.sqrt(abs(x * 2 - x[0]) + 1).sum(), 1),
        (lambda x: [x + 1, x * 2, -x][1], 1),
        (softmax, 3),
        (set_edges, 1),
    ],
)
def test_launches(rig, put, fn, launches):
    np.testing.assert_allclose(fn(put(X)).numpy(), fn(X.copy()), rtol=1e-14)
    assert (rig.stats().launches, rig.stats().sends) == (launches, 1)


def test_temporaries_take_no_memory_or_share_it(put, monkeypatch):
    scratch = []

    def spy(*key):
        scratch.append((program := templates.program_of(*key)).scratch)
        return program

    monkeypatch.setattr(device_program, "program_of", spy)
    x = put(X)
    assert_same(((x + 1) * (x + 2) - x).sum(), ((X + 1) * (X + 2) - X).sum())
    assert_same(periodic_steps(x, 10), periodic_steps(X, 10))
    assert scratch == [(), (X.nbytes,)]


def running_total(u):
    total = u * 0
    for _ in range(30):
        u = np.roll(u, 1) * 0.9
        total = total + u
    return total


def shrinking(u):
    for _ in range(30):
        u = (u[1:] + u[:-1]) / 2
    return u


def growing(u):
    for _ in range(30):
        u = np.pad(u, 1, "edge") * 0.9
    return u


@pytest.mark.parametrize("loop", [running_total, shrinking, growing])
def test_a_loop_does_not_need_memory_for_all_its_steps(rig, put, loop):
    array = np.random.default_rng(0).random(rig.driver.capacity() // 8 // 16)
    assert_same(loop(put(array)), loop(array))


def test_a_loop_plans_and_compiles_once_whatever_its_scalars(put):
    x = put(X)
    for step in range(4):
        assert_same(x * (step + 0.5) + step, X * (step + 0.5) + step)
        misses = programs.program_for.cache_info().misses, launching._compile.cache_info().misses
        if step == 0:
            first = misses
    assert misses == first


def test_another_size_needs_no_other_kernel(put):
    for size in (5, 900, 31):
        array = np.arange(size * 7.0).reshape(size, 7)
        assert_same(put(array)[:, 1:] * 2, array[:, 1:] * 2)
        if size == 5:
            first = launching._compile.cache_info().misses
    assert launching._compile.cache_info().misses == first


def test_a_full_graph_starts_unasked(rig, put):
    x = put(X)
    for _ in range(MAX_OPS):
        x = x + 1
    until(lambda: rig.stats().launches == 1)


def test_a_graph_needs_no_worker(ex, put):
    assert_same((put(X) + 1) @ (put(X.T) * 2) - 1, (X + 1) @ (X.T * 2) - 1)
    assert not ex._scheduler.pool.threads


def test_ops_on_a_pending_value_fuse_and_hold_up_no_other(rig, put):
    source = runnext.Future()
    late = np.negative(put(source, spec=runnext.TensorSpec(X.shape, float)) * 2) + 1
    assert_same(put(X) + 1, X + 1)
    source.set_result(X)
    assert_same(late, 1 - 2 * X)
    assert rig.stats().launches == 2


def bad_source(ex, put):
    return put(ex.submit(int, "x"), spec=runnext.TensorSpec(X.shape, float)), ValueError


def bad_index(ex, put):
    return put(X)[put(np.array([0, 1, 2, 9]))], IndexError


def too_large(ex, put):
    return (np.broadcast_to(put(X), (1 << 40, 4, 6)) + 1)[0], MemoryError


@pytest.mark.parametrize("failing", [bad_source, bad_index, too_large])
@pytest.mark.parametrize("has_failed", [False, True])
def test_a_failed_input_fails_no_op_beside_it(ex, put, failing, has_failed):
    state = put(X)
    bad, error = failing(ex, put)
    if has_failed:
        with pytest.raises(error):
            bad.event.wait()
    state += 1
    worse = bad + state
    state += 1
    with pytest.raises(error):
        worse.numpy()
    assert_same(state, X + 2)


def test_a_scalar_that_does_not_fit_its_place_raises(put):
    target = put(np.zeros(3, np.int8))
    target[0] = put(np.arange(100)).sum()
    with pytest.raises(OverflowError):
        target.numpy()


def test_a_pad_value_that_does_not_fit_raises(put):
    x = put(np.zeros(3, np.int8))
    for values in ((300, 1), put(np.array([300, 1]))):
        with pytest.raises(OverflowError):
            np.pad(x, 1, constant_values=values).numpy()


def test_tensors_that_do_not_fit_together_are_added_in_turn(rig, put):
    size = rig.driver.capacity() // 8 // 10
    tensors = [put(np.full(size, float(n))) for n in range(14)]
    assert float(sum(tensors).min()) == sum(range(14))


def test_another_thread_reads_and_writes_in_its_turn(ex, put):
    x = put(X)
    doubled = x * 2

    def write():
        x[...] = doubled + 1

    thread = threading.Thread(target=write)
    thread.start()
    thread.join()
    assert_same(x + doubled, 4 * X + 1)


def test_a_value_that_only_a_waiting_task_holds_is_kept(ex, put):
    gate = runnext.Future()
    result = ex.submit(np.add, put(X) * 2, gate)
    assert_same(put(X) + 1, X + 1)
    gate.set_result(1)
    assert_same(result.result(PATIENCE), 2 * X + 1)


def test_a_group_waits_for_its_graph_or_cancels_it(ex, put):
    with ex.group():
        finished = put(X) + 1
    assert "ready" in repr(finished)
    x = put(X)
    with ex.group() as group:
        cancelled = x + 1
        group.cancel()
        later = x + 2
    for tensor in (cancelled, later):
        with pytest.raises(CancelledError):
            tensor.numpy()
    assert_same(x + 3, X + 3)


def test_shutdown_runs_an_open_graph(ex, put):
    result = put(X) + 1
    ex.shutdown()
    assert "ready" in repr(result)


def test_nothing_is_planned_or_compiled_on_an_event_loop(put, monkeypatch):
    threads, lowered = [], programs.lowered
    x = put(X)
    assert_same(x * 1.5 - 3, X * 1.5 - 3)
    programs.program_for.cache_clear()
    templates.program_of.cache_clear()
    monkeypatch.setattr(
        programs,
        "lowered",
        lambda *x, **y: threads.append(threading.get_ident()) or lowered(*x, **y),
    )

    async def main():
        return await (x * 1.5 - 3)

    assert_same(asyncio.run(main()), X * 1.5 - 3)
    assert threads
    assert threading.get_ident() not in threads
