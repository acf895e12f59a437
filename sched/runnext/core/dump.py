"""Every unfinished task and every thread, as text.

It takes no lock and opens no file, since a signal handler may call it while its own thread holds
anything. So tasks move while it reads: one that is changing hands may be missed.

It reads frames, but no local variable and no error's text, since those can run the user's code.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from types import CodeType
from typing import TYPE_CHECKING, Any

from runnext.core import stacks
from runnext.core.batch import Carrier
from runnext.core.coroutines import Parked
from runnext.core.failure import line_at
from runnext.core.future import DoneLatch
from runnext.core.futures_compat import WaiterLatch
from runnext.core.lock_waits import Blockage, blockage_of
from runnext.core.runner import Runner
from runnext.core.stacks import Frame, Stack
from runnext.core.task import Task
from runnext.core.text import counted, line_text, printable
from runnext.core.waitable import Wait
from runnext_devices.sync.waiting import Latch, sleeping

if TYPE_CHECKING:
    from runnext.core.scheduler import Scheduler

_MAX_NAMES = 4
_STATES = {
    None: "running",
    Blockage.LOCK: "blocked on a lock or a queue that runnext cannot see",
    Blockage.THREAD: "waiting for another thread",
}
_FOR_A_WORKER = "for a worker"


@dataclass
class _Entry:
    """Tasks or threads that have the same submit line, state and stack."""

    names: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


class _Listing:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, str, Stack], _Entry] = {}

    def add(
        self, noun: str, name: str, place: str, state: str, wait: str, stack: Stack, count: int = 1
    ) -> None:
        if (entry := self._entries.get(key := (noun, place, state, stack))) is None:
            entry = self._entries[key] = _Entry()
        entry.names[name] += count
        if wait:
            entry.waits[wait] += count

    def lines(self) -> Iterator[str]:
        for (noun, place, state, stack), entry in self._entries.items():
            total = entry.names.total()
            names = [*map(repr, islice(entry.names, _MAX_NAMES))]
            if len(entry.names) > _MAX_NAMES:
                names.append(f"and {counted(len(entry.names) - _MAX_NAMES, 'other name')}")
            yield f"  {counted(total, noun)} {', '.join(names)}{place}: {state}"
            for wait, count in islice(entry.waits.items(), _MAX_NAMES):
                verb = "waits" if total == 1 else f"{count:,} wait{'s' * (count == 1)}"
                yield f"    {verb} {printable(wait)}"
            if others := sum(islice(entry.waits.values(), _MAX_NAMES, None)):
                yield f"    {others:,} more wait{'s' * (others == 1)} for something else"
            yield from (f"      {line}" for line in stacks.lines_of(stack))


def dump_of(schedulers: "list[Scheduler]", *, shows_internals: bool = False) -> str:
    """`shows_internals` adds runnext's own frames and threads."""
    reader = _Reader(shows_internals)
    lines = [*chain.from_iterable(map(reader.executor, schedulers))]
    return "\n".join([*(lines or ["No task is unfinished."]), *reader.threads()])


