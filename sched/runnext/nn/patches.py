"""Convolution as matrix products: each tile of outputs gathers its patches into a matrix.

Tiles follow from the shapes alone, so rounding does not depend on the number of workers. The
routines of `patches.c` have the same tiles, and make the same products, as the forms here.
Filters are a matrix with a column for each output channel, and a row for each tap and channel.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from runnext.backends.native import stream_product
from runnext.memory.layout import Array, Layout
from runnext.nn.definitions import even_length
from runnext.nn.routines import window_routine
from runnext.nn.windows import Window
from runnext.ops.gpu.arrays import filled
from runnext.ops.op import Dims
from runnext.ops.pieces import RunPieces, run_serially, slices_of
from runnext.ops.products import keeps_to_one_thread
from runnext.ops.routines import LoopUse, Routine
from runnext.ops.shapes import Params
from runnext.tensor.runtime.launch import view_on

Tile: TypeAlias = tuple[slice, ...]  # of images, output rows and output columns

CACHED_BYTES = 1 << 19  # a tile's patches and outputs, if that makes it tall enough
MOST_BYTES = 8 << 20  # the same in any case, and always on a GPU
_TALL_ENOUGH = 200  # BLAS packs the filters anew for each tile
_WIDE_ENOUGH = 256  # output channels, as each cut of them gathers the patches again
_ENOUGH_PIECES = 8
_STREAMED_DEPTH, _STREAMED_CHANNELS = 128, 64  # the smallest filters that are known to gain by it
_NANOSECONDS_A_MULTIPLY_ADD, _NANOSECONDS_AN_ELEMENT = 0.025, 0.3  # of four bytes
_LOOPS = LoopUse(np.matmul, "matmul"), LoopUse(np.add, "add")


def convolve(
    xp: Any,
    images: Any,
    filters: Any,
    *,
    window: Window,
    groups: int,
    run_pieces: RunPieces = run_serially,
) -> Any:
    depth, channels = filters.shape
    result = xp.empty((len(images), window[0].outputs, window[1].outputs, channels), filters.dtype)
    by_group = filters.reshape(depth, groups, channels // groups).transpose(1, 0, 2)
    may_stream = xp is np and _may_stream(filters, groups)

    def fill(*block: slice) -> None:
        tile, wanted = block[:3], block[3]
        patches = _patches(xp, images, tile, window, groups, filters.dtype)
        target = result[tile].reshape(patches.shape[1], channels)
        if groups > 1:
            _by_group(target, groups)[...] = xp.matmul(patches, by_group)
        elif not (may_stream and stream_product(patches[0], filters[:, wanted], target[:, wanted])):
            xp.matmul(patches[0], filters[:, wanted], out=target[:, wanted])

    if result.size:
        block = _block(result.shape, depth, groups, result.dtype.itemsize, on_host=xp is np)
        run_pieces(partial(fill, *x) for x in _cover(result.shape, block))
    return result


def convolve_routine(layouts: Sequence[Layout], params: Params) -> Routine | None:
    (_, filters, result), groups = layouts, params["groups"]
    depth, dtype = filters.shape[0], result.dtype
    if dtype.char not in "fd":
        return None
    block = _block(result.shape, depth, groups, dtype.itemsize, on_host=True)
    return window_routine(
        "convolve",
        layouts,
        params["window"],
        grid=result.shape,
        block=block,
        loops=_LOOPS[:1],
        own=(groups, _may_stream(filters, groups)),
        nanoseconds=_nanoseconds(result, depth, groups),
        needs_one_blas_thread=_is_large(prod(block[:3]), depth, block[3] // groups, dtype),
    )


def lanes_for(outputs: Dims, depth: int, groups: int, itemsize: int) -> int:
    """In how many parts the host sums the filters' gradient."""
    if not prod(outputs):
        return 1
    tiles = _count(outputs[:3], _tile(outputs, groups * depth, itemsize, on_host=True))
    room = MOST_BYTES // max(1, depth * outputs[3] * itemsize)
    return min(tiles, max(2, room), _ENOUGH_PIECES)


def correlate(
    xp: Any,
    images: Any,
    outputs: Any,
    *,
    window: Window,
    groups: int,
    lanes: int,
    run_pieces: RunPieces = run_serially,
) -> Any:
    """Parts of the filters' gradient, from that of the outputs. Each sums its tiles in order."""
    depth = window[0].taps * window[1].taps * images.shape[3] // groups
    channels, dtype = outputs.shape[3], outputs.dtype
    result = filled(xp, (lanes, depth, channels), dtype, 0)
    if not outputs.size:
        return result
    most = _tile(outputs.shape, groups * depth, dtype.itemsize, on_host=xp is np)
    tiles = _cover(outputs.shape[:3], most)

    def add_up(lane: int) -> None:
        total = None
        for tile in tiles[lane::lanes]:
            patches = _patches(xp, images, tile, window, groups, dtype)
            part = _by_group(outputs[tile].reshape(patches.shape[1], channels), groups)
            term = xp.matmul(patches.transpose(0, 2, 1), part)
            total = term if total is None else xp.add(total, term, out=term)
        _by_group(result[lane], groups)[...] = total

    run_pieces(partial(add_up, lane) for lane in range(min(lanes, len(tiles))))
    return result


