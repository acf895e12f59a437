"""What all parts of one stream device share, and the diagnosis of the driver's errors.

A fault is sticky, and CUDA reports it at some later call, under any of several errors. So after an
error the device is retired only if a query of its memory fails too.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from runnext_devices.device import DeviceError, DeviceStats
from runnext_devices.streams.driver import Driver, Stream
from runnext_devices.sync.event import Event
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.platform import Platform
from runnext_devices.sync.service_thread import ServiceThread

T = TypeVar("T")


class DeviceContext:
    def __init__(self, name: str, driver: Driver, platform: Platform) -> None:
        self.name = name
        self.driver = driver
        self.platform = platform
        self.stats = DeviceStats()  # written by the submission thread
        self.faults: list[BaseException] = []  # anyone appends; the first one retires the card
        FORK_HANDLERS.add(self)

    def event(self) -> Event:
        return Event(_platform=self.platform)

    def service_thread(self, job: str) -> ServiceThread:
        driver = weakref.proxy(self.driver)  # an idle thread keeps no device alive
        return ServiceThread(
            self.platform, f"runnext-{self.name}-{job}", lambda: driver.bind_thread()
        )

    def retire(self, cause: BaseException) -> DeviceError:
        """Take the device out of use for good. Returns the error to raise."""
        if not self.faults:
            self.faults.append(cause.with_traceback(None))  # its frames hold device memory
        return self.failure()

    def failure(self) -> DeviceError:
        """The error of a retired device.

        It is new each time, as each raise lengthens a traceback.
        """
        cause = self.faults[0]
        error = DeviceError(f"{self.name} has failed, and is out of use in this process: {cause}")
        error.__cause__ = cause
        return error

    def diagnose(self, error: Exception) -> Exception:
        """What to raise for an error of the driver. Retires the device only if it is dead.

        Raise it without `from`: all errors of a fault must have one cause, to be logged as one.
        """
        if isinstance(error, MemoryError | DeviceError):
            return error
        if self.faults or self.driver.has_faulted():
            return self.retire(error)
        found: Exception
        if self.driver.lacks_memory(error):
            found = MemoryError(str(error))
        else:
            reason = f"{type(error).__name__}: {error}"
            found = DeviceError(f"a call on {self.name} failed, and it stays in use: {reason}")
        found.__cause__ = error.with_traceback(None)  # its frames hold device memory
        return found

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        """Make `stream` current, and diagnose the driver's errors. For the device's own threads."""
        if self.faults:
            raise self.failure()
        try:
            with stream:
                yield
        except (MemoryError, DeviceError):
            raise
        except Exception as error:
            raise self.diagnose(error)  # noqa: B904 - it sets the cause

    def call(self, stream: Stream, fn: Callable[[], T]) -> T:
        """Like `using`, for a user's thread."""

        def on_stream() -> T:
            with stream:
                return fn()

        if self.faults:
            raise self.failure()
        try:
            return self.driver.call(on_stream)
        except (MemoryError, DeviceError):
            raise
        except Exception as error:
            raise self.diagnose(error)  # noqa: B904 - it sets the cause

    def _after_fork(self) -> None:
        advice = "start the child with multiprocessing's 'spawn' or 'forkserver'"
        self.retire(RuntimeError(f"a GPU does not survive fork; {advice}"))
