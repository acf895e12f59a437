"""Each driver behind one face, so that one suite runs on all of them."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest

import host_cuda
import mock_cupy
import runnext
from runnext_devices.cuda import discovery

MEMORY = 16 << 20


class Rig:
    # Whether `stalled` holds a stream until its block ends. A real card's only gets slow.
    exact = True

    def __init__(self, device, other):
        self.device = device
        self.other = other  # a second device
        self.driver = device._parts.context.driver
        self.compute = device._parts.compute.stream
        self.upload = device._parts.uploader._stream

    def stats(self):
        return self.device._stats()

    def array(self, values):
        """A finished array of the user's own, allocated on the current stream."""
        with self.driver.current_stream():
            array = runnext.SendContext(values, self.device).result().copy()
            self.driver.current_stream().record().synchronize()
        return array

    def settle(self):
        for drain in self.device._parts.evictor._drains:
            drain()


class SimulatedRig(Rig):
    def __init__(self, seed=None):
        device = runnext.SimulatedDevice(memory=MEMORY, seed=seed, latency=20e-6)
        super().__init__(device, runnext.SimulatedDevice(1, seed=seed))
        self.simulator = self.driver

    def _inner(self, stream):
        return stream

    @contextmanager
    def stalled(self, *streams):
        inner = [self._inner(stream) for stream in streams]
        resume = inner[0]._timeline.stall(inner)
        try:
            yield
        finally:
            resume()

    def fault(self, after=0):
        self.simulator.timeline.plan_fault(after)

    def used(self):
        self.settle()
        return self.simulator.pool.used()


@contextmanager
def fresh_cards(monkeypatch):
    monkeypatch.setattr(discovery, "_devices", {})
    discovery.survey.cache_clear()
    try:
        yield
    finally:
        discovery.survey.cache_clear()


class MockRig(SimulatedRig):
    """The CUDA driver on the second of two cards, so that the current card matters."""

    def __init__(self, monkeypatch, **options):
        if host_cuda.COMPILER is None:
            pytest.skip("the mock runs generated kernels by way of g++")
        simulators = mock_cupy._install(monkeypatch, 2, MEMORY, **options)
        for index, simulator in enumerate(simulators):
            simulator.device = discovery.cuda_device(index)
        Rig.__init__(self, simulators[1].device, simulators[0].device)
        self.simulator = simulators[1]

    def _inner(self, stream):
        return stream._stream._inner


_SPIN = r"""extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


class CudaRig(Rig):
    exact = False

    def __init__(self):
        self.cupy, count, obstacle = discovery.survey()
        if not count:
            pytest.skip(obstacle)
        self.pool = self.cupy.get_default_memory_pool()
        gc.collect()
        self.pool.free_all_blocks()
        self._before = self.pool.used_bytes()
        self.pool.set_limit(size=self.pool.total_bytes() + MEMORY)
        other = discovery.cuda_device(1) if count > 1 else runnext.SimulatedDevice(1)
        super().__init__(discovery.cuda_device(0), other)

    @contextmanager
    def stalled(self, *streams, cycles=200_000_000):  # about a tenth of a second
        for stream in streams:
            with stream:
                self.cupy.RawKernel(_SPIN, "spin")((1,), (1,), (np.int64(cycles),))
        yield

    def used(self):
        self.settle()
        return self.pool.used_bytes() - self._before


MOCK_KIND = pytest.param("mock-cupy", marks=pytest.mark.slow)  # g++ builds each of its kernels
SIMULATED_KINDS = ["sim", "sim-seeded", MOCK_KIND]
ALL_KINDS = [*SIMULATED_KINDS, pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def open_rig(kind, monkeypatch):
    if kind.startswith("sim"):
        yield SimulatedRig(seed=None if kind == "sim" else 1)
        return
    with fresh_cards(monkeypatch):
        rig = MockRig(monkeypatch) if kind == "mock-cupy" else CudaRig()
        try:
            yield rig
        finally:
            rig.settle()
            if kind == "cuda":
                rig.pool.set_limit(size=0)
