"""The bounded log of events, and what each kind holds.

An event is its kind, its time, its thread's id and the fields below. Tasks go by serial numbers,
and 0 is one that was never seen: a reference would keep results alive, and an address is reused.
Events lie end to end in one deque, padded to one width, since a tuple kept for each would set off
the cycle collector. A *place* is a file and a line. A *job* is a graph on the native engine.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from math import inf
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from runnext.core.lowlevel import SourceLine, line_at

LogEvent: TypeAlias = tuple[Any, ...]

SUBMIT = 0  # serial, the serials of its inputs
LINK = 1  # serial, more inputs, and whether it follows those alone and not its submitter
RECRUIT = 2  # serial of a task that will help with what this thread is doing
START = 3  # serial, worker, name, and the code and offset of its submit
PARK = 4  # serial of an async task, what it awaits
FINISH = 5  # serial, bytes, the name of its error
PAUSE = 6  # what it waits for
RESUME = 7  # worker, or None to go on without one
ENTER = 8  # the name and place of an op, and its seconds by the op table or 0
LEAVE = 9  # bytes, shares
DESCRIBE = 10  # the place and bytes of the running task, and its seconds by the op table
DIVIDE = 11  # seconds just spent on independent pieces, and how many those were
STEAL = 12  # thief, victim, tasks
ISSUE = 13  # serial, inputs, stream, its name and place, bytes
COMPLETE = 14  # serial
ARRIVE = 15  # serial of a future that is none of the executor's tasks
FALLBACK = 16  # the name and place of an op, and the bytes that it brings to the host
ADOPT = 17  # serial and name of a task that its waiter runs
NODE = 18  # a job's node: its number, seconds, tiles, the nodes before it, shares
STRETCH = 19  # a thread that ran that job's tiles, from when, until when, the executor's workers
JOB = 20  # the seconds from that job's first tile to its last, and how many of them this thread ran
REPLAY = 21  # the name of a captured graph, and the place that calls it

WIDTH = 8
_MOST_EVENTS = 1 << 40  # more than any memory holds, and few enough for a deque to count

clock = time.perf_counter  # real time, in race mode too


class LogSnapshot(NamedTuple):
    """A copy of a log, which no longer changes."""

    fields: deque[Any]
    began: float
    ended: float
    is_complete: bool
    cores: float  # that the process used on average
    opener: int  # the thread that began it
    thread_names: dict[int, str]
    executors: list[list[int]]  # the serial numbers of each one's workers

    def events(self) -> Iterator[LogEvent]:
        return zip(*[iter(self.fields)] * WIDTH, strict=True)

    def portable(self) -> "LogSnapshot":
        """A copy that can be pickled: it has a source line in place of each code object."""
        fields: deque[Any] = deque()
        for event in self.events():
            fields += (*event[:-2], place_of(*event[-2:]), 0) if event[0] == START else event
        return self._replace(fields=fields)


class Log:
    """Keeps the latest events. Any thread adds to `executors`, and a whole event to `fields`."""

    def __init__(self, capacity: int) -> None:
        self.fields: deque[Any] = deque(maxlen=min(capacity, _MOST_EVENTS) * WIDTH)
        self.executors: list[list[int]] = []
        self._opener = threading.get_ident()
        self._thread_names = _thread_names()
        self._cpu_began = time.process_time()
        self._began = clock()

    def note(self, kind: int, *fields: Any) -> None:
        self.fields.extend(event(kind, *fields))

    def so_far(self) -> LogSnapshot:
        fields, ended = self.fields.copy(), clock()
        is_complete = len(fields) != fields.maxlen
        return LogSnapshot(
            fields,
            self._began if is_complete else fields[1],
            ended,
            is_complete,
            (time.process_time() - self._cpu_began) / (ended - self._began or inf),
            self._opener,
            self._thread_names | _thread_names(),
            [*self.executors],
        )


def event(kind: int, *fields: Any) -> LogEvent:
    return (kind, clock(), threading.get_ident(), *fields, 0, 0, 0, 0)[:WIDTH]


def place_of(code: CodeType | SourceLine | None, offset: int) -> SourceLine | None:
    return _place_in(code, code.co_filename, offset) if isinstance(code, CodeType) else code


@lru_cache(maxsize=4096)
def _place_in(code: CodeType, file: str, offset: int) -> SourceLine:
    """The file is part of the cache's key, since code objects of different files can be equal."""
    return file, line_at(code, offset) or code.co_firstlineno


def _thread_names() -> dict[int, str]:
    return {thread.ident or 0: thread.name for thread in threading.enumerate()}
