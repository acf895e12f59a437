"""All that other packages may use of the core. Not public. `make lint` holds them to it.

To run something, make an `OpTask` and call `Scheduler.submit_op`. To hold tasks back, write an
`AdmissionPolicy`. To be waited on, subclass `Future`, and say what it needs as a `Waitable`.
To watch, write an `Observer`. Nothing subclasses `Scheduler`.
"""

from runnext.core.admission import AdmissionPolicy, NextTask
from runnext.core.async_exit import is_loop_cancellation, shielded_wait
from runnext.core.blas import GOVERNOR, on_one_thread
from runnext.core.blas_requests import ThreadRequest
from runnext.core.channel import Channel, ChannelClosed
from runnext.core.contexts import unshared, variable_set_by
from runnext.core.costs import UNKNOWN_SECONDS, Cost
from runnext.core.current import blocking, current
from runnext.core.deadlock import DeadlockError
from runnext.core.dump import dump_of
from runnext.core.event_future import EventFuture
from runnext.core.failure import Failure, WatchedFailure, line_at, safe_to_raise, without_cycle
from runnext.core.future import (
    CANCELLED,
    DONE,
    AccessDeclaration,
    Dependency,
    Future,
    Listener,
    settled,
)
from runnext.core.group import Group, GroupBlock
from runnext.core.hooks import Observer, Share, SourceLine, TimedNode, Tracer
from runnext.core.monitor import STILL_CORES
from runnext.core.native import IS_COMPILED, Job, run_job
from runnext.core.process import PROCESS, dump
from runnext.core.run_queue import ClaimCell
from runnext.core.runner import Runner
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, check_cancelled, scope_for_op
from runnext.core.second_interrupt import is_second_interrupt, note_interrupt
from runnext.core.select import aselect, select
from runnext.core.settings import DEFAULT_MAX_THREADS, Internals, Settings, positive, usable_cpus
from runnext.core.stacks import OUR_PACKAGES, Frame, frames_by_thread
from runnext.core.stats import Stats, snapshot
from runnext.core.submitter import DeviceTarget, Submitter, adopt
from runnext.core.task import InternalTask, OpTask, Task
from runnext.core.text import aligned, counted, label_of, line_text, name_of, printable
from runnext.core.timer import timer
from runnext.core.waitable import Waitable
from runnext.core.when_all import WhenAll
from runnext.core.worker import Worker

__all__ = [
    "CANCELLED",
    "DEFAULT_MAX_THREADS",
    "DONE",
    "GOVERNOR",
    "IS_COMPILED",
    "OUR_PACKAGES",
    "PROCESS",
    "STILL_CORES",
    "UNKNOWN_SECONDS",
    "AccessDeclaration",
    "AdmissionPolicy",
    "Channel",
    "ChannelClosed",
    "ClaimCell",
    "Cost",
    "DeadlockError",
    "Dependency",
    "DeviceTarget",
    "EventFuture",
    "Failure",
    "Frame",
    "Future",
    "Group",
    "GroupBlock",
    "InternalTask",
    "Internals",
    "Job",
    "Listener",
    "NextTask",
    "Observer",
    "OpTask",
    "Runner",
    "Scheduler",
    "Scope",
    "Settings",
    "Share",
    "SourceLine",
    "Stats",
    "Submitter",
    "Task",
    "ThreadRequest",
    "TimedNode",
    "Tracer",
    "Waitable",
    "WatchedFailure",
    "WhenAll",
    "Worker",
    "adopt",
    "aligned",
    "aselect",
    "blocking",
    "check_cancelled",
    "counted",
    "current",
    "dump",
    "dump_of",
    "frames_by_thread",
    "is_loop_cancellation",
    "is_second_interrupt",
    "label_of",
    "line_at",
    "line_text",
    "name_of",
    "note_interrupt",
    "on_one_thread",
    "positive",
    "printable",
    "run_job",
    "safe_to_raise",
    "scope_for_op",
    "select",
    "settled",
    "shielded_wait",
    "snapshot",
    "timer",
    "unshared",
    "usable_cpus",
    "variable_set_by",
    "without_cycle",
]

# Users hold futures, so even the members that are meant for other packages have an underscore.
FUTURE_API = frozenset(
    {
        *("_done", "_done_relaxed", "_error", "_exception", "_result"),  # its outcome
        *("_listen", "_settle_unstarted", "_subscribe", "_wait"),  # its end
        *("_bind", "_unfinished", "_value"),  # as an argument
        *("_call", "_code", "_device", "_fn", "_inputs", "_label", "_name", "_offset"),  # a task
        *("_is_internal", "_is_users", "_scheduler", "_serial", "_tracer"),
        *("_has_started", "_ready_cell", "_cell", "_unclaim"),  # for a policy
        *("_own_context", "_stand_for"),  # before its submit
        "_condition",  # the standard library's
    }
)
WRITABLE = frozenset({"_serial"})  # a trace's own mark
SCHEDULER_INTERNALS = frozenset(
    {"blas", "blocked", "enqueue", "picker", "joiners", "monitor", "pool", "resume", "waits"}
)
