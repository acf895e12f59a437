"""Bugs to plant in channels. Each shows only under a narrow interleaving."""

from interleaving import channel_cases as cases
from interleaving.planting import (
    Bug,
    assume,
    insert,
    rewrite,
    skip,
    uses,
)
from runnext.core.channel import Channel
from runnext.core.coroutines import Parked
from runnext.core.wait_queue import QueuedCase, WaitQueue
from runnext.core.waiter import Waiter

ASLEEP = "every thread is asleep"


def let_the_last_outcome_count(waiter):
    if not waiter.is_set:
        waiter.outcomes[0] = waiter.outcomes[-1]


def put_outcome_first(waiter, outcome):
    if not waiter.is_set:
        waiter.outcomes.insert(0, outcome)


def serve_in_two_steps(queue, value):
    while (case := queue.first) is not None:
        case.value = value
        is_open = not case.waiter.outcomes
        case.waiter.outcomes.extend(case.outcome)
        queue.remove(case)
        if is_open:
            return case
    return None


def see_no_partner(queue, waiter):
    return False


BUGS = {
    "a sender enlists without a second look": Bug(
        QueuedCase.join, [assume(uses("is_ready"), False)], cases.send_and_close, ASLEEP
    ),
    "a receive takes no lock": Bug(
        Channel._try_receive,
        [skip(uses("acquire")), skip(uses("release"))],
        cases.two_receivers,
        "received",
    ),
    "a timeout overrules a value": Bug(
        Waiter.end,
        [insert(let_the_last_outcome_count, before=uses("leave"))],
        cases.timeout_and_send,
        "received",
    ),
    "a select is claimed in two steps": Bug(
        WaitQueue.serve,
        [rewrite(serve_in_two_steps)],
        cases.select_and_two_senders,
        "received",
    ),
    "a select sees no partner that came after its attempt": Bug(
        WaitQueue.has_partner_for,
        [rewrite(see_no_partner)],
        cases.crossed_selects,
        ASLEEP,
    ),
    "a task parks without a second look": Bug(
        Parked.commit, [assume(uses("is_set"), False)], cases.park_and_send, ASLEEP
    ),
    "a waiter misses a cancellation": Bug(
        Waiter.enlist, [assume(uses("cancelled"), False)], cases.cancel_and_receive, ASLEEP
    ),
    "a cancellation overrules a value": Bug(
        Waiter.decide,
        [insert(put_outcome_first, before=uses("append"))],
        cases.cancel_and_send,
        "received []",
    ),
    "a submit misses the room that has come free": Bug(
        QueuedCase.join,
        [assume(uses("is_ready"), False)],
        cases.finish_and_take_room,
        ASLEEP,
    ),
}
