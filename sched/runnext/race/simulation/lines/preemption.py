"""What a run does at a point in the user's code: it offers a switch, and makes a loop give way."""

import sys
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from runnext.race.actors import Actor, Touch
from runnext.race.platform import Aborted, ManagedThread, calling
from runnext.race.simulation.code_origin import Origin, origin_of
from runnext.race.simulation.lines.points import LoopKind, Point
from runnext.race.simulation.lines.touches import Objects

if TYPE_CHECKING:
    from runnext.race.simulation.schedule import Simulation

ALL_VISITS = 16  # of one actor to one place; after these, only a power of two is a switch point
_LONGEST_TURN = 4096
# For each kind of loop: the rounds after which it gives way, and the virtual seconds of a round.
_PACE = {
    LoopKind.WAITS: (2, 5e-3),
    LoopKind.ASKS: (4, 20e-6),
    LoopKind.WORKS: (16, 2e-6),
    LoopKind.ITERATES: (_LONGEST_TURN, 0.0),
}
_COPIES_LOCALS = sys.version_info < (3, 12)


class Preemption:
    """The running thread writes every field."""

    def __init__(self, simulation: "Simulation") -> None:
        self.objects = Objects()
        self.codes: dict[int, CodeType] = {}  # the user's, that the run has been through
        self.modules: set[str] = set()  # of that code
        self.sampled_lines: set[tuple[str, int]] = (
            set()
        )  # lines that were not always a switch point
        self._world = simulation
        self._switch, self._include = simulation.spec.switching
        self._visits: dict[tuple[Actor, Hashable], int] = {}
        self._rounds: dict[tuple[Actor, Point], tuple[int, int, int]] = {}
        self._latest: tuple[Actor, Point] | None = None  # until it has synchronised

    def on_point(self, frame: FrameType, point: Point) -> None:
        simulation = self._world
        if point.loop is not None:
            managed = calling.managed
            if managed is not None and managed.must_unwind() and _is_interruptible(managed, frame):
                raise Aborted
        if (actor := simulation.running_actor()) is None:
            return
        if id(point.code) not in self.codes:
            if origin_of(frame, self._include) is not Origin.USER or _is_incidental(frame):
                return
            self.codes[id(point.code)] = point.code
            self.modules.add(str(frame.f_globals.get("__name__")))
        if point.loop is not None:
            self._go_round(actor, frame, point, point.loop)
        elif self._switch == "lines" and self._is_due(actor, point, frame):
            touches = self.objects.touched(frame, point.paths)
            try:
                simulation.preempt(actor, (point.code, point.line), point.site, touches)
            finally:
                if _COPIES_LOCALS:  # or the tracer writes old values back into shared cells
                    frame.f_locals  # noqa: B018
            self._latest = actor, point
        else:
            self._latest = None

    def before_sync(self, actor: Actor, frame: FrameType, subject: object) -> None:
        """A switch point, unless the line that synchronises has only just had one."""
        touches: list[Touch] = [] if subject is None else [(self.objects.number(subject), "", True)]
        code, (latest, self._latest) = frame.f_code, (self._latest, None)
        if latest and (latest[0], latest[1].code, latest[1].line) == (actor, code, frame.f_lineno):
            step = self._world.trace[-1]
            step.touches = [*step.touches, *touches]
        elif self._is_due(actor, (id(code), frame.f_lasti, subject is None), frame):
            site = (code.co_firstlineno * 31 + frame.f_lasti) % (1 << 14)
            self._world.preempt(actor, (code, frame.f_lineno), site, touches)

    def after_sync(self, actor: Actor, frame: FrameType) -> None:
        if self._switch == "sync":  # or else the next line has a point
            self.before_sync(actor, frame, None)

    def visit(self, actor: Actor, place: Hashable) -> int:
        visits = self._visits[actor, place] = self._visits.get((actor, place), 0) + 1
        return visits

    def may_switch(self, frame: FrameType) -> bool:
        return _is_interruptible(self._world.running, frame)

    def _is_due(self, actor: Actor, place: Hashable, frame: FrameType) -> bool:
        if not self.may_switch(frame):
            return False
        visits = self.visit(actor, place)
        if visits == ALL_VISITS + 1:
            self.sampled_lines.add((frame.f_code.co_filename, frame.f_lineno))
        return visits <= ALL_VISITS or not visits & (visits - 1)

    def _go_round(self, actor: Actor, frame: FrameType, point: Point, loop: LoopKind) -> None:
        """A loop that has run alone for a turn may be waiting for someone, who then goes first."""
        simulation, (first_turn, seconds) = self._world, _PACE[loop]
        rounds, turn, switches = self._rounds.get((actor, point), (0, 0, -1))
        if switches != simulation.switches:
            rounds, turn = 0, first_turn
        if (rounds := rounds + 1) >= turn and self.may_switch(frame):
            switches = simulation.switches
            is_waiting = loop in (LoopKind.WAITS, LoopKind.ASKS)
            simulation.give_way(rounds * seconds, is_waiting=is_waiting)
            rounds, is_alone = 0, switches == simulation.switches
            turn = min(2 * turn, _LONGEST_TURN) if is_alone and not is_waiting else first_turn
        self._rounds[actor, point] = rounds, turn, simulation.switches


def _is_incidental(frame: FrameType | None) -> bool:
    """An import or a finalizer happens in some runs only, and so must take no step."""
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__del__" or code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def _is_interruptible(managed: ManagedThread, frame: FrameType) -> bool:
    return not (managed.holds_own_lock() or _is_incidental(frame))
