"""Builds a timeline of spans from a recording's events, in one pass.

Each span also learns how early it could have begun with unlimited workers, which gives the critical
path. A span follows its submitter, its inputs and whatever its thread waited for. A thread that
waited for something unknown follows all that had ended by then, since otherwise a loop of such
waits would seem to be parallel.

Any event may lack its counterpart: a trace can begin and end in mid-run, its oldest events
are dropped, and Ctrl-C can come between two. `log.py` says what each kind of event means.
"""

from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from operator import attrgetter, itemgetter
from types import CodeType

from runnext.core.lowlevel import Share, SourceLine, TimedNode
from runnext.tracing import log
from runnext.tracing.log import LogSnapshot
from runnext.tracing.timeline import (
    OWN_CODE,
    Activity,
    Fallback,
    GraphCall,
    PathPoint,
    Span,
    Steal,
    Timeline,
    Track,
)

_ORIGIN = PathPoint(0.0, None)
_OUTSIDE = "(outside the executor)"
_earliest = itemgetter(0)

Serials = Sequence[Hashable]


@dataclass(slots=True)
class _Work:
    """An unfinished task, op or transfer, or the own code at the bottom of a thread's stack."""

    point: PathPoint = _ORIGIN  # where its last span ended, or before it starts, its submit
    inputs: list[Hashable] = field(default_factory=list)
    activity: Activity | None = None
    serial: Hashable = None  # None for an op and for own code
    is_detached: bool = False  # it follows its inputs alone, and not its submitter


@dataclass(slots=True)
class _Thread:
    """The state of one thread, as of the event that is being read."""

    own_track: Track
    point: PathPoint  # where its last span ended
    seen: float  # the time of its last event
    worker: Track | None = None  # that it holds
    runs_tasks: bool = False  # it belongs to an executor
    stack: list[_Work] = field(default_factory=list)  # the innermost is the one that runs
    span: Span | None = None  # the open one
    awaited: Serials | None = None  # while it waits
    # These two gather a native job's NODE events, until its JOB event.
    node_ends: dict[int, PathPoint] = field(default_factory=dict)
    kernels: list[TimedNode] = field(default_factory=list)


def build_timeline(recording: LogSnapshot) -> Timeline:
    return _Builder(recording).run()


