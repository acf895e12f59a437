"""What `Tensor.device` gives: a device, together with the tensor's executor."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runnext_devices.device import Buffer, Device, Kernel
from runnext_devices.sync.event import Event

if TYPE_CHECKING:
    from runnext.tensor.dispatch import Dispatcher


class BoundDevice(Device):
    """A device as one executor uses it. It equals that device, and has its class and attributes.

    Executors share devices, so a device alone cannot tell `zeros(3, device=x.device)` which
    executor `x` has. Only users hold these: the registry unwraps one before anything else sees it.
    """

    _dispatcher: "Dispatcher"
    _device: Device

    def __init__(self, dispatcher: "Dispatcher", device: Device) -> None:
        vars(self).update(_dispatcher=dispatcher, _device=device)

    def launch(
        self, kernel: Kernel, inputs: Sequence[Buffer], sizes: Sequence[int], writes: int
    ) -> tuple[Sequence[Buffer], Event]:
        return self._device.launch(kernel, inputs, sizes, writes)

    def send(self, source: memoryview) -> tuple[Buffer, Event, Event]:
        return self._device.send(source)

    def receive(self, source: Buffer, destination: memoryview) -> Event:
        return self._device.receive(source, destination)

    def _unwrapped(self) -> Device:
        return self._device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._device, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Device]:  # type: ignore[override]
        """`isinstance` asks for this as well as for the real type, as it does of a weak proxy."""
        return type(self._device)

    def __eq__(self, other: object) -> bool:
        return self._device is other._unwrapped() if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._device)

    def __copy__(self) -> "BoundDevice":
        return self

    def __deepcopy__(self, memo: object) -> "BoundDevice":
        """Libraries copy objects that remember a device, and an executor cannot be copied."""
        return self

    def __reduce__(self) -> Any:
        """Pickles as its name, which `device=` takes too: an executor cannot travel."""
        return str, (self.name,)

    def __repr__(self) -> str:
        return repr(self._device)


# So that `a.device is b.device` holds for two tensors of one executor and device. The keys are
# ids, since a key that held the device would keep alive whatever that holds, even the value.
_in_use: weakref.WeakValueDictionary[Any, BoundDevice] = weakref.WeakValueDictionary()


def bind_device(dispatcher: "Dispatcher", device: Device) -> BoundDevice:
    key = id(dispatcher), id(device)
    return _in_use.get(key) or _in_use.setdefault(key, BoundDevice(dispatcher, device))


def resolve_device(device: Device | str, usual: "Dispatcher") -> tuple["Dispatcher", Device]:
    """The executor and device that a `device=` stands for. A name is looked up in `usual`."""
    if isinstance(device, BoundDevice):
        return device._dispatcher, device._device
    return usual, usual.devices.find(device)
