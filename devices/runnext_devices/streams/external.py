"""Device arrays that come from the user's own streams, or leave for them."""

import sys
from functools import partial

from runnext_devices.streams.buffer import StreamBuffer
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import DeviceArray, Stream
from runnext_devices.streams.eviction import Evictor
from runnext_devices.sync.event import Event


class ExternalArrays:
    """Used from any thread. It has its own completion thread, so a user's stream delays no op."""

    def __init__(
        self, context: DeviceContext, completions: CompletionThread, evictor: Evictor
    ) -> None:
        self.context = context
        self.completions = completions
        self._evictor = evictor

    def admit(self, array: DeviceArray, order: str | None) -> tuple[StreamBuffer, Event]:
        """Wrap a user's array as a buffer, or with an `order` a copy of it.

        The event settles when the work that is now on the caller's stream has ended.
        """
        context, stream = self.context, self.context.driver.current_stream()
        buffer, event = StreamBuffer(array.nbytes, evictable=order is not None), context.event()

        def take() -> None:
            buffer.block = array if order is None else array.copy(order)
            buffer.last_write, buffer.unawaited = stream.record(), True

        self._evictor.retry_on_oom(partial(context.call, stream, take), array.nbytes)
        assert buffer.last_write is not None
        self.completions.watch(buffer.last_write, event, (array, buffer.block))
        self._evictor.track(buffer)
        return buffer, event

    def release(self, array: DeviceArray, asker: Stream | None = None) -> DeviceArray:
        """Hand a finished array to the user of a stream: by default, the caller's."""
        driver = self.context.driver
        return driver.tie(array, _StreamGuard(self, array, asker or driver.current_stream()))


class _StreamGuard:
    """Our stream would reuse a dropped block at once, while the user's may still be reading it.

    So it is kept until the stream that asked for it has caught up, and also the one that is
    current as it is dropped. The second is no promise, as any thread may run a finalizer.
    """

    def __init__(self, external: ExternalArrays, array: DeviceArray, stream: Stream) -> None:
        self._external = external
        self._array = array
        self._stream = stream

    def __del__(self) -> None:
        if sys.is_finalizing() or not hasattr(self, "_stream"):  # Ctrl-C may cut `__init__` short
            return
        context = self._external.context
        try:
            for stream in (self._stream, context.driver.current_stream()):
                self._external.completions.watch(
                    context.call(stream, stream.record), context.event(), self._array
                )
        except Exception:
            pass  # the device has failed, and runs nothing more
