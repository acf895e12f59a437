"""What is sent when, and the order of streams."""

import threading

import numpy as np
import pytest

import runnext
from conformance.clusters import also_on_a_cluster
from runnext_devices.streams.compute import WINDOW
from support import PATIENCE, assert_same, until

X = np.arange(24.0).reshape(4, 6)


def started(tensor):
    """Asking for its event submits the graph that makes it."""
    assert tensor.event
    return tensor


@also_on_a_cluster
def test_a_tensor_is_sent_once_until_it_is_written(ex, rig, put):
    weights, total = ex.tensor(X), put(X)
    for _ in range(3):
        total += weights
    ex.submit(np.sum, weights).result()
    np.median(weights)
    total += weights
    total.event.wait()
    assert rig.stats().sends == 2
    weights *= 2
    assert_same(total + weights, 7 * X)
    assert rig.stats().sends == 3


@also_on_a_cluster
def test_a_write_on_the_device_invalidates_the_other_copies(ex, rig):
    host = ex.tensor(X)
    first, second = host.to(rig.device), host.to(rig.other)
    first += 1
    assert_same(second * 1, X + 1)
    second *= 2
    assert_same(first * 1, 2 * X + 2)
    assert_same(host, 2 * X + 2)


@also_on_a_cluster
def test_operands_on_two_devices(ex, rig, put):
    result = (put(X) * 2) + (ex.tensor(X, device=rig.other) * 3)
    assert result.device == rig.device
    assert_same(result, 5 * X)


@also_on_a_cluster
def test_only_the_part_that_a_view_covers_is_sent_and_only_once(ex, rig, put):
    big = np.arange(6000.0).reshape(1000, 6)
    host, small = ex.tensor(big), put(X)
    column = host[::-1, 2:4].to(rig.device)
    assert_same(column.T @ column, big[:, 2:4].T @ big[:, 2:4])
    for _ in range(3):
        assert_same(small + host[7], X + big[7])
    assert (rig.stats().sends, rig.stats().bytes_sent) == (3, X.nbytes + 2000 * 8 + 6 * 8)
    column += 1
    big[:, 2:4] += 1
    assert_same(column * 1, big[::-1, 2:4])
    assert_same(small + host[7], X + big[7])


def test_a_kernel_waits_for_its_send(rig, put):
    with rig.stalled(rig.upload):
        result = started(put(X) + 1)
        until(lambda: rig.stats().launches == 1)
    assert_same(result, X + 1)


def test_a_receive_waits_for_its_kernel(rig, put):
    with rig.stalled(rig.compute):
        result = (put(X) + 1).to("cpu")
        until(lambda: rig.stats().receives == 1)
    assert_same(result, X + 1)


def test_a_write_waits_for_the_receive_before_it(ex, rig, put):
    tensor = put(X) + 0
    with rig.stalled(rig.device._parts.downloader._stream):
        before = ex.submit(np.copy, tensor)
        buffer = tensor._storage.replicas[rig.device].buffer

        def clear(xp, block):
            block[...] = 0
            return ()

        _, cleared = rig.device.launch(clear, [buffer], (), 1)
        assert not (rig.exact and cleared.wait(0.01))
    assert_same(before.result(), X)


def test_a_dropped_input_is_held_until_its_kernel_has_run(rig, put):
    with rig.stalled(rig.compute):
        results = []
        for number in range(20):
            results.append(started(put(X + number) * 2))
            until(lambda: rig.stats().launches == len(results))
    for number, result in enumerate(results):
        assert_same(result, 2 * (X + number))


def test_a_host_write_waits_only_until_the_send_has_staged_its_bytes(ex, rig):
    host = ex.tensor(X)
    with rig.stalled(rig.upload):
        doubled = started(host.to(rig.device) * 2)
        until(lambda: rig.stats().launches == 1)
        staged = ex.tensor(X)
        sent = staged.to(rig.device)
        staged[...] = -1
        assert staged.event.wait(PATIENCE)
    assert_same(doubled, X * 2)
    assert_same(sent + 0, np.full_like(X, -1))


def test_launches_run_ahead_within_the_window_and_hold_no_worker(ex, rig, put):
    tensor = put(X)
    with rig.stalled(rig.compute):
        for _ in range(3 * WINDOW):
            tensor = started(tensor + 1)
        reader = ex.submit(np.copy, tensor)
        assert ex.submit(abs, -1).result(PATIENCE) == 1
        until(lambda: rig.stats().launches >= WINDOW)
        if rig.exact:
            assert not reader.done()
            assert rig.stats().launches == WINDOW
            assert sum(worker.handoffs for worker in ex.stats().workers) == 0
    assert_same(reader.result(), X + 3 * WINDOW)


def test_large_results_narrow_the_window(rig, put):
    tensor = put(np.zeros(rig.driver.capacity() // 8 // 5))
    with rig.stalled(rig.compute):
        for _ in range(10):
            tensor = started(tensor + 1)
        until(lambda: rig.stats().launches >= 2)
        assert not rig.exact or (not tensor.event.wait(0.01) and rig.stats().launches == 2)
    assert float(tensor.min()) == 10


def test_a_callback_may_wait_for_the_device(rig, put):
    tensor, seen = put(X), runnext.Future()
    with rig.stalled(rig.compute):
        (tensor + 1).event.add_done_callback(lambda _: seen.set_result((tensor + 2).numpy()))
    assert_same(seen.result(PATIENCE), X + 2)


@also_on_a_cluster
def test_many_threads_share_a_device(ex, put, eager_switching):
    def count(start):
        tensor = put(X + start)
        for _ in range(40):
            tensor = tensor + 1
        return tensor.numpy()

    for start, result in enumerate(ex.map(count, range(12))):
        assert_same(result, X + start + 40)


def test_shutdown_waits_for_the_device_and_values_still_come_home(ex, rig, put):
    with rig.stalled(rig.compute):
        result = started(put(X) + 1)
        closer = threading.Thread(target=ex.shutdown, kwargs={"cancel_futures": True})
        closer.start()
        until(lambda: ex._scheduler.joiners or not closer.is_alive())
        assert closer.is_alive() or not rig.exact
    closer.join()
    assert result.event.done()
    assert_same(result * 2, 2 * X + 2)


@also_on_a_cluster
def test_a_cycle_through_a_device_is_a_deadlock(ex, put):
    later = runnext.Future()
    task = ex.submit(lambda: later.result().numpy())
    later.set_result(put(task, spec=runnext.TensorSpec(3, float)) + 1)
    with pytest.raises(runnext.DeadlockError):
        task.result(PATIENCE)


@pytest.mark.parametrize("part", [..., 1])
@also_on_a_cluster
def test_memory_that_the_user_holds_is_not_sent_ahead(ex, rig, part):
    host = ex.tensor(np.ones((4, 3)))
    held = host.numpy()
    moved = host[part].to(rig.device)
    moved.event.wait()
    held[:] = 0
    del held
    assert_same(moved + 0, np.zeros((4, 3))[part])


@also_on_a_cluster
def test_an_empty_view_sends_nothing(ex, rig):
    assert_same(ex.tensor(np.ones((4, 3)))[:0].to(rig.device) + 1, np.ones((0, 3)))
    assert rig.stats().bytes_sent == 0
