"""A program on the CPU, as the nodes of a job: on the native engine, or else in NumPy's calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from runnext.backends import native, reference
from runnext.graph.fuse import Kernel
from runnext.graph.ir import LibraryCall, Map, Node, Reduce, Scalar, View
from runnext.graph.memory_plan import dependencies
from runnext.graph.program import Program
from runnext.memory.layout import Array, axis_order
from runnext.ops.float_errors import OVERFLOW, ErrorLog

# A few tiles of doubles stay in cache, and each call is long beside a handover of the GIL.
REFERENCE_TILE = 1 << 16


class Compiled(NamedTuple):
    kernels: list[Kernel]  # each node's `origin` is now its place in `nodes`
    native: native.NativeProgram | None  # of the kernels that are not library calls
    stages: list[int]  # how many each kernel has there
    origins: list[set[int]]  # of each kernel
    after: list[tuple[int, ...]]
    nodes: list[Node]
    alignments: list[tuple[int, int, int]]  # a block, an offset into it, and what must divide both
    narrowed: list[tuple[Scalar, int]]  # those that may overflow their dtype, with their origins

    def link(self, counts: Sequence[int]) -> list[tuple[int, ...]]:
        """What each node of a job comes after, if the kernels have so many nodes each."""
        earlier: list[tuple[int, ...]] = []
        ends: list[int] = []  # each kernel's last node
        for count, after in zip(counts, self.after, strict=True):
            first = len(earlier)
            earlier.append(tuple([ends[x] for x in after]))
            earlier += [(x,) for x in range(first, first + count - 1)]
            ends.append(len(earlier) - 1)
        return earlier

    def named(self, errors: Iterable[tuple[int, int]]) -> Iterator[tuple[int, str, int]]:
        """For each node's place and flags: its op's number, NumPy's name for it, and the flags."""
        for place, flags in sorted(errors):
            node = self.nodes[place]
            yield node.origin, _name_in_warnings(node), flags


class HostRun:
    """`blocks` are dense arrays, in the program's order."""

    def __init__(self, program: Program, blocks: Sequence[Array], scalars: Sequence[Any]) -> None:
        self.origins: list[set[int]] = []  # of each node of the job
        self.shapes: list[tuple[int, tuple[int, ...]]] = []  # likewise: tiles, and earlier nodes
        self._program = program
        self._compiled = compile_program(program, native.is_available())
        self._blocks = blocks
        self._scalars = scalars
        self._bound: native.Bound | None = None
        self._flags: list[tuple[int, int]] = []  # from NumPy's calls; any thread appends

    def array(self, view: View) -> Array:
        return view.layout.view(self._blocks[self._program.blocks[view.buffer]])

    def value(self, view: View) -> Any:
        return view.layout.value(self._blocks[self._program.blocks[view.buffer]])

    def nodes(self, call: Callable[[LibraryCall], None]) -> list[tuple[Any, int, tuple[int, ...]]]:
        """`call` runs a library call."""
        compiled, natives = self._compiled, iter(self._bind())
        stages: list[tuple[Any, int]] = []
        counts = []
        for kernel, count, origins in zip(
            compiled.kernels, compiled.stages, compiled.origins, strict=True
        ):
            own: list[tuple[Any, int]]
            if (node := kernel.library_call) is not None:
                own = [(partial(_call_once, call, node), 1)]
            else:
                own = [*islice(natives, count)] or [self._in_numpy(kernel)]
            stages += own
            counts.append(len(own))
            self.origins += [origins] * len(own)
        nodes = [(*x, after) for x, after in zip(stages, compiled.link(counts), strict=True)]
        self.shapes = [node[1:] for node in nodes]
        return nodes

    def _bind(self) -> list[tuple[object, int]]:
        """The native stages, or none if NumPy has to run all."""
        if (code := self._compiled.native) is None:
            return []
        addresses = native.kernels.addresses_of(*self._blocks)
        if any((addresses[x] + at) % size for x, at, size in self._compiled.alignments):
            return []
        self._bound = code.bind(addresses, self._scalars)
        return self._bound.stages

    def errors(self) -> Iterator[tuple[int, str, int]]:
        """Once it has run: an op's number, NumPy's name for the step, and floating-point flags."""
        for scalar, origin in self._compiled.narrowed:
            if _overflows(self._scalars[scalar.slot], scalar.dtype):
                yield origin, "cast", OVERFLOW
        yield from self._compiled.named(self._flags + (self._bound.errors() if self._bound else []))

    def _in_numpy(self, kernel: Kernel) -> tuple[Callable[[int], None], int]:
        """Elementwise work is cut into tiles along its slowest axis."""
        arrays = [*map(self.array, (*kernel.loads, *kernel.stores))]
        axis, rows, tiles = 0, 0, 1
        if prod(kernel.shape) > REFERENCE_TILE and all(type(x) is Map for x in kernel.nodes):
            axis = axis_order(kernel.nodes[-1].output.layout.strides)[0]
            rows = max(1, REFERENCE_TILE * kernel.shape[axis] // prod(kernel.shape))
            tiles = -(-kernel.shape[axis] // rows)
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

        return run_tile, tiles

    def _compute(self, kernel: Kernel, arrays: Sequence[Array]) -> list[Array]:
        log = ErrorLog()

        def note(node: Node) -> None:
            if log:
                self._flags += [(node.origin, bit) for bit, _ in log.take()]

        with np.errstate(all="log", call=log):
            return reference.compute(kernel, self._scalars, arrays, note)


@lru_cache(maxsize=256)
def compile_program(program: Program, is_native: bool) -> Compiled:
    nodes: list[Node] = []
    kernels = []
    for kernel in program.kernels:
        numbered = [x._replace(origin=at) for at, x in enumerate(kernel.nodes, len(nodes))]
        kernels.append(kernel._replace(nodes=tuple(numbered)))
        nodes += kernel.nodes
    natives = [
        native.NativeKernel(x, program.blocks) if is_native and x.nodes else None for x in kernels
    ]
    code = native.NativeProgram([x for x in natives if x]) if is_native else None
    stages = [len(x.stages) if x else 0 for x in natives]
    origins = [
        {x.library_call.origin} if x.library_call else {node.origin for node in x.nodes}
        for x in program.kernels
    ]
    views = {view for x in kernels if x.nodes for view in (*x.loads, *x.stores)}
    alignments = set()
    for buffer, layout in views:
        size = layout.dtype.alignment
        for step in (0, *layout.strides):
            alignments.add((program.blocks[buffer], (layout.offset + step) % size, size))
    narrowed = [
        (x, node.origin)
        for node in nodes
        for x in node.inputs
        if isinstance(x, Scalar) and x.dtype.char in "efF"
    ]
    after = dependencies(kernels, program.blocks)
    return Compiled(kernels, code, stages, origins, after, nodes, [*alignments], narrowed)


def _call_once(call: Callable[[LibraryCall], None], node: LibraryCall, tile: int) -> None:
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


_LARGEST_HALF = float(np.finfo(np.float16).max)


def _name_in_warnings(node: Node) -> str:
    if isinstance(node, Reduce):
        return "reduce"
    return node.function.ufunc.__name__ if type(node) is Map and node.function.ufunc else "cast"
