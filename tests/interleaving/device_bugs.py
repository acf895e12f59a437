"""Bugs to plant in events and in the stream device."""

from interleaving import device_cases
from interleaving.planting import Bug
from runnext_devices.streams.completion import CompletionThread
from runnext_devices.streams.compute import Launch
from runnext_devices.streams.feeder import Feeder
from runnext_devices.streams.staging import Downloader, _Slot
from runnext_devices.sync.event import Event
from runnext_devices.sync.service_thread import ServiceThread
from runnext_devices.sync.waiting import Latch

BUGS = {
    "a latch sleeps without a second look": Bug(
        Latch._block_once,
        {"if self.is_set:": "if False:"},
        device_cases.settle_and_wait,
        "every thread is asleep",
    ),
    "two settlers both come first": Bug(
        Event.settle,
        {
            "self._outcomes.append(outcome)": (
                "is_late = bool(self._outcomes); self._outcomes.append(outcome)"
            ),
            "self._outcomes[0] is not outcome": "is_late",
        },
        device_cases.settle_and_wait,
        "settle() said [True, True]",
    ),
    "a service thread is notified before its job is published": Bug(
        ServiceThread.call,
        {
            "self._jobs.append(job)": "pass",
            "self._parker.unpark()": "self._parker.unpark(); self._jobs.append(job)",
        },
        device_cases.service_thread_call_and_sleep,
        "every thread is asleep",
    ),
    "a service thread leaves without a second look": Bug(
        ServiceThread._serve,
        {"if not (self._jobs and pop_into([], self._vacancy)):": "if True:"},
        device_cases.service_thread_call_and_leave,
        "every thread is asleep",
    ),
    "the feeder is called before its job is in the backlog": Bug(
        Feeder.queue,
        {
            "self._backlog.append(job)": "pass",
            "self._service_thread.call(self._serve)\n        except": (
                "self._service_thread.call(self._serve); self._backlog.append(job)\n        except"
            ),
        },
        device_cases.two_callers_and_the_feeder,
        "every thread is asleep",
    ),
    "a completion thread is called only if it looked empty": Bug(
        CompletionThread.watch,
        {
            "self.in_flight.append(": "is_busy = bool(self.in_flight); self.in_flight.append(",
            "self._service_thread.call(self._serve)\n        except": (
                "is_busy or self._service_thread.call(self._serve)\n        except"
            ),
        },
        device_cases.watch_and_drain,
        "every thread is asleep",
    ),
    "a kernel does not wait for its send": Bug(
        Launch._issue,
        {"stream.wait(buffer.last_write)": "pass"},
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a receive does not wait for its kernel": Bug(
        Downloader._start_chunk,
        {"stream.wait(receive.after)": "pass"},
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a pinned buffer is reused during its copy": Bug(
        _Slot.shaped_like,
        {"self.last_copy.synchronize()": "pass"},
        device_cases.send_launch_receive,
        "wrong answer",
    ),
    "a write does not wait for a receive": Bug(
        Launch.run,
        {"copy._wait()": "pass"},
        device_cases.receive_and_overwrite,
        "wrong answer",
    ),
    "an input is freed before its kernel has run": Bug(
        Launch._issue,
        {"self.event, blocks,": "self.event, None,"},
        device_cases.drop_an_input_and_send,
        "wrong answer",
    ),
    "a write keeps the evicted copy": Bug(
        Launch._issue,
        {"stream_event, None, failure": "stream_event, buffer.spill, failure"},
        device_cases.evict_and_restore,
        "wrong answer",
    ),
}
