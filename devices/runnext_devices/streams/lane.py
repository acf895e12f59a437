"""A completion thread: sleeps on markers in turn, and lets go of what was held for each."""

from collections import deque

from runnext_devices.event import Event
from runnext_devices.forking import HEIRLOOMS, KEPT_FOR_EVER
from runnext_devices.streams.card import Card
from runnext_devices.streams.driver import Marker


class InFlight:
    __slots__ = ("error", "event", "held", "marker", "tally")

    def __init__(
        self, marker: Marker, event: Event, held: object, error: BaseException | None, tally: int
    ) -> None:
        self.marker = marker
        self.event = event
        self.held = held
        self.error = error
        self.tally = tally


class Lane:
    def __init__(self, card: Card, name: str) -> None:
        self._card = card
        self._servant = card.servant(name)
        self.in_flight: deque[InFlight] = deque()  # anyone appends; only its thread removes
        HEIRLOOMS.add(self)

    def watch(
        self,
        marker: Marker,
        event: Event,
        held: object,
        error: BaseException | None = None,
        tally: int = 0,
    ) -> None:
        """Keep `held` alive until `marker` is reached, and then settle `event`."""
        try:
            self.in_flight.append(InFlight(marker, event, held, error, tally))
            self._servant.call(self._serve)
        except BaseException:  # Ctrl-C
            self._servant.call(self._serve)
            raise

    def drain(self) -> None:
        """Wait until all that it holds now is let go."""
        try:
            self.in_flight[-1].event._wait()
        except IndexError:
            pass

    def _after_fork(self) -> None:
        KEPT_FOR_EVER.append(self.in_flight)
        self.in_flight = deque()

    def _serve(self) -> None:
        in_flight = self.in_flight
        while in_flight:
            work = in_flight[0]
            try:
                work.marker.synchronize()
            except Exception as error:
                work.error = self._card.diagnose(error)
            work.held = None  # first: whoever finds the lane empty counts on the memory being free
            in_flight.popleft()
            work.event.settle(work.error)
