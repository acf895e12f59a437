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
    """A GPU that is simulated on the CPU, for testing code with no real one.

    It has streams, a memory limit and faults, and its kernels are NumPy's. It runs each kernel and
    copy as late as the waits on it allow, so a missing wait gives a wrong result. Its timings say
    nothing of a real GPU's.

    ```python
    with runnext.Executor(devices=[runnext.SimulatedDevice(memory="64 MiB")]) as ex:
        total = ex.tensor(np.arange(4.0), device="sim:0").sum().numpy()
    ```

    Parameters:

    - `index`: the device is named `"sim:<index>"`.
    - `latency`: the seconds until the host hears that a kernel or a copy has ended, from 0 to 60.
    - `bandwidth`: the bytes that a copy moves in a second, as a number or as text like `"10 GB/s"`.
    - `memory`: its capacity in bytes, as a number or as text like `"512 MiB"`.
    - `seed`: if given, kernels and copies run in a random legal order, drawn from this seed.

    Raises `ValueError` for a value that is out of range, or for text that is not a size.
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
        """A context manager: nothing that is issued inside the `with` block runs before its end.

        Use it to test what a program does while the device is busy. A wait for such work inside the
        block would never end.
        """
        resume = self._timeline.stall([*self._timeline.streams])
        try:
            yield
        finally:
            resume()

    def inject_fault(self, after: int = 0) -> None:
        """Make the device fail for good, as a GPU does after an illegal memory access.

        With `after=0` it fails now. Otherwise that many more kernels and copies succeed, and the
        next one fails. Its unfinished and later work then raises `DeviceError`.
        """
        if operator.index(after) < 0:
            raise ValueError(f"after must be 0 or more, not {after}")
        self._timeline.plan_fault(after)
