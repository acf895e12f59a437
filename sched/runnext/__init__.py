"""An embeddable scheduler for tasks and tensor ops, modelled on Go's runtime.

The public API is the names in `__all__`, `runnext.dask.get` and `runnext.cluster.ClusterDevice`.
"""

from runnext import nn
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
