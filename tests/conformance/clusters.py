"""A real Dask cluster on loopback, and ways to hold its work still."""

import gc
import logging
import os
from contextlib import contextmanager

import pytest

import runnext
from rigs import ALL_KINDS
from support import PATIENCE, until

also_on_a_cluster = pytest.mark.parametrize(
    "rig",
    [*ALL_KINDS, pytest.param("cluster", marks=[pytest.mark.slow, pytest.mark.not_in_race_mode])],
    indirect=True,
)

ON_LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.CRITICAL,
}


@contextmanager
def open_client(**options):
    distributed = pytest.importorskip("distributed")
    dask = pytest.importorskip("dask")
    options = {"n_workers": 2, "threads_per_worker": 1, **ON_LOOPBACK, **options}
    # The profiler can outlive its cluster, and its samples keep other threads' frames alive.
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(**options) as cluster,
        connect(cluster) as opened,
    ):
        yield opened


def connect(cluster):
    import distributed

    return distributed.Client(cluster, set_as_default=False)


@pytest.fixture(scope="module")
def client():
    """No longer than a module, as its threads would disturb the tests that count or fork."""
    with open_client() as opened:
        yield opened


@pytest.fixture
def cluster_device(client):
    from runnext.cluster import ClusterDevice

    return ClusterDevice(client)


def tasks_of(client):
    """The state of each task that Dask's scheduler knows, by key."""
    return {key: task.state for key, task in client.cluster.scheduler.tasks.copy().items()}


def values_held(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.data)).values())


def until_empty(client):
    until(lambda: not tasks_of(client) and not values_held(client))


def start_empty(client):
    gc.collect()
    until_empty(client)


class Gate:
    """Holds whoever calls it, in any process, until it is opened."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, value=None):
        (self.folder / f"entered-{os.getpid()}").touch()
        until((self.folder / "open").exists)
        return value

    def entered(self):
        """The ids of the processes that have called it."""
        return [int(path.name.partition("-")[2]) for path in self.folder.glob("entered-*")]

    def open(self):
        (self.folder / "open").touch()


@contextmanager
def cluster_held(client, folder):
    """Occupy every worker, so that whatever is submitted inside stays pending."""
    gate, workers = Gate(folder), list(client.nthreads())
    holders = [client.submit(gate, workers=[worker], pure=False) for worker in workers]
    until(lambda: len(gate.entered()) == len(workers))
    try:
        yield
    finally:
        gate.open()
    for holder in holders:
        holder.result(PATIENCE)


class ClusterRig:
    """As much of a rig as the tests that know nothing of streams need."""

    def __init__(self, device):
        self.device = device
        self.other = runnext.SimulatedDevice(1)

    def stats(self):
        return self.device._stats()
