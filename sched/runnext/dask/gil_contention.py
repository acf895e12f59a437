"""Finds out by trial whether a graph's short tasks run faster on one worker.

Under the GIL, a task that makes many small NumPy calls hands the GIL over at each. On chunks of
80 kB, two such tasks can take longer together than one after the other, and their duration alone
does not tell them from tasks that gain. So a run times its tasks both ways, and keeps the faster.

To run them serially, it reports them to the scheduler as too cheap to wake a worker for. The
monitor then still wakes one if a task blocks.
"""

from runnext.core.lowlevel import UNKNOWN_SECONDS, Cost, Scheduler, current

_TRIAL_TASKS = 64
_LONG_SECONDS = 1e-3  # on average; the hand-overs of such tasks cost little
_BREAK_EVEN = 0.9  # of the width, as the work between tasks is slowed too
_FIRST_STAY, _LONGEST_STAY = 8, 64  # how long it stays serial, in lengths of a trial


class GroupCost(Cost):
    """The cost of the tasks that make the chunks of one array."""

    __slots__ = ("_contention", "seconds_alone")

    def __init__(self, contention: "GilContention") -> None:
        super().__init__(UNKNOWN_SECONDS)
        self.seconds_alone = 0.0  # not known
        self._contention = contention

    def learn(self, seconds: float, costly: float) -> None:
        was_cheap = self.seconds <= costly / 4
        super().learn(seconds, costly)
        self._contention.note(self, seconds, costly / 4 if was_cheap else 0.0)


class GilContention:
    """Any worker updates it, under the GIL; a lost update only blurs a trial."""

    def __init__(self, scheduler: Scheduler, width: int) -> None:
        self.is_serial = False
        self._load, self._workers = scheduler.load, scheduler.settings.workers
        self._width = width
        self._cheap_seconds = scheduler.costly_seconds / 2  # not so cheap as to go untimed
        self._stay = _FIRST_STAY
        self._begin(_TRIAL_TASKS)

    def note(self, cost: GroupCost, seconds: float, assumed_alone: float) -> None:
        """A task took `seconds`. `assumed_alone` serves if its group was never timed alone."""
        self._count += 1
        self._seconds += seconds
        if self.is_serial:
            self._note_serial(cost, seconds)
            if self._count >= self._length or self._seconds > _LONG_SECONDS * (self._count + 4):
                self.is_serial = False
                self._begin(_TRIAL_TASKS)
            return
        if alone := cost.seconds_alone or assumed_alone:
            self._compared += seconds
            self._alone += alone
        if self._count >= self._length:
            self._decide()

    def _note_serial(self, cost: GroupCost, seconds: float) -> None:
        cost.seconds = min(cost.seconds, self._cheap_seconds)
        runner = current.runner
        if self._load.idle_workers() + 1 >= self._workers:
            known = cost.seconds_alone
            cost.seconds_alone = known + (min(seconds, 2 * known) - known) / 4 if known else seconds
        elif runner is not None and runner.worker is not None:
            runner.worker.next_review = 0  # so that it soon considers parking

    def _decide(self) -> None:
        """After a trial in parallel, chooses how the next tasks run."""
        if self._seconds > _LONG_SECONDS * self._count:
            self._begin(_TRIAL_TASKS)
        elif self._compared < self._seconds / 2:
            self.is_serial = True  # to time them alone
            self._begin(_TRIAL_TASKS)
        elif self._compared > _BREAK_EVEN * self._width * self._alone:
            self.is_serial = True
            self._begin(self._stay * _TRIAL_TASKS)
            self._stay = min(2 * self._stay, _LONGEST_STAY)
        else:
            self._stay = _FIRST_STAY
            self._begin(_TRIAL_TASKS)

    def _begin(self, length: int) -> None:
        self._length = length
        self._count = 0
        self._seconds = 0.0
        self._compared = self._alone = 0.0  # of the tasks whose time alone is known
