"""Device arrays that come from the user's own streams, or leave for them."""

import sys
from functools import partial

from runnext_devices.event import Event
from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.card import Card
from runnext_devices.streams.driver import DeviceArray, Stream
from runnext_devices.streams.lane import Lane
from runnext_devices.streams.residency import Residency


class Guests:
    """Used from any thread. Its lane is apart, so that a user's slow stream delays no op."""

    def __init__(self, card: Card, lane: Lane, residency: Residency) -> None:
        self.card = card
        self.lane = lane
        self._residency = residency

    def admit(self, array: DeviceArray, order: str | None) -> tuple[StreamBuffer, Event]:
        """A buffer of the array as the caller's stream will leave it: a copy in `order`, if any."""
        card, stream = self.card, self.card.driver.current_stream()
        buffer, event = StreamBuffer(array.nbytes, evictable=order is not None), card.event()

        def take() -> None:
            buffer.block = array if order is None else array.copy(order)
            buffer.last_write, buffer.unawaited = stream.record(), True

        self._residency.patiently(partial(card.call, stream, take), array.nbytes)
        assert buffer.last_write is not None
        self.lane.watch(buffer.last_write, event, (array, buffer.block))
        self._residency.track(buffer)
        return buffer, event

    def release(self, array: DeviceArray, asker: Stream | None = None) -> DeviceArray:
        """Hand a finished array to the user of a stream: by default, the caller's."""
        driver = self.card.driver
        return driver.tie(array, _Deposit(self, array, asker or driver.current_stream()))


class _Deposit:
    """Our stream would reuse a dropped block at once, while the user's may still be reading it.

    So it is kept until the stream that asked for it has caught up, and also the one that is
    current as it is dropped. The second is no promise, as any thread may run a finalizer.
    """

    def __init__(self, guests: Guests, array: DeviceArray, stream: Stream) -> None:
        self._guests = guests
        self._array = array
        self._stream = stream

    def __del__(self) -> None:
        if sys.is_finalizing() or not hasattr(self, "_stream"):  # Ctrl-C may cut `__init__` short
            return
        card = self._guests.card
        try:
            for stream in (self._stream, card.driver.current_stream()):
                self._guests.lane.watch(card.call(stream, stream.record), card.event(), self._array)
        except Exception:
            pass  # the device has failed, and runs nothing more
