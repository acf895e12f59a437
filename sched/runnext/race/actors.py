"""Actors and their steps, under names that are the same in every process.

An actor's `identity` is a hash of its ancestry, and a step's `key` a hash of that and its number.
Any schedule can then be written as a list of keys to hold back, which is what a token carries.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary
from zlib import crc32

from runnext.core.lowlevel import OUR_PACKAGES, Frame, line_text

if TYPE_CHECKING:
    from runnext.race.detector.snapshots import Watch

STREAM_AGE = 1 << 60  # and up, so that in the plain schedule a kernel runs as late as it can
_INTERNAL = frozenset({*OUR_PACKAGES, "numpy", *sys.stdlib_module_names}) - {"__main__"}


class Actor:
    """Only the running thread writes its fields.

    `age` is its place in the order of creation, so it is 0 for the submitting code alone.
    """

    def __init__(self, identity: int, age: int, title: str, site: str = "") -> None:
        self.identity = identity
        self.age = age
        self.title = title
        self.site = site  # where it was submitted
        self.is_thread = self.is_finished = False
        self.steps = 0  # offered so far
        self.polls: WeakKeyDictionary[object, int] = (
            WeakKeyDictionary()
        )  # `done()` calls, by subject
        # By identity, how many steps of others precede it through starts and joins. Never changed.
        self.after: Mapping[int, int] = {}
        self._children: Counter[str] = Counter()
        # The detector's fields. `detector/happens_before.py` explains clocks and segments.
        self.clock = 0  # the segments that happened before now
        self.segment = 0  # the present one, once it has touched memory
        self.watches: dict[object, Watch] = {}

    def child_identity(self, kind: str) -> int:
        """Counted by kind, so that a token survives the addition of other tasks."""
        self._children[kind] += 1
        return digest(f"{self.identity}/{kind}/{self._children[kind]}")

    def come_after(self, other: "Actor") -> None:
        steps = {**other.after, other.identity: other.steps}
        later = {who: count for who, count in steps.items() if count > self.after.get(who, 0)}
        self.after = {**self.after, **later}

    def __str__(self) -> str:
        return f"{self.title} ({self.site})" if self.site else self.title


# An object's number in the run, a field of it or "" for its contents, and whether it may change.
Touch: TypeAlias = tuple[int, str, bool]


@dataclass(slots=True)
class Step:
    key: int
    actor: Actor
    number: int  # among its actor's
    after: Mapping[int, int]
    # For one that begins at a switch point in the user's code:
    line: tuple[CodeType, int] | None = None
    site: int = -1  # names that point in a token
    touches: Sequence[Touch] = ()
    locks: frozenset[int] = frozenset()  # the numbers of those that its actor holds

    def follows(self, other: "Step") -> bool:
        """Whether it does in every schedule, as far as starts and joins tell."""
        return other.number <= self.after.get(other.actor.identity, 0)


def next_step(actor: Actor) -> Step:
    actor.steps += 1
    return Step(digest(f"{actor.identity}#{actor.steps}"), actor, actor.steps, actor.after)


def digest(text: str) -> int:
    """Tokens hold these, so it can never change."""
    return crc32(text.encode("utf-8", "surrogatepass"))


def user_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, at or above a frame of the calling thread."""
    while frame is not None and _package(frame) in _INTERNAL:
        frame = frame.f_back
    return "" if frame is None else line_text(frame.f_code.co_filename, frame.f_lineno)


def user_line_in(stack: list[Frame]) -> str:
    """Like `user_line`, for a stack of any thread. A frozen module's package may be unknown."""
    for frame in reversed(stack):
        if frame.package not in _INTERNAL and not frame.file.startswith("<frozen "):
            return line_text(frame.file, frame.line)
    return ""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
