"""The backlog of a device's calls, and whose turn it is to issue the next."""

from collections import deque
from collections.abc import Callable

from runnext_devices.forking import HEIRLOOMS, KEPT_FOR_EVER
from runnext_devices.streams.card import Card
from runnext_devices.waiting import Bell, this_thread

Job = Callable[[], None]

# The feeder gives up the GIL at every call to the driver, and a caller that never does
# would leave it one call in 5 ms. So a caller steps aside, briefly, after this many.
_STRIDE = 64
_BREATHER = 0.005


class Feeder:
    """The turn belongs to whoever emptied the entry at the head, or added it empty.

    That thread removes the entry, and then sees to those behind it. No lock is held
    meanwhile, since an allocation can run the collector and so any finalizer.
    """

    def __init__(self, card: Card) -> None:
        self._backlog: deque[list[Job]] = deque()
        self._servant = card.servant("feeder")
        self._caught_up = Bell(card.platform)
        self._queued = 0  # since the last breather; a lost update only puts that off
        HEIRLOOMS.add(self)

    def queue(self, job: Job) -> None:
        """Run `job` in its turn, on the feeder's thread. It may wait, and must not raise."""
        try:
            self._backlog.append([job])
            self._servant.call(self._serve)
        except BaseException:  # Ctrl-C
            self._servant.call(self._serve)
            raise

    def run_or_queue(self, at_once: Callable[[], bool], job: Job) -> None:
        """With no backlog, try `at_once` on this thread. It returns False rather than wait."""
        backlog = self._backlog
        entry: list[Job] = []
        declined, is_settled = True, False
        try:
            backlog.append(entry)
            declined = backlog[0] is not entry or not at_once()
            is_settled = True
            if declined:
                entry.append(job)
            else:
                backlog.popleft()
            if backlog:
                self._servant.call(self._serve)
        except BaseException:  # Ctrl-C; `job` does nothing if `at_once` got as far as the work
            if not is_settled:
                entry.append(job)
            self._servant.call(self._serve)
            raise
        if declined:
            self._queued += 1
            if self._queued >= _STRIDE and this_thread.host is None:
                self._queued = 0
                self._caught_up.wait(0)  # forget an earlier ring
                if backlog:
                    self._caught_up.wait(_BREATHER)

    def _after_fork(self) -> None:
        KEPT_FOR_EVER.append(self._backlog)
        self._backlog = deque()

    def _serve(self) -> None:
        while True:
            try:
                job = self._backlog[0].pop()
            except IndexError:
                self._caught_up.ring()
                return
            try:
                job()
            finally:
                del job
                self._backlog.popleft()
