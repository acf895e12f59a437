/* Loading a block of a rolled or padded operand, as boxes that each lie inside it or outside. */
#include "kernels.h"

/* A stretch of one axis along which the operand's index moves evenly. */
typedef struct {
    word index, step, length;
    bool is_fill;
} Segment;

typedef struct {
    const Shift *shift;
    const Block *block;
    const word *operand_strides;
    word dense[MAX_RANK], fill_strides[MAX_RANK];
    word extent[MAX_RANK], strides[MAX_RANK]; /* of the box that is being put together */
} Load;

static word modulo(word a, word b) { return (a % b + b) % b; }

/* The one that begins at index `at` of an axis of `size`. */
static Segment segment_at(word at, word size, word mode)
{
    if (at >= 0 && at < size)
        return (Segment){at, 1, size - at, false};
    if (mode == CONSTANT || mode == EDGE || size == 1)
        return (Segment){at < 0 ? 0 : size - 1, 0, at < 0 ? -at : INTPTR_MAX, mode == CONSTANT};
    word period = mode == WRAP ? size : mode == SYMMETRIC ? 2 * size : 2 * size - 2;
    at = modulo(at, period);
    if (at < size)
        return (Segment){at, 1, size - at, false};
    return (Segment){period - at - (mode == SYMMETRIC), -1, period - at, false};
}

static Segment segment_of(const Shift *shift, const Block *block, word axis, word done)
{
    word at = block->start[axis] + done - shift->axes[axis].before;
    Segment segment = segment_at(at, shift->axes[axis].size, shift->mode);
    if (segment.length > block->extent[axis] - done)
        segment.length = block->extent[axis] - done;
    return segment;
}

/* `to` and `from` are the box's offsets in the block and in the operand. */
static void load_boxes(Load *load, word axis, word to, word from, bool is_fill)
{
    const Shift *shift = load->shift;
    char **slots = load->block->slots;
    word rank = load->block->grid->rank;
    if (axis == rank) {
        const char *source = is_fill ? slots[shift->fill] + (shift->fill_is_uniform ? 0 : to)
                                     : slots[shift->operand] + from;
        copy_box(rank, load->extent, shift->size, slots[shift->spare] + to, load->dense, source,
                 is_fill ? load->fill_strides : load->strides);
        return;
    }
    word stride = load->operand_strides[axis];
    for (word done = 0; done < load->block->extent[axis];) {
        Segment segment = segment_of(shift, load->block, axis, done);
        load->extent[axis] = segment.length;
        load->strides[axis] = segment.step * stride;
        load_boxes(load, axis + 1, to + done * load->dense[axis], from + segment.index * stride,
                   is_fill || segment.is_fill);
        done += segment.length;
    }
}

/* The block's place in the operand, if it is all there, in one piece. */
static char *find_inside(const Shift *shift, const Block *block, const word *strides)
{
    word offset = 0;
    for (word axis = 0; axis < block->grid->rank; axis++) {
        Segment segment = segment_of(shift, block, axis, 0);
        word extent = block->extent[axis];
        if (segment.is_fill || segment.length < extent || (extent > 1 && segment.step != 1))
            return NULL;
        offset += segment.index * strides[axis];
    }
    return block->slots[shift->operand] + offset;
}

void load_shifted(const Shift *shift, const Block *block)
{
    const word *strides = operand_of(block->grid, shift->operand)->strides;
    char *inside = shift->is_contiguous ? find_inside(shift, block, strides) : NULL;
    block->slots[shift->result] = inside ? inside : block->slots[shift->spare];
    if (inside)
        return;
    Load load;
    load.shift = shift;
    load.block = block;
    load.operand_strides = strides;
    word rank = block->grid->rank;
    dense_strides(rank, block->extent, shift->size, load.dense);
    dense_strides(rank, block->extent, shift->fill_is_uniform ? 0 : shift->size, load.fill_strides);
    load_boxes(&load, 0, 0, 0, false);
}
