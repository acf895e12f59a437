"""An embeddable scheduler for tasks and tensor ops, modelled on Go's runtime.

`Executor` runs functions on all cores, and makes the `Tensor`s on which NumPy code is scheduled.
`parallel` speeds up a function of plain arrays, `Tape` computes gradients, and `explore` looks for
races.

The public API is the names in `__all__`, and these modules:

| Module | Public names |
|---|---|
| `runnext.nn` | Neural-network ops: those in its `__all__` |
| `runnext.array_api` | The namespace of the Python array API standard, for tensors |
| `runnext.dask` | `get`, a scheduler for Dask |
| `runnext.cluster` | `ClusterDevice`, a Dask cluster as a device |
| `runnext.joblib` | None. Importing it registers the joblib backend "runnext". |

Everything else is internal, and may change in any release.
"""

from runnext import nn
from runnext.autodiff.custom import custom_gradient
from runnext.autodiff.tape import Tape
from runnext.core.lowlevel import (
    Channel,
    ChannelClosed,
    DeadlockError,
    Future,
    Group,
    aselect,
    blocking,
    check_cancelled,
    dump,
    select,
    timer,
)
from runnext.decorator import parallel
from runnext.defaults import default_executor, set_default_executor
from runnext.executor import Executor
from runnext.exploring import explore, replay
from runnext.ops.spec import TensorSpec
from runnext.race.findings import RaceError
from runnext.tensor.capture.graph import Graph
from runnext.tensor.capture_hooks import CaptureError
from runnext.tensor.declared import reads, writes
from runnext.tensor.tensor import Tensor
from runnext.tracing.dump_signal import DUMP_SIGNAL as _DUMP_SIGNAL
from runnext_devices.contexts import ReceiveContext, SendContext
from runnext_devices.device import Device, DeviceError
from runnext_devices.simulated.device import SimulatedDevice
from runnext_devices.sync.event import Event

__all__ = [
    "CaptureError",
    "Channel",
    "ChannelClosed",
    "DeadlockError",
    "Device",
    "DeviceError",
    "Event",
    "Executor",
    "Future",
    "Graph",
    "Group",
    "RaceError",
    "ReceiveContext",
    "SendContext",
    "SimulatedDevice",
    "Tape",
    "Tensor",
    "TensorSpec",
    "aselect",
    "blocking",
    "check_cancelled",
    "custom_gradient",
    "default_executor",
    "dump",
    "explore",
    "nn",
    "parallel",
    "reads",
    "replay",
    "select",
    "set_default_executor",
    "timer",
    "writes",
]

_DUMP_SIGNAL.install()
