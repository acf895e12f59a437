"""Bugs to plant in channels. Each shows only under a narrow interleaving."""

from interleaving import channel_cases as cases
from interleaving.planting import Bug
from runnext.core.channel import Channel
from runnext.core.coroutines import Parked
from runnext.core.wait_queue import QueuedCase, WaitQueue
from runnext.core.waiter import Waiter

ASLEEP = "every thread is asleep"

BUGS = {
    "a sender enlists without a second look": Bug(
        QueuedCase.join, {"if self.is_ready(waiter):": "if False:"}, cases.send_and_close, ASLEEP
    ),
    "a receive takes no lock": Bug(
        Channel._try_receive,
        {"lock.acquire()": "pass", "lock.release()": "pass"},
        cases.two_receivers,
        "received",
    ),
    "a timeout overrules a value": Bug(
        Waiter.end,
        {"outcome = outcomes[0]": "outcome = outcomes[0 if self.is_set else -1]"},
        cases.timeout_and_send,
        "received",
    ),
    "a select is claimed in two steps": Bug(
        WaitQueue.serve,
        {
            "outcomes += case.claim": "is_open = not outcomes; outcomes.extend(case.claim)",
            "outcomes[0] == case.claim[0]": "is_open",
        },
        cases.select_and_two_senders,
        "received",
    ),
    "a select sees no partner that came after its attempt": Bug(
        WaitQueue.has_partner_for,
        {"return case is not None": "return False"},
        cases.crossed_selects,
        ASLEEP,
    ),
    "a task parks without a second look": Bug(
        Parked.commit, {"if latch.is_set:": "if False:"}, cases.park_and_send, ASLEEP
    ),
    "a waiter misses a cancellation": Bug(
        Waiter.enlist, {"if scope.cancelled:": "if False:"}, cases.cancel_and_receive, ASLEEP
    ),
    "a cancellation overrules a value": Bug(
        Waiter.decide,
        {"outcomes.append(outcome)": "self.is_set or outcomes.insert(0, outcome)"},
        cases.cancel_and_send,
        "received []",
    ),
    "a submit misses the room that has come free": Bug(
        QueuedCase.join,
        {"if self.is_ready(waiter):": "if False:"},
        cases.finish_and_take_room,
        ASLEEP,
    ),
}
