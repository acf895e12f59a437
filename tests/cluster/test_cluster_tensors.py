"""Tensors on a cluster. The conformance suite has more."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import runnext
from against_numpy import LAYOUTS, numbers
from conformance.clusters import Gate, cluster_held, start_empty, tasks_of, until_empty, values_held
from support import PATIENCE, assert_same, until

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

X = np.arange(24.0).reshape(4, 6)


def test_importing_runnext_imports_no_dask():
    code = "import runnext, sys; print({'dask', 'distributed'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_a_usable_client_is_taken(client):
    from runnext.cluster import ClusterDevice

    with pytest.raises(TypeError, match=r"takes a distributed\.Client, not LocalCluster"):
        ClusterDevice(client.cluster)

    async def main():
        address = client.scheduler.address
        async with distributed.Client(address, asynchronous=True, set_as_default=False) as other:
            with pytest.raises(ValueError, match="asynchronous=False"):
                ClusterDevice(other)

    client.sync(main)


@pytest.mark.parametrize("name", ["cluster", "CLUSTER", " cluster "])
def test_names(ex, cluster_device, name):
    assert ex.tensor(X).to(name).device == cluster_device
    assert ex.options(device=name).submit(lambda: distributed.get_worker().name).result() in (0, 1)


def test_intermediates_stay_there(ex, put):
    result = np.tanh(put(X) @ X.T / 500).sum(axis=0)
    assert_same(result, np.tanh(X @ X.T / 500).sum(axis=0))
    assert vars(ex.stats().devices["cluster"]) == {
        "launches": 4,
        "sends": 2,
        "bytes_sent": 2 * X.nbytes,
        "receives": 1,
        "bytes_received": 32,
        "evictions": 0,
    }


def test_events_settle_when_the_cluster_has_done_the_work(ex, client, put, tmp_path):
    with cluster_held(client, tmp_path):
        host = ex.tensor(X)
        sent, result = host.to("cluster"), put(X) + 1
        reader = ex.submit(np.copy, result)
        until(lambda: ex.stats().devices["cluster"].launches == 1)
        assert not any(x.done() for x in (sent.event, result.event, reader))
        host[...] = -1  # which waits only until the bytes have been copied
        assert host.event.wait(PATIENCE)
        barrier = threading.Barrier(2)  # so no worker waits for the cluster
        assert sorted(ex.map(barrier.wait, [PATIENCE] * 2)) == [0, 1]
    assert result.event.wait(PATIENCE)
    assert_same(reader.result(), X + 1)


def test_a_write_makes_a_new_value_and_earlier_readers_keep_the_old(client, put, tmp_path):
    with cluster_held(client, tmp_path):
        tensor, seen = put(X), []
        for _ in range(5):
            seen.append(tensor * 1)
            tensor += 1
    assert_same([*seen, tensor], [X + step for step in range(6)])


def test_two_outputs_into_one_storage(put):
    tensor, expected = put(X) + 0, X.copy()
    for x in (tensor, expected):
        np.divmod(x[0], 4, out=(x[1], x[2]))
    assert_same(tensor, expected)


# What a GPU leaves to the CPU.
NUMPYS_OWN = {
    "sort": lambda x: np.sort(-x),
    "cumsum": lambda x: x.cumsum(1),
    "getitem": lambda x: x[[2, 0]],
    "solve": lambda x: np.linalg.solve(x[0] + 50 * np.eye(4), x[1]),
    "svd": lambda x: tuple(np.linalg.svd(x)),
    "rfft": np.fft.rfft,
    "pad": lambda x: np.pad(x, 1),
    "roll": lambda x: np.roll(x, 1, 2),
    "einsum": lambda x: np.einsum("hij,hij->j", x, x),
    "accumulate": np.add.accumulate,
    "floor_divide": lambda x: x // 0.1,
    "longdouble": lambda x: x.astype(np.longdouble) + 1,
    "scalar": lambda x: x.max().round(1),
}


@pytest.mark.parametrize("layout", ["C", "rolled", "byte-swapped"])
def test_it_has_all_of_numpy(ex, put, layout):
    values = numbers(3, 4, 4)
    tensor, array = LAYOUTS[layout](values, put), LAYOUTS[layout](values, np.copy)
    for name, fn in NUMPYS_OWN.items():
        actual, expected = fn(tensor), fn(array)
        for pair in zip(actual, expected, strict=True) if name == "svd" else [(actual, expected)]:
            np.testing.assert_allclose(pair[0].numpy(), pair[1], 1e-12, 1e-12, strict=True)
    if layout != "byte-swapped":
        assert ex.stats().cpu_fallbacks == {}


def test_a_result_whose_shape_depends_on_values_is_made_on_the_host(ex, cluster_device, put):
    tensor = put(X) + 0
    chosen = tensor[tensor > 3]
    assert chosen.device == cluster_device
    assert_same(chosen * 2, X[X > 3] * 2)
    assert ex.stats().cpu_fallbacks == {"getitem": 1}


def test_an_order_that_is_neither_c_nor_fortran_survives_the_network(put):
    values = numbers(3, 4, 5)
    assert_same(np.moveaxis(put(values), 0, 1) + 1, np.moveaxis(values, 0, 1) + 1)


def test_an_error_keeps_its_type_and_is_shared_by_what_follows(put):
    integers = put([2, -1])
    failed = np.power(integers, integers)
    errors = []
    for tensor in (failed + 1, failed):
        with pytest.raises(ValueError, match="negative integer powers") as raised:
            tensor.numpy()
        errors.append(raised.value)
    assert errors[0] is errors[1]
    assert f"'power', issued at {__file__}" in errors[0].__notes__[0]
    assert_same(integers + 1, np.array([3, 0]))


def test_errstate_travels(put, there):
    zeros = put(np.zeros(2))
    with np.errstate(divide="raise"):
        op, call = 1 / zeros, there.submit(np.log, zeros)
    with pytest.raises(FloatingPointError):
        op.numpy()
    assert isinstance(call.exception(), FloatingPointError)


def test_large_data_draws_no_warning_from_dask(put, there):
    big = np.arange(1_500_000.0)
    assert_same(put(big) + 1, big + 1)
    assert there.submit(np.sum, big).result() == big.sum()


def test_dropped_tensors_are_released(client, put, no_collector):
    start_empty(client)
    tensor = put(X)
    for _ in range(10):
        tensor = tensor + 1
        tensor *= 1
    quotient, remainder = np.divmod(tensor, 7)
    del tensor, quotient
    remainder.event.wait()
    until(lambda: list(tasks_of(client).values()).count("memory") == 1)
    assert values_held(client) >= 1
    assert_same(remainder, (X + 10) % 7)
    del remainder
    until_empty(client)


def test_placement_by_cost_sends_no_probe_and_leaves_large_data_where_it_is(cluster_device):
    big = np.ones((700, 700))
    with runnext.Executor(2, devices=[cluster_device], placement="cost") as ex:
        assert (ex.tensor(big) + 1).device.name == "cpu"
        assert cluster_device._stats().launches == 0
        made = ex.tensor(ex.options(device="cluster").submit(np.ones, big.shape))
        assert made.shape == big.shape
        total = made.sum()
        assert (total.device, float(total)) == (cluster_device, big.size)
        assert cluster_device._stats().bytes_received < 1000


@pytest.mark.parametrize("step", ["op", "write", "two outputs", "two terms", "function"])
def test_a_loop_leaves_no_trail_on_dasks_scheduler(ex, client, put, there, no_collector, step):
    start_empty(client)
    x = previous = put(X)
    for _ in range(100):
        if step == "op":
            x = x + put(np.ones(6))
        elif step == "write":
            x += 1
        elif step == "two outputs":
            x = np.divmod(x, 1000)[0] + x + 1
        elif step == "two terms":
            x, previous = np.maximum(x, previous) + 1, x
        else:
            x = there.submit(np.add, x, 1)
    assert_same(x.result() if step == "function" else x, X + 100)
    until(lambda: len(tasks_of(client)) < 70)


def test_a_large_value_stays_there_through_a_loop(cluster_device, put):
    x, constant = put(np.zeros(100_000)), put(np.ones(100_000))
    for _ in range(70):
        x = x + constant
    assert float(x.sum()) == 7_000_000
    assert cluster_device._stats().bytes_received < 1000


def test_a_loop_that_waits_holds_up_nothing_else(ex, put, there, tmp_path):
    gate = Gate(tmp_path)
    x = ex.tensor(there.submit(gate, X), spec=runnext.TensorSpec(X.shape, float))
    for _ in range(40):
        x = x + 1
    until(gate.entered)
    assert_same(put(X) * 2, X * 2)
    gate.open()
    assert_same(x, X + 40)
