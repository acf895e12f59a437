"""The simulated device, as users make it."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from runnext_devices.device import Rates
from runnext_devices.simulated.driver import SimulatedDriver
from runnext_devices.simulated.pool import MemoryPool
from runnext_devices.simulated.timeline import Timeline
from runnext_devices.sizes import parse_size
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.platform import SYSTEM

# What placement is told. Its kernels are NumPy's, so measuring would never favour it.
_NOMINAL_LAUNCH = 20e-6
_NOMINAL_SLOWDOWN = 0.01
_MAX_LATENCY = 60


class SimulatedDevice(StreamDevice):
    """A stand-in for a GPU, for tests. It is named "sim:<index>".

    The host hears of each step `latency` seconds late, and copies move `bandwidth`
    bytes a second. Steps run as late as their waits allow, or with a `seed` in a random
    legal order. `memory` and `bandwidth` may be text, such as "512 MiB".
    """

    def __init__(
        self,
        index: int = 0,
        *,
        latency: float = 100e-6,
        bandwidth: float | str = 10e9,
        memory: float | str = 1 << 30,
        seed: int | None = None,
    ) -> None:
        if operator.index(index) < 0:
            raise ValueError(f"index must be 0 or more, not {index}")
        if not 0 <= latency <= _MAX_LATENCY:
            raise ValueError(f"latency must be 0 to {_MAX_LATENCY} seconds, not {latency}")
        if isinstance(bandwidth, str):
            bandwidth = bandwidth.strip().removesuffix("/s")
        name, rate = f"sim:{operator.index(index)}", parse_size("bandwidth", bandwidth)
        self._build(name, Timeline(SYSTEM, latency, rate, seed), parse_size("memory", memory))
        slowdown = defaultdict[str, float](lambda: _NOMINAL_SLOWDOWN)
        self._rates = Rates(_NOMINAL_LAUNCH, latency, 1 / rate, slowdown)

    def _build(self, name: str, timeline: Timeline, memory: int) -> None:
        """Race mode calls it again, to start afresh on a platform of its own."""
        self._timeline, self._pool = timeline, MemoryPool(SYSTEM, memory)
        driver = SimulatedDriver(name, timeline, self._pool)
        driver.device = self
        StreamDevice.__init__(self, name, driver, timeline.platform)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing issued inside the `with` block runs before its end."""
        resume = self._timeline.stall([*self._timeline.streams])
        try:
            yield
        finally:
            resume()

    def inject_fault(self, after: int = 0) -> None:
        """Fail for good: now, or in place of the kernel or copy that follows `after` more."""
        if operator.index(after) < 0:
            raise ValueError(f"after must be 0 or more, not {after}")
        self._timeline.plan_fault(after)