class _Reader:
    def __init__(self, shows_internals: bool) -> None:
        self._shows_internals = shows_internals
        self._frames = stacks.frames_by_thread()  # a runner's is taken out as it is listed
        self._thread_names = stacks.thread_names()
        self._latches = {ident: latch for ident, (latch, _) in sleeping().items()}
        # A latch does not know its future, but the future lists it.
        self._awaited: dict[int, list[str]] = {id(latch): [] for latch in self._latches.values()}
        self._place = cache(_place)
        self._listing = _Listing()

    def executor(self, scheduler: "Scheduler") -> list[str]:
        self._listing, pool = _Listing(), scheduler.pool
        listed: set[Task[Any]] = set()
        for runner, ident in {**pool.thread_ids}.items():
            listed.update(self._add_runner(runner, ident))
        held = {task for policy in scheduler.policies for task in policy.held()}
        for task in dict.fromkeys((*scheduler.load.unfinished(), *scheduler.deferred)):
            if task not in listed and not task._done:
                self._add_threadless(task, task in held)
        for batch in [*scheduler.batches]:
            for carrier in [*batch.carriers][:1] if (count := len(batch.unclaimed)) else ():
                name, place = carrier._label(), self._place_of(carrier)
                self._listing.add("call", name, place, "queued by map", _FOR_A_WORKER, (), count)
        lines = [*self._listing.lines(), *_held_errors(scheduler)]
        return [_heading(scheduler), *lines] if lines or self._shows_internals else []

    def threads(self) -> list[str]:
        listing = _Listing()
        for ident, frames in self._frames.items():
            latch = self._latches.get(ident)
            if latch is None and not self._shows_internals and _is_only_ours(frames):
                continue
            if latch is not None:
                state, wait = "waiting", self._wait_of(latch)
            elif any(frame.runs(Latch.block.__code__) for frame in frames):
                state, wait = "waiting in runnext, with a timeout", ""
            else:
                state, wait = _STATES[blockage_of(frames)], ""
            if (stack := self._stack(frames)) or latch is not None:
                name = self._thread_names.get(ident, str(ident))
                listing.add("thread", name, "", state, wait, stack)
        lines = [*listing.lines()]
        return ["Threads that run no task:", *lines] if lines else []

    def _add_runner(self, runner: Runner, ident: int) -> list[Task[Any]]:
        task, wait = runner.task, runner.suspender.wait
        tasks = [*runner.callers] if task is None else [*runner.callers, task]
        if not tasks:
            return []  # a callback or an initializer shows among the threads
        whole = self._frames.pop(ident, [])
        parts = _split_by_task(whole, len(tasks))
        for caller, callee, frames in zip(tasks, tasks[1:], parts, strict=False):
            self._add(caller, "waiting", f"for the task {callee._label()!r}", frames)
        if wait is not None:
            self._add(tasks[-1], *_state_of(wait), parts[-1])
        else:
            self._add(tasks[-1], _STATES[blockage_of(whole, task)], "", parts[-1])
        return tasks

    def _add_threadless(self, task: Task[Any], is_held: bool) -> None:
        if type(fn := task._fn) is Parked:
            self._add(task, *_state_of(fn), stacks.frames_of_coroutine(fn.func))
        elif type(task) is Carrier and not task.has_call():
            pass  # its batch counts the calls
        elif inputs := [source for source in task._inputs if not source._done]:
            wait = Wait((task,), inputs, True, Latch(task._scheduler.platform))
            self._add(task, "not started", wait.label(), [])
        elif hasattr(task, "_event"):
            self._add(task, "running", "for a device", [])
        elif not task._cell:
            if fn is not None or task._is_users():  # otherwise it only stands for held tasks
                self._add(task, "running", "", [])
        else:
            self._add(task, *_state_of_unstarted(task, is_held), [])

    def _add(self, task: Task[Any], state: str, wait: str, frames: list[Frame]) -> None:
        name = task._label()
        for listener in [*task._listeners] if self._awaited else ():
            if (names := self._awaited.get(id(listener))) is not None:
                names.append(name)
        if (device := task._device) is not None:
            state = f"{state}, on {printable(device.name)}"
        self._listing.add("task", name, self._place_of(task), state, wait, self._stack(frames))

    def _place_of(self, task: Task[Any]) -> str:
        return self._place(task._code, task._offset) if hasattr(task, "_offset") else ""

    def _stack(self, frames: list[Frame]) -> Stack:
        if not self._shows_internals:
            frames = stacks.without_internals(frames)
        return stacks.stack_of(frames)

    def _wait_of(self, latch: Latch) -> str:
        if names := self._awaited[id(latch)]:
            others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            return f"for the task {names[0]!r}{others}"
        return "for a future" if isinstance(latch, DoneLatch | WaiterLatch) else latch.describe()


def _heading(scheduler: "Scheduler") -> str:
    pool, name = scheduler.pool, scheduler.settings.thread_name_prefix
    workers = f"{counted(len(pool.workers), 'worker')} ({len(pool.idle):,} idle)"
    threads = f"{counted(len(pool.runners), 'thread')} ({len(pool.parked):,} idle)"
    return f"Executor {name!r}, {workers}, {threads}{', shut down' * scheduler.closed}:"


def _held_errors(scheduler: "Scheduler") -> list[str]:
    """By type alone, since an error's text is its author's code."""
    errors = [error for scope in [*scheduler.scopes] for error in scope.errors()]
    kinds = Counter(printable(type(error).__name__) for error in errors)
    return [f"  {counted(count, 'error')} held by a group: {kind}" for kind, count in kinds.items()]


def _state_of(wait: Wait) -> tuple[str, str]:
    if wait.latch.is_set:
        return "ready to go on", _FOR_A_WORKER
    return "waiting", wait.label()


def _state_of_unstarted(task: Task[Any], is_held: bool) -> tuple[str, str]:
    if is_held:
        return "not started", "for memory, under memory_limit"
    if task._is_ready:
        return "queued", _FOR_A_WORKER
    if task in task._scheduler.deferred:
        return "not started", "until its result is asked for"
    return "not started", "for its turn" + " on the device" * (task._device is not None)


def _is_only_ours(frames: list[Frame]) -> bool:
    """Such as the monitor, while it starts the thread that logs a stall."""
    return all(frame.is_ours() or frame.package == "threading" for frame in frames)


def _split_by_task(frames: list[Frame], count: int) -> list[list[Frame]]:
    """A thread's frames, as those of the tasks that run one inside another."""
    parts: list[list[Frame]] = [[] for _ in range(count)]
    for frame in frames:
        if frame.runs(Runner._execute.__code__):
            parts.append([])
        parts[-1].append(frame)
    return parts[-count:]


def _place(code: CodeType, offset: int) -> str:
    return f", submitted at {line_text(code.co_filename, line_at(code, offset))}"
