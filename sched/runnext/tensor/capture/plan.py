"""A recording as one program for the CPU, with all that its replays have in common.

Replays may overlap, so each takes a block of temporaries from a small pool. A loop then allocates
only its results.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from runnext.backends import native
from runnext.backends.host import Compiled
from runnext.graph.ir import LibraryCall
from runnext.memory.layout import Array, address
from runnext.ops.special_errors import loud_special_functions
from runnext.tensor.capture.steps import CaptureStep, Recorded
from runnext.tensor.host.time_shares import TimeShares, share_of
from runnext.tensor.issue_info import can_report
from runnext.tensor.lowering.programs import lowered
from runnext_devices.cpu import HOST

_LINE = 64  # bytes; no two blocks share a cache line
_SECONDS_A_THREAD = 1e-3  # of a call to NumPy that has pieces, by the op table
# Beyond the arithmetic itself: for each node of a native kernel, and for a step through Python.
_NODE_SECONDS, _PYTHON_SECONDS = 30e-9, 10e-6
# About what it costs to wake a helper. A plan that would save less runs on one thread.
_WORTH_A_HELPER_SECONDS = 100e-6


class Scratch(NamedTuple):
    """The temporaries of one replay at a time."""

    blocks: list[Array]
    addresses: tuple[int, ...]


class ReplayPlan:
    """Its program runs on these blocks, in order: constants, `inputs`, `results` and scratch."""

    def __init__(self, recorded: Recorded, workers: int) -> None:
        self.steps = steps = recorded.steps
        self.inputs = [*range(len(recorded.parameters)), *recorded.reached]
        self.results = [*{x.view.buffer: None for x in recorded.outputs}]
        made = dict(x for step in steps if not step.call.is_write for x in step.call.outputs)
        self.layouts = [made[x] for x in self.results]
        # Which inputs it writes; and for each output, which result it is a view of.
        self.written = [at for at, x in enumerate(self.inputs) if x in recorded.written]
        self.targets = [*[self.inputs[at] for at in self.written], *self.results]
        places = {buffer: at for at, buffer in enumerate(self.results)}
        self.outputs = [(places[x.view.buffer], x.view.layout) for x in recorded.outputs]
        self.sizes = [recorded.sizes[x] for x in self.results]
        self.constants = [x._storage.replicas[HOST].buffer for x in recorded.constants.values()]
        self._constant_addresses = tuple(map(address, self.constants))
        builder = lowered([x.call for x in steps], recorded.sizes)
        for at, node in enumerate(builder.nodes):
            if type(node) is LibraryCall and not native.can_run(node.routine):
                builder.nodes[at] = node._replace(tiles=_threads_for(steps[node.origin], workers))
        program = builder.finish(
            [*recorded.constants, *self.inputs], self.results, keeps_branches=True
        )
        self.scalars = [*chain(*[x.scalars for x in steps]), *program.constants]
        self.compiled = compiled = Compiled(
            program, native.is_available(), self.scalars, reads_failures=True
        )
        self.overflows = compiled.overflows(self.scalars)
        self.modes = frozenset(y for x in steps for kind, y in x.errstate.items() if kind != "call")
        self.may_fail = any(x.may_fail for x in steps)
        self.calls_scipy = not all(x.call.op.in_numpy for x in steps)
        in_python = [x for x in compiled.schedule.in_python if x is not None]
        calls = [x.library_call for x in in_python if x.library_call]
        # After Ctrl-C a tile is run again, which a write in place or a shared call cannot be.
        self.suits_main_thread = not any(
            x.tiles > 1 or steps[x.origin].call.is_write for x in calls
        )
        seconds = [self._seconds_of(x) for x in range(len(program.kernels))]
        self.seconds = sum(seconds)
        self.is_serial = (
            compiled.native is not None
            and not in_python
            and (
                workers == 1 or self.seconds - self._longest_path(seconds) < _WORTH_A_HELPER_SECONDS
            )
        )
        self._most_spare = workers
        self._spare: list[Scratch] = []  # any thread takes one, or puts one back

    def can_run_under(self, modes: frozenset[str]) -> bool:
        """False if this thread's settings for errors need NumPy's or SciPy's own calls."""
        return can_report(modes) and not (self.calls_scipy and loud_special_functions())

    def addresses(self, own: Sequence[Array], scratch: Scratch) -> tuple[int, ...]:
        """The addresses of all of a run's blocks. `own` are its inputs and its results."""
        return self._constant_addresses + native.kernels.addresses_of(*own) + scratch.addresses

    def take_scratch(self) -> Scratch:
        try:
            return self._spare.pop()
        except IndexError:
            sizes = self.compiled.program.scratch
        *starts, total = accumulate([-(-x // _LINE) * _LINE for x in sizes], initial=0)
        arena = np.empty(total + _LINE, np.uint8)
        arena = arena[-address(arena) % _LINE :]
        blocks = [arena[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return Scratch(blocks, tuple(map(address(arena).__add__, starts)))

    def put_back(self, scratch: Scratch) -> None:
        """Return scratch to the pool, once no thread can be in a tile of the run that had it."""
        if len(self._spare) < self._most_spare:
            self._spare.append(scratch)

    @cached_property
    def time_shares(self) -> TimeShares:
        return TimeShares([share_of(x.call, x.site, x.seconds) for x in self.steps], self.compiled)

    def _seconds_of(self, kernel: int) -> float:
        if (code := self.compiled.natives[kernel]) is not None:
            return code.nanoseconds * 1e-9 + _NODE_SECONDS * len(code.origins)
        return sum(self.steps[x].seconds + _PYTHON_SECONDS for x in self.compiled.origins(kernel))

    def _longest_path(self, seconds: list[float]) -> float:
        """The seconds that a run would take with a thread for every tile."""
        ends: list[float] = []
        for kernel, _, tiles, after in zip(*self.compiled.schedule, strict=True):
            ends.append(max([ends[x] for x in after], default=0.0) + seconds[kernel] / tiles)
        return max(ends, default=0.0)


def _threads_for(step: CaptureStep, workers: int) -> int:
    op = step.call.op
    has_pieces = op.has_pieces or op.name in ("matmul", "dot")
    return max(1, min(workers, int(step.seconds / _SECONDS_A_THREAD))) if has_pieces else 1
