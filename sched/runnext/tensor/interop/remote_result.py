"""What tensors need to know of a task whose result is in another process."""

from typing import Any

import numpy as np

from runnext.core.lowlevel import Future, Scheduler, Task
from runnext.memory.storage import Storage
from runnext.ops.spec import TensorSpec
from runnext_devices.device import Device


class RemoteResult(Task[Any]):
    """Being done does not mean that its value is on the host."""

    __slots__ = ()

    _device: Device

    def _fetched(self) -> Future[Any]:
        """A future of the value on the host, which this sends for."""
        raise NotImplementedError

    def _fill_there(
        self, scheduler: Scheduler, storage: Storage, dtype: np.dtype[Any] | None, spec: TensorSpec
    ) -> None:
        """Write a copy of the value to a new storage on `_device`, and its layout if unknown."""
        raise NotImplementedError
