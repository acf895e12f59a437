"""Convolution as matrix products: each tile of outputs gathers its patches into a matrix.

Tiles follow from the shapes alone, so rounding does not depend on the number of workers.
Filters are a matrix with a column for each output channel, and a row for each tap and channel.
"""

from functools import partial
from itertools import product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from runnext.memory.layout import Layout
from runnext.nn.definitions import cuts
from runnext.nn.windows import Window
from runnext.ops.gpu.arrays import filled
from runnext.ops.pieces import RunPieces, run_serially
from runnext.tensor.runtime.launch import view_on

Tile: TypeAlias = tuple[slice, slice, slice]  # of images, output rows and output columns

CACHED_BYTES = 1 << 20  # a tile's patches and outputs, if that makes it tall enough
MOST_BYTES = 8 << 20  # the same in any case, and always on a GPU
_TALL_ENOUGH = 200  # BLAS packs the filters anew for each tile
_WIDE_ENOUGH = 256  # output channels, as each cut of them gathers the patches again
_ENOUGH_PIECES = 8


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

    def fill(tile: Tile, wanted: slice) -> None:
        patches = _patches(xp, images, tile, window, groups, filters.dtype)
        target = result[tile].reshape(patches.shape[1], channels)
        if groups == 1:
            xp.matmul(patches[0], filters[:, wanted], out=target[:, wanted])
        else:
            _by_group(target, groups)[...] = xp.matmul(patches, by_group)

    tiles = _tiles(xp, result, groups * depth)
    parts = 1
    if groups == 1 and xp is np and tiles:
        parts = max(1, min(_ENOUGH_PIECES // len(tiles), channels // _WIDE_ENOUGH))
    run_pieces(
        partial(fill, *piece) for piece in product(tiles, cuts(channels, -(-channels // parts)))
    )
    return result


def correlate(
    xp: Any,
    images: Any,
    outputs: Any,
    *,
    window: Window,
    groups: int,
    run_pieces: RunPieces = run_serially,
) -> Any:
    """The filters' gradient, from that of the outputs. Each lane sums its tiles in order."""
    depth = window[0].taps * window[1].taps * images.shape[3] // groups
    channels = outputs.shape[3]
    tiles = _tiles(xp, outputs, groups * depth)
    room = MOST_BYTES // max(1, depth * channels * outputs.dtype.itemsize)
    lanes = min(len(tiles), max(2, room), _ENOUGH_PIECES) if xp is np else min(len(tiles), 1)
    sums: list[Any] = [None] * lanes

    def add_up(lane: int) -> None:
        for tile in tiles[lane::lanes]:
            patches = _patches(xp, images, tile, window, groups, outputs.dtype)
            part = _by_group(outputs[tile].reshape(patches.shape[1], channels), groups)
            term = xp.matmul(patches.transpose(0, 2, 1), part)
            sums[lane] = term if sums[lane] is None else xp.add(sums[lane], term, out=term)

    run_pieces(partial(add_up, lane) for lane in range(lanes))
    if not sums:
        return filled(xp, (depth, channels), outputs.dtype, 0)
    for other in sums[1:]:
        xp.add(sums[0], other, out=sums[0])
    return sums[0].transpose(1, 0, 2).reshape(depth, channels)


def _by_group(matrix: Any, groups: int) -> Any:
    return matrix.reshape(len(matrix), groups, matrix.shape[1] // groups).transpose(1, 0, 2)


def _tiles(xp: Any, outputs: Any, patch_size: int) -> list[Tile]:
    """Whole images, whole rows of one image or part of one row, so each is a run of outputs."""
    if not outputs.size:
        return []
    count, height, width, channels = outputs.shape
    each = (patch_size + channels) * outputs.dtype.itemsize
    most = MOST_BYTES // each
    if xp is np:
        most = min(most, max(_TALL_ENOUGH, CACHED_BYTES // each))
    parts = cuts(count, most // (height * width)), cuts(height, most // width), cuts(width, most)
    return list(product(*parts))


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
