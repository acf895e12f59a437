"""A program on the CPU, as the nodes of a job: on the native engine, or else in NumPy's calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext.backends import native, reference
from runnext.graph.fuse import Kernel
from runnext.graph.ir import SCALAR_POWER, LibraryCall, Map, Node, Reduce, Scalar, View
from runnext.graph.memory_plan import dependencies
from runnext.graph.program import Program
from runnext.memory.layout import Array, axis_order
from runnext.ops.float_errors import ALL_FLAGS, OVERFLOW, ErrorLog

# A few tiles of doubles stay in cache, and each call is long beside a handover of the GIL.
REFERENCE_TILE = 1 << 16
_LARGEST_HALF = float(np.finfo(np.float16).max)


class Schedule(NamedTuple):
    """The nodes of a job. Each list has an entry for every node."""

    kernels: list[int]  # the one that it belongs to
    in_python: list[Kernel | None]  # None for the next native stage
    tiles: list[int]
    after: list[tuple[int, ...]]


class Compiled:
    """A program, compiled for the CPU. Any number of threads and runs may share it.

    If `scalars` are given, every run has those.
    Routines that may fail are used only if the caller `reads_failures` after each run.
    """

    def __init__(
        self,
        program: Program,
        is_native: bool,
        scalars: Sequence[Any] | None = None,
        *,
        reads_failures: bool = False,
    ) -> None:
        self.program = program
        self._reads_failures = reads_failures
        self._fallible: dict[int, native.NativeRoutine] = {}  # by the number of the op
        self.kernels: list[Kernel] = []  # each node's `origin` is now its place in `_sources`
        # Of floating-point flags: an op's number, NumPy's name for the step, and which count.
        self._sources: list[tuple[int, str, int]] = []
        self.natives = [self._compile(kernel, is_native) for kernel in program.kernels]
        own = [x for x in self.natives if x]
        self.native = native.NativeProgram(own, scalars) if is_native else None
        self.needs_one_blas_thread = any(
            code and x.library_call and x.library_call.routine.needs_one_blas_thread  # type: ignore[union-attr]
            for x, code in zip(self.kernels, self.natives, strict=True)
        )
        # A block, an offset into it, and what must divide their sum. Scratch itself is aligned.
        self._alignments = {
            (block if block < program.given else 0, at % size, size, block < program.given)
            for kernel, code in zip(self.kernels, self.natives, strict=True)
            for buffer, layout in ({*kernel.loads, *kernel.stores} if code else ())
            for block, size in [(program.blocks[buffer], layout.dtype.alignment)]
            for at in (layout.offset, *[layout.offset + step for step in layout.strides])
            if block < program.given or at % size
        }
        self._narrowed = [  # those that may overflow their dtype
            (x, node.origin)
            for kernel in program.kernels
            for node in kernel.nodes
            for x in node.inputs
            if isinstance(x, Scalar) and x.dtype.char in "efF"
        ]

    @cached_property
    def schedule(self) -> Schedule:
        return self._schedule(self.natives)

    @cached_property
    def schedule_in_numpy(self) -> Schedule:
        return self._schedule([None] * len(self.kernels))

    def can_bind(self, addresses: Sequence[int]) -> bool:
        """Whether every operand is aligned at these addresses, as inner loops assume."""
        for block, at, size, is_given in self._alignments:
            if (addresses[block] * is_given + at) % size:
                return False
        return True

    def origins(self, kernel: int) -> set[int]:
        own = self.program.kernels[kernel]
        return {own.library_call.origin} if own.library_call else {x.origin for x in own.nodes}

    def named(self, errors: Iterable[tuple[int, int]]) -> Iterator[tuple[int, str, int]]:
        """For each place and its flags: an op's number, NumPy's name for it, and the flags."""
        for place, flags in sorted(errors):
            origin, name, reported = self._sources[place]
            if flags & reported:
                yield origin, name, flags & reported

    def failures(self, errors: Iterable[tuple[int, int]]) -> dict[int, Exception]:
        """The errors of the routines that have failed, by the numbers of their ops."""
        flags = dict(errors)
        found = {origin: x.failure(flags) for origin, x in self._fallible.items()} if flags else {}
        return {origin: error for origin, error in found.items() if error is not None}

    def overflows(self, scalars: Sequence[Any]) -> list[tuple[int, str, int]]:
        """An overflow, in the form of `named`, for each scalar that does not fit its dtype."""
        narrowed = self._narrowed
        return [
            (at, "cast", OVERFLOW) for x, at in narrowed if _overflows(scalars[x.slot], x.dtype)
        ]

    def _compile(self, kernel: Kernel, is_native: bool) -> native.Code | None:
        first, call, blocks = len(self._sources), kernel.library_call, self.program.blocks
        numbered = [x._replace(origin=at) for at, x in enumerate(kernel.nodes, first)]
        self.kernels.append(kernel._replace(nodes=tuple(numbered)))
        self._sources += [(x.origin, _name_in_warnings(x), ALL_FLAGS) for x in kernel.nodes]
        if call is None:
            return native.NativeKernel(self.kernels[-1], blocks) if is_native else None
        if not (is_native and call.routine and native.can_run(call.routine)):
            return None
        if call.routine.fail is None:
            self._sources += [(call.origin, x.name, x.reported) for x in call.routine.loops]
            return native.NativeRoutine(call, blocks, first)
        if not self._reads_failures:
            return None
        code = self._fallible[call.origin] = native.NativeRoutine(call, blocks, first)
        self._sources += [(call.origin, "", 0)] * len(code.origins)
        return code

    def _schedule(self, natives: Sequence[native.Code | None]) -> Schedule:
        made = Schedule([], [], [], [])
        ends: list[int] = []  # each kernel's last node
        earlier = dependencies(self.kernels, self.program.blocks)
        for number, (kernel, code) in enumerate(zip(self.kernels, natives, strict=True)):
            after = tuple([ends[x] for x in earlier[number]])
            for tiles in [x for _, x in code.stages] if code else [_tiles_in_numpy(kernel)]:
                made.kernels.append(number)
                made.in_python.append(None if code else kernel)
                made.tiles.append(tiles)
                made.after.append(after)
                after = (len(made.after) - 1,)
            ends += after
        return made


class HostRun:
    """One run of a program. `blocks` are dense arrays, in the program's order."""

    def __init__(
        self,
        program: Program | Compiled,
        blocks: Sequence[Array],
        scalars: Sequence[Any],
        addresses: Sequence[int] | None = None,
    ) -> None:
        is_native = native.is_available()
        self.compiled = (
            program if isinstance(program, Compiled) else compile_program(program, is_native)
        )
        self._blocks = blocks
        self._scalars = scalars
        self._bound: native.Bound | None = None
        self._flags: list[tuple[int, int]] = []  # from NumPy's calls; any thread appends
        if (code := self.compiled.native) is not None:
            addresses = addresses or native.kernels.addresses_of(*blocks)
            if self.compiled.can_bind(addresses):
                self._bound = code.bind(addresses, scalars)
        self.schedule = self.compiled.schedule if self._bound else self.compiled.schedule_in_numpy

    def array(self, view: View) -> Array:
        return view.layout.view(self._blocks[self.compiled.program.blocks[view.buffer]])

    def value(self, view: View) -> Any:
        return view.layout.value(self._blocks[self.compiled.program.blocks[view.buffer]])

    def nodes(self, call: Callable[[LibraryCall], None]) -> list[tuple[Any, int, tuple[int, ...]]]:
        """`call` runs a library call. It is called once for each of that one's tiles."""
        stages, (_, in_python, tiles, after) = self._bound and self._bound.stages, self.schedule
        natives = iter(stages or ())
        works = [
            next(natives) if kernel is None else self._in_python(kernel, count, call)
            for kernel, count in zip(in_python, tiles, strict=True)
        ]
        return [*zip(works, tiles, after, strict=True)]

    def errors(self) -> Iterator[tuple[int, str, int]]:
        """Once it has run: an op's number, NumPy's name for the step, and floating-point flags."""
        return self.compiled.named(self._flags + (self._bound.errors() if self._bound else []))

    def failures(self) -> dict[int, Exception]:
        """Once it has run: those of its routines, by the numbers of their ops."""
        return self.compiled.failures(self._bound.errors() if self._bound else ())

    def _in_python(
        self, kernel: Kernel, tiles: int, call: Callable[[LibraryCall], None]
    ) -> Callable[[int], None]:
        if kernel.library_call is not None:
            return partial(_call, call, kernel.library_call)
        arrays = [*map(self.array, (*kernel.loads, *kernel.stores))]
        axis = _slowest_axis(kernel) if tiles > 1 else 0
        rows = -(-kernel.shape[axis] // tiles) if tiles > 1 else 0
        # After Ctrl-C a tile is run again, and must not read what it has stored.
        unstored: dict[int, list[Array]] = {}

        def run_tile(tile: int) -> None:
            index = (*[slice(None)] * axis, slice(tile * rows, (tile + 1) * rows))
            parts = [array[index] for array in arrays] if rows else arrays
            if tile not in unstored:
                unstored[tile] = self._compute(kernel, parts)
            if values := unstored[tile]:
                reference.store(parts[len(kernel.loads) :], values)
                unstored[tile] = []

        return run_tile

    def _compute(self, kernel: Kernel, arrays: Sequence[Array]) -> list[Array]:
        log = ErrorLog()

        def note(node: Node) -> None:
            if log:
                self._flags += [(node.origin, bit) for bit, _ in log.take()]

        with np.errstate(all="log", call=log):
            return reference.compute(kernel, self._scalars, arrays, note)


compile_program = lru_cache(maxsize=256)(Compiled)


def _tiles_in_numpy(kernel: Kernel) -> int:
    """Elementwise work is cut along its slowest axis."""
    if kernel.library_call is not None:
        return kernel.library_call.tiles
    if prod(kernel.shape) <= REFERENCE_TILE or any(type(x) is not Map for x in kernel.nodes):
        return 1
    length = kernel.shape[_slowest_axis(kernel)]
    return -(-length // max(1, REFERENCE_TILE * length // prod(kernel.shape)))


def _slowest_axis(kernel: Kernel) -> int:
    return axis_order(kernel.nodes[-1].output.layout.strides)[0]


def _call(call: Callable[[LibraryCall], None], node: LibraryCall, tile: int) -> None:
    call(node)


def _overflows(value: Any, dtype: np.dtype[Any]) -> bool:
    if isinstance(value, np.generic):
        return False
    if isinstance(value, complex):
        return any(_overflows(x, np.finfo(dtype).dtype) for x in (value.real, value.imag))
    if not abs(value) > _LARGEST_HALF:
        return False
    with np.errstate(all="ignore"):
        return bool(np.isinf(dtype.type(value)) and np.isfinite(complex(value)))


def _name_in_warnings(node: Node) -> str:
    if isinstance(node, Reduce):
        return "reduce"
    if type(node) is Map and node.function is SCALAR_POWER:
        return SCALAR_POWER.name
    return node.function.ufunc.__name__ if type(node) is Map and node.function.ufunc else "cast"