def correlate_routine(layouts: Sequence[Layout], params: Params) -> Routine | None:
    (_, outputs, result), groups = layouts, params["groups"]
    (lanes, depth, channels), dtype = result.shape, result.dtype
    most = _tile(outputs.shape, groups * depth, dtype.itemsize, on_host=True)
    has_empty_lanes = lanes > _count(outputs.shape[:3], most)
    if dtype.char not in "fd" or has_empty_lanes or not outputs.is_c_contiguous():
        return None
    return window_routine(
        "correlate",
        layouts,
        params["window"],
        grid=(lanes,),
        block=(1,),
        loops=_LOOPS,
        own=(groups, *most),
        nanoseconds=_nanoseconds(outputs, depth, groups),
        needs_one_blas_thread=_is_large(depth, prod(most), channels // groups, dtype),
    )


def _may_stream(filters: Array | Layout, groups: int) -> bool:
    """Whether a tile is offered to the engine's own product before BLAS."""
    is_large = filters.shape[0] >= _STREAMED_DEPTH and filters.shape[1] >= _STREAMED_CHANNELS
    return is_large and groups == 1 and filters.dtype == np.float32


def _nanoseconds(outputs: Layout, depth: int, groups: int) -> float:
    channels = outputs.shape[3]
    moved = _NANOSECONDS_AN_ELEMENT * (groups * depth + channels)
    each = _NANOSECONDS_A_MULTIPLY_ADD * depth * channels + moved
    return prod(outputs.shape[:3]) * each * outputs.dtype.itemsize / 4


def _is_large(rows: int, inner: int, columns: int, dtype: np.dtype[Any]) -> bool:
    factors = (Layout.dense(shape, dtype) for shape in ((rows, inner), (inner, columns)))
    return not keeps_to_one_thread(*factors)


def _by_group(matrix: Any, groups: int) -> Any:
    return matrix.reshape(len(matrix), groups, matrix.shape[1] // groups).transpose(1, 0, 2)


def _tile(outputs: Dims, patch_size: int, itemsize: int, *, on_host: bool) -> Dims:
    """Whole images, whole rows of one image or part of one row, so each is a run of outputs."""
    count, height, width, channels = outputs
    each = (patch_size + channels) * itemsize
    most = MOST_BYTES // each
    if on_host:
        most = min(most, max(_TALL_ENOUGH, CACHED_BYTES // each))
    images, rows = even_length(count, most // (height * width)), even_length(height, most // width)
    return images, rows, even_length(width, most)


def _block(outputs: Dims, depth: int, groups: int, itemsize: int, *, on_host: bool) -> Dims:
    """A tile, and how many output channels a piece computes for it."""
    tile, channels = _tile(outputs, groups * depth, itemsize, on_host=on_host), outputs[3]
    parts = 1
    if groups == 1 and on_host:
        tiles = _count(outputs[:3], tile)
        parts = max(1, min(_ENOUGH_PIECES // tiles, channels // _WIDE_ENOUGH))
        if tiles == parts == 1 and channels >= _WIDE_ENOUGH:  # or a second worker would be idle
            parts = 2
    return *tile, -(-channels // parts)


def _count(shape: Dims, block: Dims) -> int:
    return prod(-(-size // step) for size, step in zip(shape, block, strict=True))


def _cover(shape: Dims, block: Dims) -> list[tuple[slice, ...]]:
    """The blocks in C order, as the engine cuts a grid."""
    return list(product(*map(slices_of, shape, block)))


def _patches(xp: Any, images: Any, tile: Tile, window: Window, groups: int, dtype: Any) -> Any:
    """For each group, a matrix with a row for each of the tile's outputs."""
    images, down, across = images[tile[0]], window[0].part(tile[1]), window[1].part(tile[2])
    count, height, width, channels = images.shape
    outputs, taps = (count, down.outputs, across.outputs), (down.taps, across.taps)
    patches = xp.empty((groups, *outputs, *taps, channels // groups), dtype)
    if down.span * across.span < down.outputs * across.outputs * prod(taps):
        patches[...] = _overlapping(xp, images, (down, across), groups, dtype)
    else:  # they lie apart, and a block that spans them could be of any size
        if _meets_padding(images, (down, across)):
            patches[...] = 0
        split = images.reshape(count, height, width, groups, channels // groups)
        split = split.transpose(3, 0, 1, 2, 4)
        for (i, to_rows, rows), (j, to_columns, columns) in product(
            down.reads(height), across.reads(width)
        ):
            patches[:, :, to_rows, to_columns, i, j] = split[:, :, rows, columns]
    return patches.reshape(groups, prod(outputs), prod(taps) * channels // groups)


def _meets_padding(images: Any, window: Window) -> bool:
    sizes = zip(window, images.shape[1:3], strict=True)
    return any(slide.before > 0 or slide.span - slide.before > size for slide, size in sizes)


def _overlapping(xp: Any, images: Any, window: Window, groups: int, dtype: Any) -> Any:
    """The patches as a view of one padded block, in which a row of taps is one run of memory."""
    (down, across), (count, height, width, channels) = window, images.shape
    block = filled(xp, (count, down.span, across.span, channels), dtype, 0)
    top, left = max(0, -down.before), max(0, -across.before)
    bottom, right = min(height, down.span - down.before), min(width, across.span - across.before)
    if top < bottom and left < right:
        rows = slice(top + down.before, bottom + down.before)
        columns = slice(left + across.before, right + across.before)
        block[:, rows, columns] = images[:, top:bottom, left:right]
    per_image, per_row, per_cell, per_channel = Layout.dense(block.shape, block.dtype).strides
    depth = channels // groups
    shape = (groups, count, down.outputs, across.outputs, down.taps, across.taps, depth)
    between = (per_row * down.stride, per_cell * across.stride)
    within = (per_row * down.dilation, per_cell * across.dilation)
    strides = (per_channel * depth, per_image, *between, *within, per_channel)
    return view_on(xp, block, Layout(shape, block.dtype, strides))
