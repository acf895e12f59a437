"""A completion thread: sleeps on stream events in turn, and lets go of what was held for each."""

from collections import deque

from runnext_devices.streams.context import DeviceContext
from runnext_devices.streams.driver import StreamEvent
from runnext_devices.sync.event import Event
from runnext_devices.sync.forking import FORK_HANDLERS, LEAKED_AFTER_FORK


class InFlight:
    """Work that a stream has been given, with `Compute.bytes_issued` as it was before that."""

    __slots__ = ("bytes_issued", "error", "event", "held", "stream_event")

    def __init__(
        self,
        stream_event: StreamEvent,
        event: Event,
        held: object,
        error: BaseException | None,
        bytes_issued: int,
    ) -> None:
        self.stream_event = stream_event
        self.event = event
        self.held = held
        self.error = error
        self.bytes_issued = bytes_issued


class CompletionThread:
    def __init__(self, context: DeviceContext, name: str) -> None:
        self._context = context
        self._service_thread = context.service_thread(name)
        self.in_flight: deque[InFlight] = deque()  # anyone appends; only its thread removes
        FORK_HANDLERS.add(self)

    def watch(
        self,
        stream_event: StreamEvent,
        event: Event,
        held: object,
        error: BaseException | None = None,
        bytes_issued: int = 0,
    ) -> None:
        """Keep `held` alive until `stream_event` is reached, and then settle `event`."""
        try:
            self.in_flight.append(InFlight(stream_event, event, held, error, bytes_issued))
            self._service_thread.call(self._serve)
        except BaseException:  # Ctrl-C
            self._service_thread.call(self._serve)
            raise

    def drain(self) -> None:
        """Wait until all the work that it watches now has ended, and its memory is let go."""
        try:
            self.in_flight[-1].event._wait()
        except IndexError:
            pass

    def _after_fork(self) -> None:
        LEAKED_AFTER_FORK.append(self.in_flight)
        self.in_flight = deque()

    def _serve(self) -> None:
        in_flight = self.in_flight
        while in_flight:
            work = in_flight[0]
            try:
                work.stream_event.synchronize()
            except Exception as error:
                work.error = self._context.diagnose(error)
            work.held = None  # first: whoever finds nothing here counts on the memory being free
            in_flight.popleft()
            work.event.settle(work.error)
