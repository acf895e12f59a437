"""A kernel as CUDA C++, with the grids to launch it on.

Headers take most of the time to compile, so only a kernel with a complex transcendental function
includes any.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from runnext.backends.cuda import expressions
from runnext.backends.cuda.arguments import Arguments
from runnext.backends.cuda.body import Body
from runnext.backends.cuda.expressions import SEARCHES, register_type
from runnext.backends.cuda.indexing import IndexLoop, index_type, strides_of
from runnext.graph.fuse import Kernel
from runnext.graph.ir import DType, Reduce
from runnext.memory.layout import axis_order

THREADS = 256  # in a block
PARTIALS = -1  # the block that holds a reduction's partial results
_WARP = 32
_MAX_BLOCKS = 1 << 16
# None of these depends on the card, so neither does the order of a sum.
_BLOCKS_TO_FILL_A_CARD = 2048
_TERMS_PER_THREAD = 16

_HEAD = f'extern "C" __global__ void __launch_bounds__({THREADS})'

_MAP = """
{head} elementwise(const Arguments p) {{
    const Count step = Count(gridDim.x) * {threads};
    for (Count i = Count(blockIdx.x) * {threads} + threadIdx.x; i < {size}; i += step) {{
{body}
    }}
}}
"""

# A block takes some of the outputs, with `lanes` threads for each. Along the grid's second
# axis, blocks share an output's terms, and leave partial results for a second launch to join.
_REDUCE = """
{head} {name}(const Arguments p) {{
    __shared__ Total totals[{threads}];
    const uint32 thread = threadIdx.x, lanes = {lanes}, columns = {threads} / lanes;
    const uint32 lane = {lane}, lane_step = {lane_step};
    const Count m = Count(blockIdx.x) * columns + {column};
{outer}
    Total total = {start};
    if (m < {outputs}) {{
        for (Count r = blockIdx.y * lanes + lane; r < {terms}; r += gridDim.y * lanes) {{
{body}
            total = join(total, {term});
        }}
    }}
    totals[thread] = total;
    for (uint32 width = lanes / 2; width; width /= 2) {{
        __syncthreads();
        if (lane < width) totals[thread] = total = join(total, totals[thread + width * lane_step]);
    }}
    if (m < {outputs} && lane == 0) {store};
}}
"""


class KernelSource(NamedTuple):
    text: str
    grids: Mapping[str, tuple[int, int]]  # by the name of each function to launch, in order
    arguments: Arguments
    partial_bytes: int


def generate(kernel: Kernel, blocks: Mapping[int, int]) -> KernelSource:
    arguments = Arguments()
    if (node := kernel.reduction) is None:
        code, grids, partial_bytes = _elementwise(kernel, blocks, arguments)
    else:
        code, grids, partial_bytes = _reduction(kernel, node, blocks, arguments)
    index = index_type(kernel)
    parts = [_header("prelude.cuh"), _header("complex_functions.cuh")]
    parts += [f"typedef {index} Index;\ntypedef u{index} Count;", arguments.declaration(), code]
    return KernelSource("\n".join(parts), grids, arguments, partial_bytes)


_Code = tuple[str, dict[str, tuple[int, int]], int]


def _elementwise(kernel: Kernel, blocks: Mapping[int, int], arguments: Arguments) -> _Code:
    axes = axis_order(kernel.nodes[-1].output.layout.strides)
    loop = IndexLoop("i", axes, kernel, arguments)
    body = Body(kernel, blocks, dict.fromkeys(axes, loop), arguments)
    size, lines = arguments.integer("Count", loop.size), _indented([*loop.lines(), *body.lines], 2)
    code = _MAP.format(head=_HEAD, threads=THREADS, size=size, body=lines)
    return code, {"elementwise": (min(_shares(loop.size, THREADS), _MAX_BLOCKS), 1)}, 0


def _reduction(
    kernel: Kernel, node: Reduce, blocks: Mapping[int, int], arguments: Arguments
) -> _Code:
    """The order of the terms follows from the operand's layout, whatever it is fused with."""
    name, order = node.function.name, axis_order(node.inputs[0].layout.strides)
    gone = [*node.axes] if name in SEARCHES else [axis for axis in order if axis in node.axes]
    outer = IndexLoop("m", [axis for axis in order if axis not in gone], kernel, arguments)
    inner = IndexLoop("r", gone, kernel, arguments)
    body = Body(kernel, blocks, {x: inner if x in gone else outer for x in order}, arguments)
    kind, term, result = register_type(node.dtype), body.term, "total"
    if name in SEARCHES:
        kind, start, join = f"Found<{kind}>", "{{}, -1}", SEARCHES[name].format("a", "b")
        term, result = f"Total{{{term}, int64(r)}}", "total.position"
    else:
        start, join = _identity(name, node.dtype), expressions.apply(name, node.dtype, "ab")
    target = f"{body.pointer(node.output)}[{outer.offset(strides_of(node.output))}]"
    finish = f"{target} = {expressions.stored(result, node.output.dtype)}"
    outputs = arguments.integer("Count", outer.size)

    def stage(name: str, lanes: int, by_rows: bool, terms: int, **fields: str) -> str:
        return _REDUCE.format(
            head=_HEAD,
            name=name,
            threads=THREADS,
            lanes=arguments.integer("uint32", lanes),
            lane="thread % lanes" if by_rows else "thread / columns",
            column="thread / lanes" if by_rows else "thread % columns",
            lane_step="1" if by_rows else "columns",
            outer=_indented(outer.lines(), 1),
            start=start,
            outputs=outputs,
            terms=arguments.integer("Count", terms),
            **fields,
        )

    by_rows = not order or order[-1] in gone  # so that neighbouring threads read neighbours
    lanes = _lanes(outer.size, inner.size, by_rows)
    width = _shares(outer.size, THREADS // lanes)
    splits = min(
        _shares(inner.size, lanes * _TERMS_PER_THREAD), _shares(_BLOCKS_TO_FILL_A_CARD, width)
    )
    code = f"typedef {kind} Total;\ninline Total join(Total a, Total b) {{ return {join}; }}\n"
    lines = _indented([*inner.lines(), *body.lines], 3)
    if splits == 1:
        code += stage("reduce", lanes, by_rows, inner.size, body=lines, term=term, store=finish)
        return code, {"reduce": (width, 1)}, 0
    partials = f"((Total*){arguments.pointer('void', PARTIALS, 0)})"
    share = f"{partials}[blockIdx.y * {outputs} + m] = total"
    code += stage("reduce", lanes, by_rows, inner.size, body=lines, term=term, store=share)
    lanes, term = _lanes(outer.size, splits, False), f"{partials}[r * {outputs} + m]"
    code += stage("finish", lanes, False, splits, body="", term=term, store=finish)
    grids = {"reduce": (width, splits), "finish": (_shares(outer.size, THREADS // lanes), 1)}
    return code, grids, splits * outer.size * _total_bytes(node)


def _lanes(outputs: int, terms: int, by_rows: bool) -> int:
    """A power of two: the threads of a block that share an output."""
    most = THREADS if by_rows else THREADS // min(_power_of_two(outputs), _WARP)
    return min(_power_of_two(_shares(terms, 4)), most)


def _identity(name: str, dtype: DType) -> str:
    kind = register_type(dtype)
    if name in ("minimum", "maximum", "fmin", "fmax"):
        is_lowest = name.endswith(("maximum", "max"))
        if dtype.kind in "fc":
            special = "not_a_number" if name[0] == "f" else "-" * is_lowest + "infinity"
            value = f"{special}<float>()"
            return f"{kind}{{{value}, {value}}}" if dtype.kind == "c" else value
        number = int(not is_lowest)
        if dtype.kind != "b":
            number = np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max
    else:
        number = int(getattr(np, name).identity)
    return f"{kind}{{{number}, 0}}" if dtype.kind == "c" else f"{kind}({number % 2**64}ULL)"


def _total_bytes(node: Reduce) -> int:
    """An upper bound on the size of one partial result."""
    size = max(node.dtype.itemsize, 8)
    return 2 * size if node.function.name in SEARCHES else size


def _shares(count: int, each: int) -> int:
    return -(-count // each)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _indented(lines: Iterable[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


@cache
def _header(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="ascii")
