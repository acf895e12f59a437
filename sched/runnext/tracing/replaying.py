"""From events to a timeline.

Any event may lack its counterpart: a trace can begin and end in mid-run, its oldest events
are dropped, and Ctrl-C can come between two.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from operator import itemgetter
from types import CodeType

from runnext.core.lowlevel import Share, SourceLine, TimedNode
from runnext.tracing import log
from runnext.tracing.log import Recording
from runnext.tracing.seating import seat_helpers
from runnext.tracing.timeline import (
    OWN_CODE,
    Activity,
    Fallback,
    GraphCall,
    Point,
    Span,
    Steal,
    Timeline,
    Track,
)

_ORIGIN = Point(0.0, None)
_OUTSIDE = "(outside the executor)"
_soonest = itemgetter(0)

Serials = Sequence[Hashable]


@dataclass(slots=True)
class _Job:
    """A task or a stream's work that has not ended, or a level of a thread's stack."""

    point: Point = _ORIGIN  # how far it had come, or its submitter had
    inputs: list[Hashable] = field(default_factory=list)
    activity: Activity | None = None
    serial: Hashable = None  # None for an op and for own code
    is_detached: bool = False


@dataclass(slots=True)
class _Thread:
    own_track: Track
    point: Point  # where its last span ended
    seen: float  # the time of its last event
    worker: Track | None = None
    runs_tasks: bool = False
    stack: list[_Job] = field(default_factory=list)
    span: Span | None = None  # the open one
    awaited: Serials | None = None
    node_ends: dict[int, Point] = field(default_factory=dict)  # of the job that it is reporting
    kernels: list[TimedNode] = field(default_factory=list)  # likewise


def replay(recording: Recording) -> Timeline:
    return _Replay(recording).run()


class _Replay:
    def __init__(self, recording: Recording) -> None:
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
        self._pending: dict[Hashable, _Job] = {}
        self._issued: dict[Hashable, tuple[_Job, Track, float]] = {}
        self._running: dict[Hashable, _Thread] = {}
        self._ends: dict[Hashable, Point] = {}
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
        if timeline.is_complete:  # or it may have been waiting
            self._own_code(self._opener, 0.0)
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
        seat_helpers([self._helpers_span(*stretch) for stretch in self._stretches])
        others = [*(x.own_track for x in self._threads.values()), *self._streams.values()]
        timeline.tracks = [*self._workers.values(), *(x for x in others if x.spans)]
        return timeline

    def _submit(self, thread: _Thread, time: float, serial: Hashable, inputs: Serials) -> None:
        job = self._job(serial)
        job.inputs += inputs
        if not job.is_detached:
            job.point = self._now(thread, time)

    def _link(
        self, thread: _Thread, time: float, serial: Hashable, inputs: Serials, is_detached: bool
    ) -> None:
        job = self._job(serial)
        job.inputs += inputs
        job.is_detached = is_detached

    def _arrive(self, thread: _Thread, time: float, serial: Hashable) -> None:
        """If the trace did not see what set it, that may have needed all that had ended."""
        if thread.span is not None:
            self._ends[serial] = thread.span.point_at(time)
            return
        last = self._timeline.last
        since = 0.0 if last.span is None else last.span.end
        unseen = Span(Activity(_OUTSIDE), thread.own_track, since, since, last)
        self._ends[serial] = self._end_span(unseen, time)

    def _recruit(self, thread: _Thread, time: float, serial: Hashable) -> None:
        if thread.stack:
            self._job(serial).activity = thread.stack[-1].activity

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
        if not thread.runs_tasks and thread is not self._opener:  # in a task from before the trace
            self._close(thread, thread.seen)
            thread.stack.clear()
        self._close(thread, time)
        job = self._job(serial)
        del self._pending[serial]
        job.activity = job.activity or Activity(name, log.place_of(code, offset))
        thread.runs_tasks, thread.worker = True, self._workers.get(worker)
        thread.stack.append(job)
        # A future is done a moment before its end is logged.
        unlogged = [self._running[x].span for x in job.inputs if x in self._running]
        ends = [span.point_at(time) for span in unlogged if span is not None]
        self._running[serial] = thread
        self._open(thread, time, ends + self._ends_of(job.inputs))

    def _adopt(self, thread: _Thread, time: float, serial: Hashable, name: str) -> None:
        now = self._now(thread, time)
        self._close(thread, time)
        job = self._pending.pop(serial, None) or _Job(now, serial=serial)
        job.activity = job.activity or Activity(name)
        thread.stack.append(job)
        self._running[serial] = thread
        self._open(thread, time, self._ends_of(job.inputs))

    def _park(self, thread: _Thread, time: float, serial: Hashable, awaited: Serials) -> None:
        if (job := self._stop(thread, time, serial)) is not None:
            job.inputs, self._pending[serial] = [*awaited], job
            self._open(thread, time)

    def _finish(
        self, thread: _Thread, time: float, serial: Hashable, nbytes: int, failure: str | None
    ) -> None:
        if (job := self._stop(thread, time, serial)) is not None and job.activity is not None:
            job.activity.nbytes += nbytes
            job.activity.failure = job.activity.failure or failure
            self._ends[serial] = job.point
            self._open(thread, time, [job.point])  # the task that ran it inline, if any
        elif (job := self._pending.pop(serial, None)) is not None:
            self._ends[serial] = max([job.point, *self._ends_of(job.inputs)], key=_soonest)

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
        thread.stack.append(_Job(point, [], Activity(name, place, estimate=estimate)))
        self._open(thread, time)

    def _leave(self, thread: _Thread, time: float, nbytes: int, shares: Sequence[Share]) -> None:
        job = thread.stack[-1] if thread.stack else None
        if job and job.serial is None and job.activity and not job.activity.is_own_code:
            job.activity.nbytes = nbytes + sum(share.nbytes for share in shares)
            job.activity.shares = shares
            self._close(thread, time)
            thread.stack.pop()
            if thread.stack:
                thread.stack[-1].point = job.point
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
            point = max([span.after, *(ends[x] for x in after if x in ends)], key=_soonest)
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
        """What came before this span was done for a caller that Ctrl-C took away."""
        began = self._recording.began
        if (span := thread.span) is not None and end - began > span.start:
            start = max(start - began, span.start)
            self._stretches.append((helper, span.activity, start, end - began, workers))

    def _end_job(self, thread: _Thread, time: float, seconds: float, own_seconds: float) -> None:
        ends, thread.node_ends = thread.node_ends, {}
        kernels, thread.kernels = thread.kernels, []
        if (span := thread.span) is not None:
            span.kernels = [*span.kernels, *kernels]
            span.after = max([span.after, *ends.values()], key=_soonest)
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
        robber = self._workers.get(thief, thread.own_track)
        self._timeline.steals.append(Steal(time, robber, self._workers[victim], tasks))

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
        job = _Job(self._now(thread, time), [*inputs], Activity(*op, nbytes))
        self._issued[serial] = job, track, time

    def _complete(self, thread: _Thread, time: float, serial: Hashable) -> None:
        """Its inputs have ended too, though the threads of their streams may not have said so."""
        chain = [serial] * (serial in self._issued)
        while chain:
            job, track, issued = self._issued[chain[-1]]
            if unended := [x for x in job.inputs if x in self._issued]:
                chain.append(unended[0])
                continue
            assert job.activity is not None
            ends = self._ends_of(job.inputs)
            earlier = [*ends, *(span.point_at(span.end) for span in track.spans[-1:])]
            start = max([issued, *(x.span.end for x in earlier if x.span is not None)])
            after = max([job.point, *earlier], key=_soonest)
            span = self._add_span(job.activity, track, start, after, ends)
            del self._issued[chain[-1]]
            self._ends[chain.pop()] = self._end_span(span, time)

    def _thread(self, ident: int, time: float) -> _Thread:
        name = self._recording.thread_names.get(ident, f"thread {len(self._threads)}")
        thread = self._threads[ident] = _Thread(Track("thread", name), self._timeline.last, time)
        return thread

    def _job(self, serial: Hashable) -> _Job:
        return self._pending.get(serial) or self._pending.setdefault(serial, _Job(serial=serial))

    def _ends_of(self, serials: Serials) -> list[Point]:
        return [self._ends[serial] for serial in dict.fromkeys(serials) if serial in self._ends]

    def _own_code(self, thread: _Thread, time: float) -> None:
        """A thread that is not one of ours is taken to be busy whenever it does not wait for us."""
        if not thread.stack and not thread.runs_tasks:
            thread.stack.append(_Job(thread.point, [], Activity(OWN_CODE, is_own_code=True)))
            self._open(thread, time)

    def _now(self, thread: _Thread, time: float) -> Point:
        self._own_code(thread, time)
        return thread.point if thread.span is None else thread.span.point_at(time)

    def _stop(self, thread: _Thread, time: float, serial: Hashable) -> _Job | None:
        for depth in reversed(range(len(thread.stack))):
            if (job := thread.stack[depth]).serial == serial:
                self._close(thread, time)
                del thread.stack[depth:]
                self._running.pop(serial, None)
                return job
        return None

    def _open(self, thread: _Thread, time: float, ends: Sequence[Point] = ()) -> None:
        """Go on with whatever is innermost."""
        if thread.stack and (activity := (job := thread.stack[-1]).activity) is not None:
            track = None if activity.is_own_code else thread.worker
            after = max([job.point, *ends], key=_soonest)
            thread.span = self._add_span(activity, track or thread.own_track, time, after, ends)

    def _close(self, thread: _Thread, time: float) -> None:
        if thread.span is not None:
            thread.point = thread.stack[-1].point = self._end_span(thread.span, time)
            thread.span = None

    def _add_span(
        self, activity: Activity, track: Track, start: float, after: Point, ends: Iterable[Point]
    ) -> Span:
        span = Span(activity, track, start, start, after)
        track.spans.append(span)
        sources = [end.span for end in ends if end.span is not None]
        self._timeline.arrows += [(x, span) for x in sources if x.activity.name is not _OUTSIDE]
        return span

    def _end_span(self, span: Span, time: float) -> Point:
        span.end = max(time, span.start)
        point = span.point_at(span.end)
        self._timeline.last = max(self._timeline.last, point, key=_soonest)
        return point
