/* What the routines of a sliding window share. `runnext.nn.routines` writes their words. */
#pragma once

#include "routines.h"

enum { IMAGE, ROW, COLUMN, CHANNEL, AXES };

/* Output `o` reads the cells `o * stride + tap * dilation - before`, where there are any. */
typedef struct {
    word taps, stride, dilation, before, outputs;
} Slide;

/* An array with fewer axes has ones before its shape. An axis of size 1 has the stride 0. */
typedef struct {
    word shape[AXES], strides[AXES];
} ArrayLayout;

/* The slots do not follow the block: each points to its array's first element. */
typedef struct {
    Slide down, across;
    word size;    /* of an element */
    word own[6];  /* each routine says what these mean */
    ArrayLayout layouts[]; /* of each operand, and then the result */
} WindowWords;

typedef struct {
    char *first;
    word shape[AXES], strides[AXES];
} Box;

static inline const WindowWords *words_of(const Piece *piece)
{
    return (const WindowWords *)piece->words;
}

static inline Box box_of(const Piece *piece, word operand)
{
    Box box = {.first = piece->block->slots[operand]};
    for (word axis = 0; axis < AXES; axis++) {
        box.shape[axis] = words_of(piece)->layouts[operand].shape[axis];
        box.strides[axis] = words_of(piece)->layouts[operand].strides[axis];
    }
    return box;
}

static inline word count_of(Box box)
{
    return box.shape[IMAGE] * box.shape[ROW] * box.shape[COLUMN] * box.shape[CHANNEL];
}

static inline Box sliced(Box box, word axis, word start, word count, word step)
{
    box.first += start * box.strides[axis];
    box.shape[axis] = count;
    box.strides[axis] *= count > 1 ? step : 0;
    return box;
}

static inline Slide part_of(Slide slide, word start, word count)
{
    slide.before -= start * slide.stride;
    slide.outputs = count;
    return slide;
}

typedef struct {
    word first, count;
} Range;

/* Of `count` cells that lie `step` apart from `start` on, those in an axis of this size. */
static inline Range inside(word start, word step, word count, word size)
{
    word first = start >= 0 ? 0 : min(count, (step - 1 - start) / step), end = count;
    if (start + (count - 1) * step >= size)
        end = start >= size ? 0 : (size - 1 - start) / step + 1;
    return (Range){first, max(end - first, 0)};
}
