/* One block of what arrays of positions pick from an array.
 *
 * The grid is the result: first the axes of the picks, and then those that each pick keeps. The
 * operands are the array, and then the positions, which are contiguous. */
#include <string.h>

#include "routines.h"

enum { BATCH = 256 };

typedef struct {
    word size, count;    /* of the positions: each one's bytes, and how many there are */
    word length, stride; /* of the axis that they pick along */
} Index;

typedef struct {
    word size;   /* of an element */
    word offset; /* in the array, for the index's slices and numbers */
    word picked; /* how many of the grid's axes are those of the picks */
    Index indices[];
} Gather;

INLINE int64_t position_at(const char *memory, word size)
{
    return size == sizeof(int32_t) ? *(const int32_t *)memory : *(const int64_t *)memory;
}

INLINE bool is_outside(int64_t position, word length)
{
    return position < -length || position >= length;
}

/* NumPy names the first, and so must every block that finds any. */
static void report_first_outside(const Piece *piece, const Gather *gather, word count)
{
    for (word i = 0; i < count && !has_failed(piece); i++) {
        Index index = gather->indices[i];
        const char *positions = piece->tiles->origins[1 + i];
        for (word at = 0; at < index.count; at++) {
            int64_t position = position_at(positions + at * index.size, index.size);
            if (is_outside(position, index.length)) {
                report_failure(piece, i, position);
                return;
            }
        }
    }
}

/* Returns whether any position is outside. That counts as the first element. */
static bool add_offsets(word *offsets, word count, const char *positions, word step, Index index)
{
    bool any = false;
    for (word i = 0; i < count; i++) {
        int64_t position = position_at(positions + i * step, index.size);
        if (is_outside(position, index.length))
            any = true;
        else
            offsets[i] += (position + (position < 0) * index.length) * index.stride;
    }
    return any;
}

INLINE void copy_runs(char *to, word step, const char *from, const word *offsets, word count,
                      word bytes)
{
    for (word i = 0; i < count; i++)
        memcpy(to + i * step, from + offsets[i], bytes);
}

/* The bytes that a pick takes in this block, if they have no gaps on either side; or else 0. */
static word run_of(const Block *block, const Gather *gather, const word *to, const word *from)
{
    word bytes = gather->size;
    for (word axis = block->grid->rank - 1; axis >= gather->picked; axis--) {
        if (block->extent[axis] > 1 && (to[axis] != bytes || from[axis] != bytes))
            return 0;
        bytes *= block->extent[axis];
    }
    return bytes;
}

/* Where an operand is at the first pick of a row. Rows lie along the last axis of the picks. */
static char *row_in(const Block *block, word operand, word last, word row)
{
    const word *strides = operand_of(block->grid, operand)->strides;
    char *first = block->slots[operand];
    for (word axis = last - 1; axis >= 0; row /= block->extent[axis--])
        first += row % block->extent[axis] * strides[axis];
    return first;
}

static int gather(const Piece *piece)
{
    const Block *block = piece->block;
    const Grid *grid = block->grid;
    const Gather *gather = (const Gather *)piece->words;
    word result = grid->operands - 1, picked = gather->picked, last = picked - 1, rows = 1;
    const word *to = operand_of(grid, result)->strides, *from = operand_of(grid, 0)->strides;
    const char *source = block->slots[0] + gather->offset;
    word run = run_of(block, gather, to, from);
    bool is_wrong = false;
    for (word axis = 0; axis < last; axis++)
        rows *= block->extent[axis];
    for (word row = 0; row < rows; row++)
        for (word first = 0; first < block->extent[last]; first += BATCH) {
            word offsets[BATCH], left = block->extent[last] - first;
            word count = left < BATCH ? left : BATCH;
            memset(offsets, 0, count * sizeof(word));
            for (word i = 1; i < result; i++) {
                word step = operand_of(grid, i)->strides[last];
                const char *positions = row_in(block, i, last, row) + first * step;
                is_wrong |= add_offsets(offsets, count, positions, step, gather->indices[i - 1]);
            }
            char *target = row_in(block, result, last, row) + first * to[last];
            switch (run) {
            case 0:
                for (word i = 0; i < count; i++)
                    copy_box(grid->rank - picked, block->extent + picked, gather->size,
                             target + i * to[last], to + picked, source + offsets[i],
                             from + picked);
                break;
            case 1: copy_runs(target, to[last], source, offsets, count, 1); break;
            case 4: copy_runs(target, to[last], source, offsets, count, 4); break;
            case 8: copy_runs(target, to[last], source, offsets, count, 8); break;
            default: copy_runs(target, to[last], source, offsets, count, run);
            }
        }
    if (is_wrong)
        report_first_outside(piece, gather, result - 1);
    return 0;
}

const Named gather_routines[] = {{"gather", gather}, {NULL, NULL}};
