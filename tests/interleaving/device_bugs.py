"""Bugs to plant in events and in the stream device."""

from interleaving import device_cases
from interleaving.planting import (
    Bug,
    assume,
    insert,
    move,
    override,
    rewrite,
    sets,
    skip,
    uses,
)
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.compute import KernelLaunch
from runnext_devices.streams.staging import Downloader, _Slot
from runnext_devices.streams.submission import SubmissionQueue
from runnext_devices.sync.event import Event
from runnext_devices.sync.service_thread import ServiceThread
from runnext_devices.sync.waiting import Latch


def settle_in_two_steps(event, error=None):
    if event._outcomes:
        return False
    event._outcomes.append([error])
    for wake in [*event._wakers]:
        wake()
    event._run_callbacks()
    return True


def note_if_empty(completions):
    completions._service_thread.was_empty = not completions.in_flight


def call_if_it_was_empty(service_thread, job):
    if service_thread.was_empty:
        service_thread.call(job)


def watch_and_hold_nothing(completions, stream_event, event, held, *rest):
    completions.watch(stream_event, event, None, *rest)


BUGS = {
    "a latch sleeps without a second look": Bug(
        Latch._block_once,
        [assume(uses("is_set"), False)],
        device_cases.settle_and_wait,
        "every thread is asleep",
    ),
    "two settlers both come first": Bug(
        Event.settle,
        [rewrite(settle_in_two_steps)],
        device_cases.settle_and_wait,
        "settle() said [True, True]",
    ),
    "a service thread is notified before its job is published": Bug(
        ServiceThread.call,
        [move(uses("append"), after=uses("unpark"))],
        device_cases.service_thread_call_and_sleep,
        "every thread is asleep",
    ),
    "a service thread leaves without a second look": Bug(
        ServiceThread._serve,
        [assume(uses("pop_into"), False)],
        device_cases.service_thread_call_and_leave,
        "every thread is asleep",
    ),
    "the submission thread is called before its job is in the backlog": Bug(
        SubmissionQueue.queue,
        [move(uses("append"), after=uses("call"))],
        device_cases.two_callers_and_the_submission_thread,
        "every thread is asleep",
    ),
    "a completion thread is called only if it looked empty": Bug(
        CompletionThread.watch,
        [
            insert(note_if_empty, before=uses("append")),
            override(uses("call"), call_if_it_was_empty),
        ],
        device_cases.watch_and_drain,
        "every thread is asleep",
    ),
    "a kernel does not wait for its send": Bug(
        KernelLaunch._issue,
        [skip(uses("wait"))],
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a receive does not wait for its kernel": Bug(
        Downloader._start_chunk,
        [skip(uses("wait"))],
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a pinned buffer is reused during its copy": Bug(
        _Slot.shaped_like,
        [skip(uses("synchronize"))],
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a write does not wait for a receive": Bug(
        KernelLaunch.run,
        [skip(uses("copies_out"))],
        device_cases.receive_and_overwrite,
        "wrong answer",
    ),
    "an input is freed before its kernel has run": Bug(
        KernelLaunch._issue,
        [override(uses("watch"), watch_and_hold_nothing)],
        device_cases.drop_an_input_and_send,
        "wrong answer",
    ),
    "a write keeps the evicted copy": Bug(
        KernelLaunch._issue,
        [skip(sets("spill"))],
        device_cases.evict_and_restore,
        "wrong answer",
    ),
}
