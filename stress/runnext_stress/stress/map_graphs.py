"""Random maps, long enough to be batched, whose calls wait, await and meet each other."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import runnext
from runnext.core.lowlevel import current
from runnext_stress.stress.settings import Fault, Mode, Round
from runnext_stress.stress.task_runs import InjectedError
from runnext_stress.stress.trial import DELAYS, Payload, Status, Trial

_CALLS_PER_WORKER = 20  # with fewer, `map` makes no batch
_BATCH = 4096  # calls, at most
_REACH = 8  # how far apart two calls that meet may be, and so the least `buffersize`
_FAULTS = (Fault.ERRORS, Fault.CANCELLATIONS, Fault.TIMEOUTS, Fault.CLOSES)
_STATUSES = {Fault.ERRORS: Status.FAILED, Fault.TIMEOUTS: Status.TIMED_OUT}

_mark: ContextVar[int | None] = ContextVar("stress_mark", default=None)


@dataclass
class Map:
    length: int
    source: str = "range"
    buffersize: int | None = None
    grouped: bool = False
    waits: dict[int, str] = field(default_factory=dict)  # what those calls wait for
    meetings: list[tuple[int, int]] = field(default_factory=list)  # a sender and a receiver
    # One at most, since the first error of a map hides the rest.
    fault: Fault | None = None
    fault_at: int = 0  # that call, or with `closes` that result


def generate(rng: random.Random, settings: Round) -> Map:
    length = rng.randint(2, min(settings.size // 4, _BATCH) + 2)
    if settings.mode is Mode.THREADS:  # the other modes batch nothing
        length += _CALLS_PER_WORKER * settings.workers
        length += _BATCH * (settings.size >= _BATCH // 4 and rng.random() < 0.05)
    program = Map(length, rng.choice(("range", "range", "list", "pairs", "generator")))
    program.buffersize = rng.randint(_REACH, 4 * _REACH) if rng.random() < 0.1 else None
    program.grouped = rng.random() < 0.5
    for _ in range(rng.randrange(6)):
        program.waits[rng.randrange(length)] = rng.choice(("timer", "task", "await"))
    for start in range(0, length - 1, _REACH):  # so that no call meets twice
        if rng.random() < 2 * _REACH / length:
            sender, receiver = rng.sample(range(start, min(start + _REACH, length)), 2)
            program.meetings.append((sender, receiver))
    if (fault := rng.choice((*_FAULTS, None, None))) in settings.faults:
        program.fault, program.fault_at = fault, rng.randrange(length)
        program.grouped |= fault is Fault.CANCELLATIONS
    return program


class MapTrial(Trial):
    kind = "map"

    def __init__(self, executor: runnext.Executor, program: Map) -> None:
        super().__init__(executor)
        self._program = program
        self._gate = runnext.Channel[None]()  # holds a call until the reader has given up
        self._meetings: dict[int, tuple[runnext.Channel[int], int]] = {}  # with the sender
        for pair in program.meetings:
            self._meetings |= dict.fromkeys(pair, (runnext.Channel[int](), pair[0]))
        self._submitter: Any = None
        self._is_over = False  # the group's block has ended
        self._started: list[int] = []
        self._results: list[int] = []
        self._status: str = Status.DONE

    def play(self) -> None:
        program = self._program
        with self.group(program.grouped) as self._submitter:
            token = _mark.set(-1)
            try:
                self._read()
            except Exception as error:
                self._status = Status.of(error)
            _mark.reset(token)
            self._gate.close()
            for channel, _ in self._meetings.values():
                channel.close()  # a call's partner may have been cancelled
        self._is_over = program.grouped
        raised = [Status.of(error) for error in self.take_group_errors()]
        if raised != [Status.FAILED] * (program.grouped and program.fault is Fault.ERRORS):
            self.problems.append(f"the group raised {raised}")

    def check(self) -> Iterator[str]:
        yield from super().check()
        program, read, runs = self._program, len(self._results), Counter(self._started)
        yield from (f"call {x} ran {count} times" for x, count in runs.items() if count > 1)
        if self._results != [*range(read)]:
            yield "the results are not those of the calls, in order"
        # The numbers of results that may come before each ending.
        at, fault = program.fault_at, program.fault
        due: dict[str, Any] = {Status.DONE: [at + 1 if fault is Fault.CLOSES else program.length]}
        if fault in _STATUSES:
            due = {_STATUSES[fault]: [at] if fault is Fault.ERRORS else range(at + 1)}
        if program.grouped and fault in (Fault.ERRORS, Fault.CANCELLATIONS):
            due[Status.CANCELLED] = range(at + 1 if fault is Fault.ERRORS else program.length)
        if read not in due.get(self._status, ()):
            yield f"it ended with {self._status} after {read} of {program.length} results"

    def _read(self) -> None:
        program = self._program
        numbers, at = range(program.length), program.fault_at
        sources: dict[str, list[Any]] = {
            "range": [numbers],
            "list": [[*numbers]],
            "pairs": [numbers, tuple(numbers)],
            "generator": [(x for x in numbers)],
        }
        timeout = DELAYS[at % len(DELAYS)] if program.fault is Fault.TIMEOUTS else None
        calls = self._submitter.map(
            self._call, *sources[program.source], timeout=timeout, buffersize=program.buffersize
        )
        if program.fault is not None:
            self.events.append(program.fault)
        with closing(calls):
            for payload in calls:
                self._results.append(payload.number)
                if program.fault is Fault.CLOSES and len(self._results) > at:
                    break

    def _call(self, number: int, repeated: int | None = None) -> Any:
        self._started.append(number)
        self.events.append("map_calls")
        if type(getattr(current.runner, "task", None)).__name__ == "Carrier":
            self.events.append("batched_calls")
        if _mark.get() != -1:
            self.problems.append(f"call {number} had no context of its own")
        _mark.set(number)
        if repeated not in (None, number):
            self.problems.append(f"call {number} had the wrong arguments")
        if number in self._meetings:
            self._meet(number, *self._meetings[number])
        if number == self._program.fault_at:
            self._inject(number)
        wait = self._program.waits.get(number)
        if wait == "await":
            return self._await(number)
        if wait is not None:
            future = self.timer(DELAYS[1]) if wait == "timer" else self.executor.submit(int)
            future.result()
        return self._end(number)

    async def _await(self, number: int) -> Payload:
        await self.executor.submit(int)
        return self._end(number)

    def _end(self, number: int) -> Payload:
        if self._is_over:
            self.problems.append(f"call {number} ran after its group had ended")
        return self.payload(number)

    def _meet(self, number: int, channel: runnext.Channel[int], sender: int) -> None:
        """It hangs if a call that blocks strands its neighbour."""
        with suppress(runnext.ChannelClosed):
            if number == sender:
                channel.send(number)
            else:
                channel.receive()

    def _inject(self, number: int) -> None:
        fault = self._program.fault
        if fault is Fault.ERRORS:
            raise InjectedError(number)
        if fault is Fault.CANCELLATIONS:
            self._submitter.cancel()
        elif fault is Fault.TIMEOUTS:
            next(self._gate, None)