class _Builder:
    def __init__(self, recording: LogSnapshot) -> None:
        self._recording = recording
        widest = max(map(len, recording.executors), default=0)
        seconds = recording.ended - recording.began
        self._timeline = Timeline(seconds, recording.is_complete, recording.cores, widest)
        self._workers: dict[int | None, Track] = {
            serial: Track("worker", f"executor {number}, " * (number > 1) + f"worker {index}")
            for number, serials in enumerate(recording.executors, 1)
            for index, serial in enumerate(serials)
        }
        self._streams: dict[str, Track] = {}
        self._threads: dict[int, _Thread] = {}
        # These four go by serial number.
        self._pending: dict[Hashable, _Work] = {}  # tasks that are submitted or parked
        self._issued: dict[Hashable, tuple[_Work, Track, float]] = {}  # on a device's stream
        self._running: dict[Hashable, _Thread] = {}
        self._ends: dict[Hashable, PathPoint] = {}
        self._stretches: list[tuple[int, Activity, float, float, Sequence[int]]] = []
        self._opener = self._thread(recording.opener, 0.0)

    def run(self) -> Timeline:
        handlers: dict[int, Callable[..., None]] = {
            log.SUBMIT: self._submit,
            log.LINK: self._link,
            log.RECRUIT: self._recruit,
            log.START: self._start,
            log.PARK: self._park,
            log.FINISH: self._finish,
            log.PAUSE: self._pause,
            log.RESUME: self._resume,
            log.ENTER: self._enter,
            log.LEAVE: self._leave,
            log.DESCRIBE: self._describe,
            log.DIVIDE: self._divide,
            log.STEAL: self._steal,
            log.ISSUE: self._issue,
            log.COMPLETE: self._complete,
            log.ARRIVE: self._arrive,
            log.FALLBACK: self._fall_back,
            log.ADOPT: self._adopt,
            log.NODE: self._node,
            log.STRETCH: self._stretch,
            log.JOB: self._end_job,
            log.REPLAY: self._call_graph,
        }
        timeline, began = self._timeline, self._recording.began
        if timeline.is_complete:  # otherwise the opener may have been in a wait
            self._own_code(self._opener, 0.0)
        # Events are padded to one width, so each handler gets only the fields that it takes.
        counts = {kind: len(signature(fn).parameters) - 2 for kind, fn in handlers.items()}
        for kind, time, ident, *fields in self._recording.events():
            time = max(time - began, 0.0)
            thread = self._threads.get(ident) or self._thread(ident, time)
            handlers[kind](thread, time, *fields[: counts[kind]])
            thread.seen = time
        for serial in [*self._issued]:
            self._complete(self._opener, timeline.seconds, serial)
        for thread in self._threads.values():
            is_known_to_run = thread.runs_tasks or thread is self._opener
            self._close(thread, timeline.seconds if is_known_to_run else thread.seen)
        _assign_tracks([self._helpers_span(*stretch) for stretch in self._stretches])
        others = [*(x.own_track for x in self._threads.values()), *self._streams.values()]
        timeline.tracks = [*self._workers.values(), *(x for x in others if x.spans)]
        return timeline

    def _submit(self, thread: _Thread, time: float, serial: Hashable, inputs: Serials) -> None:
        work = self._pending_work(serial)
        work.inputs += inputs
        if not work.is_detached:
            work.point = self._now(thread, time)

    def _link(
        self, thread: _Thread, time: float, serial: Hashable, inputs: Serials, is_detached: bool
    ) -> None:
        work = self._pending_work(serial)
        work.inputs += inputs
        work.is_detached = is_detached

    def _arrive(self, thread: _Thread, time: float, serial: Hashable) -> None:
        """A future is set from outside. If the setter is not traced, it follows all that ended."""
        if thread.span is not None:
            self._ends[serial] = thread.span.point_at(time)
            return
        last = self._timeline.last
        since = 0.0 if last.span is None else last.span.end
        unseen = Span(Activity(_OUTSIDE), thread.own_track, since, since, last)
        self._ends[serial] = self._end_span(unseen, time)

    def _recruit(self, thread: _Thread, time: float, serial: Hashable) -> None:
        if thread.stack:
            self._pending_work(serial).activity = thread.stack[-1].activity

    def _start(
        self,
        thread: _Thread,
        time: float,
        serial: Hashable,
        worker: int | None,
        name: str,
        code: CodeType | SourceLine | None,
        offset: int,
    ) -> None:
        if (
            not thread.runs_tasks and thread is not self._opener
        ):  # it was in a task before the trace
            self._close(thread, thread.seen)
            thread.stack.clear()
        self._close(thread, time)
        work = self._pending_work(serial)
        del self._pending[serial]
        work.activity = work.activity or Activity(name, log.place_of(code, offset))
        thread.runs_tasks, thread.worker = True, self._workers.get(worker)
        thread.stack.append(work)
        # A future is done a moment before its end is logged.
        unlogged = [self._running[x].span for x in work.inputs if x in self._running]
        ends = [span.point_at(time) for span in unlogged if span is not None]
        self._running[serial] = thread
        self._open(thread, time, ends + self._ends_of(work.inputs))

    def _adopt(self, thread: _Thread, time: float, serial: Hashable, name: str) -> None:
        now = self._now(thread, time)
        self._close(thread, time)
        work = self._pending.pop(serial, None) or _Work(now, serial=serial)
        work.activity = work.activity or Activity(name)
        thread.stack.append(work)
        self._running[serial] = thread
        self._open(thread, time, self._ends_of(work.inputs))

    def _park(self, thread: _Thread, time: float, serial: Hashable, awaited: Serials) -> None:
        if (work := self._stop(thread, time, serial)) is not None:
            work.inputs, self._pending[serial] = [*awaited], work
            self._open(thread, time)

    def _finish(
        self, thread: _Thread, time: float, serial: Hashable, nbytes: int, failure: str | None
    ) -> None:
        if (work := self._stop(thread, time, serial)) is not None and work.activity is not None:
            work.activity.nbytes += nbytes
            work.activity.failure = work.activity.failure or failure
            self._ends[serial] = work.point
            self._open(thread, time, [work.point])  # the task that ran it inline, if any
        elif (work := self._pending.pop(serial, None)) is not None:
            self._ends[serial] = max([work.point, *self._ends_of(work.inputs)], key=_earliest)

    def _pause(self, thread: _Thread, time: float, awaited: Serials) -> None:
        self._own_code(thread, time)
        self._close(thread, time)
        thread.awaited = awaited

    def _resume(self, thread: _Thread, time: float, worker: int | None) -> None:
        self._own_code(thread, time)
        self._close(thread, time)
        awaited, thread.awaited = thread.awaited, None
        ends = self._ends_of(awaited or ())
        if awaited is not None and not ends and thread.stack:  # it may have needed anything
            thread.stack[-1].point = self._timeline.last
        thread.worker = self._workers.get(worker)
        self._open(thread, time, ends)

    def _enter(
        self, thread: _Thread, time: float, name: str, place: SourceLine | None, estimate: float
    ) -> None:
        point = self._now(thread, time)
        self._close(thread, time)
        thread.stack.append(_Work(point, [], Activity(name, place, estimate=estimate)))
        self._open(thread, time)

    def _leave(self, thread: _Thread, time: float, nbytes: int, shares: Sequence[Share]) -> None:
        work = thread.stack[-1] if thread.stack else None
        if work and work.serial is None and work.activity and not work.activity.is_own_code:
            work.activity.nbytes = nbytes + sum(share.nbytes for share in shares)
            work.activity.shares = shares
            self._close(thread, time)
            thread.stack.pop()
            if thread.stack:
                thread.stack[-1].point = work.point
            self._open(thread, time)

    def _describe(
        self, thread: _Thread, time: float, place: SourceLine, nbytes: int, estimate: float
    ) -> None:
        if thread.span is not None and not thread.span.activity.is_own_code:
            thread.span.activity.place, thread.span.activity.nbytes = place, nbytes
            thread.span.activity.estimate = estimate

    def _divide(self, thread: _Thread, time: float, seconds: float, pieces: int) -> None:
        if thread.span is not None and pieces:
            thread.span.divisible += seconds * (1 - 1 / pieces)

    def _node(
        self,
        thread: _Thread,
        time: float,
        number: int,
        seconds: float,
        tiles: int,
        after: Sequence[int],
        shares: Sequence[Share],
    ) -> None:
        if (span := thread.span) is not None:
            ends = thread.node_ends
            point = max([span.after, *(ends[x] for x in after if x in ends)], key=_earliest)
            activity = Activity(span.activity.name, shares=shares)
            node = Span(activity, span.track, 0.0, seconds, point, seconds * (1 - 1 / tiles))
            self._timeline.nodes.append(node)
            thread.kernels.append(TimedNode(seconds, tiles, (*after,), shares))
            ends[number] = node.point_at(seconds)

    def _stretch(
        self,
        thread: _Thread,
        time: float,
        helper: int,
        start: float,
        end: float,
        workers: Sequence[int],
    ) -> None:
        """Tiles that ran before this span belong to an earlier wait, which Ctrl-C ended."""
        began = self._recording.began
        if (span := thread.span) is not None and end - began > span.start:
            start = max(start - began, span.start)
            self._stretches.append((helper, span.activity, start, end - began, workers))

    def _end_job(self, thread: _Thread, time: float, seconds: float, own_seconds: float) -> None:
        ends, thread.node_ends = thread.node_ends, {}
        kernels, thread.kernels = thread.kernels, []
        if (span := thread.span) is not None:
            span.kernels = [*span.kernels, *kernels]
            span.after = max([span.after, *ends.values()], key=_earliest)
            seconds = min(seconds, time - span.start - span.in_jobs)
            span.in_jobs += seconds
            span.idle += max(seconds - own_seconds, 0.0)

    def _helpers_span(
        self, ident: int, activity: Activity, start: float, end: float, workers: Sequence[int]
    ) -> tuple[Span, list[Track]]:
        thread = self._threads.get(ident) or self._thread(ident, start)
        span = Span(activity, thread.own_track, start, end, _ORIGIN, in_jobs=end - start)
        return span, [self._workers[serial] for serial in workers]

    def _steal(self, thread: _Thread, time: float, thief: int, victim: int, tasks: int) -> None:
        track = self._workers.get(thief, thread.own_track)
        self._timeline.steals.append(Steal(time, track, self._workers[victim], tasks))

    def _fall_back(
        self, thread: _Thread, time: float, name: str, place: SourceLine | None, nbytes: int
    ) -> None:
        self._timeline.fallbacks.append(Fallback(time, name, place, nbytes))

    def _call_graph(
        self, thread: _Thread, time: float, name: str, place: SourceLine | None
    ) -> None:
        self._timeline.replays.append(GraphCall(time, name, place))

    def _issue(
        self,
        thread: _Thread,
        time: float,
        serial: Hashable,
        inputs: Serials,
        stream: str,
        op: tuple[str, SourceLine | None],
        nbytes: int,
    ) -> None:
        track = self._streams.setdefault(stream, Track("stream", stream))
        work = _Work(self._now(thread, time), [*inputs], Activity(*op, nbytes))
        self._issued[serial] = work, track, time

    def _complete(self, thread: _Thread, time: float, serial: Hashable) -> None:
        """Ends work on a stream. Its inputs end first, since their streams may report later."""
        chain = [serial] * (serial in self._issued)
        while chain:
            work, track, issued = self._issued[chain[-1]]
            if unended := [x for x in work.inputs if x in self._issued]:
                chain.append(unended[0])
                continue
            assert work.activity is not None
            ends = self._ends_of(work.inputs)
            earlier = [*ends, *(span.point_at(span.end) for span in track.spans[-1:])]
            start = max([issued, *(x.span.end for x in earlier if x.span is not None)])
            after = max([work.point, *earlier], key=_earliest)
            span = self._add_span(work.activity, track, start, after, ends)
            del self._issued[chain[-1]]
            self._ends[chain.pop()] = self._end_span(span, time)

    def _thread(self, ident: int, time: float) -> _Thread:
        name = self._recording.thread_names.get(ident, f"thread {len(self._threads)}")
        thread = self._threads[ident] = _Thread(Track("thread", name), self._timeline.last, time)
        return thread

    def _pending_work(self, serial: Hashable) -> _Work:
        return self._pending.get(serial) or self._pending.setdefault(serial, _Work(serial=serial))

    def _ends_of(self, serials: Serials) -> list[PathPoint]:
        return [self._ends[serial] for serial in dict.fromkeys(serials) if serial in self._ends]

    def _own_code(self, thread: _Thread, time: float) -> None:
        """A thread outside the executor counts as busy whenever it does not wait for runnext."""
        if not thread.stack and not thread.runs_tasks:
            thread.stack.append(_Work(thread.point, [], Activity(OWN_CODE, is_own_code=True)))
            self._open(thread, time)

    def _now(self, thread: _Thread, time: float) -> PathPoint:
        self._own_code(thread, time)
        return thread.point if thread.span is None else thread.span.point_at(time)

    def _stop(self, thread: _Thread, time: float, serial: Hashable) -> _Work | None:
        """Take a task off the thread's stack, with all that runs inside it."""
        for depth in reversed(range(len(thread.stack))):
            if (work := thread.stack[depth]).serial == serial:
                self._close(thread, time)
                del thread.stack[depth:]
                self._running.pop(serial, None)
                return work
        return None

    def _open(self, thread: _Thread, time: float, ends: Sequence[PathPoint] = ()) -> None:
        """Begin a span for the thread's innermost work, which follows these ends."""
        if thread.stack and (activity := (work := thread.stack[-1]).activity) is not None:
            track = None if activity.is_own_code else thread.worker
            after = max([work.point, *ends], key=_earliest)
            thread.span = self._add_span(activity, track or thread.own_track, time, after, ends)

    def _close(self, thread: _Thread, time: float) -> None:
        if thread.span is not None:
            thread.point = thread.stack[-1].point = self._end_span(thread.span, time)
            thread.span = None

    def _add_span(
        self,
        activity: Activity,
        track: Track,
        start: float,
        after: PathPoint,
        ends: Iterable[PathPoint],
    ) -> Span:
        span = Span(activity, track, start, start, after)
        track.spans.append(span)
        sources = [end.span for end in ends if end.span is not None]
        self._timeline.arrows += [(x, span) for x in sources if x.activity.name is not _OUTSIDE]
        return span

    def _end_span(self, span: Span, time: float) -> PathPoint:
        span.end = max(time, span.start)
        point = span.point_at(span.end)
        self._timeline.last = max(self._timeline.last, point, key=_earliest)
        return point


def _assign_tracks(stretches: Iterable[tuple[Span, Sequence[Track]]]) -> None:
    """A thread that helps with a native job replaces an idle worker, so it gets that one's track.

    Each span comes with its executor's workers, and stays on its thread's track if all are busy.
    """
    last_used: dict[Track, Track] = {}  # by each thread's own track
    for span, workers in sorted(stretches, key=lambda stretch: stretch[0].start):
        own = span.track
        usual = [last_used[own]] if last_used.get(own) in workers else []
        for track in (*usual, *workers, own):
            at = bisect(track.spans, span.start, key=attrgetter("start"))
            neighbours = track.spans[max(at - 1, 0) : at + 1]
            if all(x.end <= span.start or span.end <= x.start for x in neighbours):
                last_used[own] = span.track = track
                track.spans.insert(at, span)
                break
