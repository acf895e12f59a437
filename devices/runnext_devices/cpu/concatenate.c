/* One block of `concatenate`, and of the other functions that put arrays end to end. */
#include "routines.h"

/* The grid is the result, and the operands' slots stay at their first elements. The words are an
 * element's size and the axis; then for each operand, its length along that, and its strides. */
static int join(const Piece *piece)
{
    const Block *block = piece->block;
    word rank = block->grid->rank, parts = block->grid->operands - 1;
    word size = piece->words[0], axis = piece->words[1], extent[MAX_RANK];
    word low = block->start[axis], high = low + block->extent[axis];
    const word *own = piece->words + 2, *steps = operand_of(block->grid, parts)->strides;
    for (word part = 0, begin = 0; begin < high; part++, begin += own[0], own += 1 + rank) {
        word first = begin > low ? begin : low, end = begin + own[0] < high ? begin + own[0] : high;
        if (first >= end)
            continue;
        word offset = 0;
        for (word i = 0; i < rank; i++) {
            extent[i] = i == axis ? end - first : block->extent[i];
            offset += (i == axis ? first - begin : block->start[i]) * own[1 + i];
        }
        char *to = block->slots[parts] + (first - low) * steps[axis];
        copy_box(rank, extent, size, to, steps, block->slots[part] + offset, own + 1);
    }
    return 0;
}

const Named join_routines[] = {{"join", join}, {NULL, NULL}};
