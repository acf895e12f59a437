"""The blocked senders or receivers of a channel, oldest first. Its owner's lock guards it.

It is a linked list, as in Go: any case leaves in constant time, and an empty queue is small.
A change makes no call and allocates nothing, so no signal or finalizer can land inside one.
"""

from typing import Any

from runnext.core.waiter import Case, Waiter


class QueuedCase(Case):
    __slots__ = ("next", "previous", "queue", "waiter")

    queue: "WaitQueue | None"  # while it is in one
    next: "QueuedCase | None"
    previous: "QueuedCase | None"
    waiter: Waiter

    def is_ready(self, waiter: Waiter | None = None) -> bool:
        raise NotImplementedError

    def join(self, queue: "WaitQueue", waiter: Waiter) -> bool:
        """`enlist`, under the lock. It looks last, as a signal handler gets past that lock."""
        queue.append(self, waiter)
        if self.is_ready(waiter):
            queue.remove(self)
            return False
        return True

    def leave(self) -> None:
        if (queue := self.queue) is not None:
            with queue.lock:
                queue.remove(self)


class WaitQueue:
    __slots__ = ("first", "last", "lock")

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.first: QueuedCase | None = None
        self.last: QueuedCase | None = None

    def append(self, case: QueuedCase, waiter: Waiter) -> None:
        last = self.last
        case.waiter, case.queue = waiter, self
        case.previous, case.next = last, None
        if last is None:
            self.first = case
        else:
            last.next = case
        self.last = case

    def remove(self, case: QueuedCase) -> None:
        if case.queue is None:  # a partner has passed over it
            return
        previous, following = case.previous, case.next
        if previous is None:
            self.first = following
        else:
            previous.next = following
        if following is None:
            self.last = previous
        else:
            following.previous = previous
        case.previous = case.next = case.queue = None

    def serve(self, value: object) -> Any:
        """Fire the oldest case whose wait is open, and return it. The caller sets its waiter."""
        while (case := self.first) is not None:
            case.value = value
            outcomes = case.waiter.outcomes
            outcomes += case.outcome
            self.first = following = case.next
            if following is None:
                self.last = None
            else:
                following.previous = None
            case.next = case.queue = None
            if outcomes[0] == case.outcome[0]:
                return case
        return None

    def has_partner_for(self, waiter: Waiter | None) -> bool:
        """A `select` cannot be its own partner."""
        case = self.first
        while case is not None and (case.waiter is waiter or case.waiter.outcomes):
            case = case.next
        return case is not None
