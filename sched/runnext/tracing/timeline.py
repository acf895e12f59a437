"""A timeline: what ran on each worker, thread and stream, and when.

Spans on a track never nest. A task may resume on another worker, so it has a span for each period
in which it ran, and every moment of a track belongs to at most one task or op.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runnext.core.lowlevel import Share, SourceLine, TimedNode

OWN_CODE = "(own code)"


@dataclass(slots=True, eq=False)
class Track:
    """One row of the timeline."""

    kind: Literal["worker", "thread", "stream"]
    name: str
    spans: "list[Span]" = field(default_factory=list)  # in order, and none overlaps another


@dataclass(slots=True, eq=False)
class Activity:
    """One task, op, graph of fused ops or transfer; or a thread's own code between those."""

    name: str
    place: SourceLine | None = None
    nbytes: int = 0
    shares: Sequence[Share] = ()  # the ops of a graph
    failure: str | None = None
    is_own_code: bool = False
    estimate: float = 0.0  # the seconds of a lone op, by the op table

    def split(self, seconds: float) -> list[Share]:
        """Divide these seconds among a graph's ops, in proportion to their kernels' times."""
        if not (in_kernels := sum(share.seconds for share in self.shares)):
            return [Share(self.name, self.place or ("", 0), seconds, self.nbytes, 1, self.estimate)]
        return [x._replace(seconds=seconds * x.seconds / in_kernels) for x in self.shares]


class PathPoint(NamedTuple):
    """A moment in a span, and how early it could have come with unlimited workers."""

    earliest: float
    span: "Span | None"


@dataclass(slots=True, eq=False)
class Span:
    """A period in which an activity ran on one track without a break."""

    activity: Activity
    track: Track
    start: float
    end: float
    after: PathPoint  # the latest of what it had to follow
    divisible: float = 0.0  # the seconds that more workers could have saved
    in_jobs: float = 0.0  # the seconds in native jobs, which the timeline's `nodes` account for
    idle: float = 0.0  # those of them in which it only waited for other threads' tiles
    kernels: Sequence[TimedNode] = ()  # of the graph that it ran

    def point_at(self, time: float) -> PathPoint:
        serial = time - self.start - self.divisible - self.in_jobs
        return PathPoint(self.after.earliest + max(serial, 0.0), self)


class Steal(NamedTuple):
    time: float
    thief: Track
    victim: Track
    tasks: int


class Fallback(NamedTuple):
    """An op on a device's tensors that ran on the CPU."""

    time: float
    name: str
    place: SourceLine | None
    nbytes: int  # brought to the host for it


class GraphCall(NamedTuple):
    """The call of a captured graph."""

    time: float
    name: str
    place: SourceLine | None


@dataclass
class Timeline:
    """Times are in seconds from its beginning."""

    seconds: float
    is_complete: bool  # False if the log was full, and dropped its oldest events
    cores: float  # that the process used on average
    workers: int  # of the largest executor
    tracks: list[Track] = field(default_factory=list)
    nodes: list[Span] = field(default_factory=list)  # of jobs, each as if one thread had run it
    arrows: list[tuple[Span, Span]] = field(default_factory=list)
    steals: list[Steal] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    replays: list[GraphCall] = field(default_factory=list)
    last: PathPoint = field(default=PathPoint(0.0, None))  # the end of the critical path
