"""Who ran what, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runnext.core.lowlevel import Share, SourceLine, TimedNode

OWN_CODE = "(own code)"


@dataclass(slots=True, eq=False)
class Track:
    kind: Literal["worker", "thread", "stream"]
    name: str
    spans: "list[Span]" = field(default_factory=list)  # in order, and none overlaps another


@dataclass(slots=True, eq=False)
class Activity:
    """One task, op, fused pass or transfer; or a thread's own code between those."""

    name: str
    place: SourceLine | None = None
    nbytes: int = 0
    shares: Sequence[Share] = ()  # the ops of a fused pass
    failure: str | None = None
    is_own_code: bool = False
    estimate: float = 0.0  # the seconds of a lone op, by the op table

    def split(self, seconds: float) -> list[Share]:
        """A fused pass's time goes to its ops, in proportion to that of their kernels."""
        if not (in_kernels := sum(share.seconds for share in self.shares)):
            return [Share(self.name, self.place or ("", 0), seconds, self.nbytes, 1, self.estimate)]
        return [x._replace(seconds=seconds * x.seconds / in_kernels) for x in self.shares]


class Point(NamedTuple):
    """A moment in a span, and how soon it could have come with a worker for everything."""

    soonest: float
    span: "Span | None"


@dataclass(slots=True, eq=False)
class Span:
    """A stretch of an activity, without a break, on one track."""

    activity: Activity
    track: Track
    start: float
    end: float
    after: Point  # the latest of what it had to follow
    divisible: float = 0.0  # the seconds that further workers could have taken off it
    in_jobs: float = 0.0  # the seconds that the timeline's `nodes` stand for
    idle: float = 0.0  # those of them in which it only waited for other threads' tiles
    kernels: Sequence[TimedNode] = ()  # of the graph that it ran

    def point_at(self, time: float) -> Point:
        serial = time - self.start - self.divisible - self.in_jobs
        return Point(self.after.soonest + max(serial, 0.0), self)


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
    is_complete: bool  # or its beginning was dropped
    cores: float
    workers: int
    tracks: list[Track] = field(default_factory=list)
    nodes: list[Span] = field(default_factory=list)  # of jobs, each as if one thread had run it
    arrows: list[tuple[Span, Span]] = field(default_factory=list)
    steals: list[Steal] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    replays: list[GraphCall] = field(default_factory=list)
    last: Point = field(default=Point(0.0, None))  # the end of the critical path
