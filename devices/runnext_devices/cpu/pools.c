/* Pooling and its gradients, in the steps of `runnext.nn.pooling`: by axis, and then by tap.
 *
 * The own words hold the element that a pool starts from. */
#include <stdlib.h>
#include <string.h>

#include "windows.h"

enum { COMBINE, DIVIDE, CLAIM = DIVIDE }; /* the loops; the second has the flags of either */
enum { MOST_BOXES = 5, SHORT_RUN = 8 };

static const char ZERO[sizeof(double)], ONES[sizeof(double)] = {-1, -1, -1, -1, -1, -1, -1, -1};

/* Calls a loop on all elements of the boxes, which have the shape of the first. */
static int map(const Loop *loop, word arity, const Box *boxes)
{
    word shape[AXES], inner = CHANNEL, last = CHANNEL;
    memcpy(shape, boxes->shape, sizeof shape);
    for (word axis = CHANNEL - 1; axis >= 0; axis--) {
        bool follows = true;
        for (word i = 0; i < arity; i++)
            follows &= boxes[i].strides[axis] == boxes[i].strides[last] * shape[last];
        if (follows) {
            shape[last] *= shape[axis];
            shape[axis] = 1;
        } else if (shape[axis] > 1) {
            last = axis;
        }
    }
    for (word axis = CHANNEL - 1; axis >= 0; axis--)
        if (shape[inner] < SHORT_RUN && shape[axis] > shape[inner])
            inner = axis;
    word outer[AXES - 1], strides[MOST_BOXES];
    for (word axis = 0; axis < AXES - 1; axis++)
        outer[axis] = axis + (axis >= inner);
    for (word i = 0; i < arity; i++)
        strides[i] = boxes[i].strides[inner];
    int status = 0;
    for (word a = 0; a < shape[outer[0]]; a++) {
        for (word b = 0; b < shape[outer[1]]; b++) {
            for (word c = 0; c < shape[outer[2]]; c++) {
                char *args[MOST_BOXES];
                for (word i = 0; i < arity; i++)
                    args[i] = boxes[i].first + a * boxes[i].strides[outer[0]] +
                              b * boxes[i].strides[outer[1]] + c * boxes[i].strides[outer[2]];
                status |= call_loop(loop, args, shape[inner], strides);
            }
        }
    }
    return status;
}

static void fill(const Piece *piece, Box box, const void *element)
{
    word size = words_of(piece)->size;
    copy_box(AXES, box.shape, size, box.first, box.strides, element, (word[AXES]){0});
}

/* A dense box like `model`, but for one axis. Its `first` is to be freed, or null. */
static Box allocate_like(const Piece *piece, Box model, word axis, word length)
{
    model.shape[axis] = length;
    dense_strides(AXES, model.shape, words_of(piece)->size, model.strides);
    model.first = malloc(count_of(model) * words_of(piece)->size);
    return model;
}

/* The first axis of every grid here is the images. */
static Box images_of(const Piece *piece, word operand)
{
    const Block *block = piece->block;
    return sliced(box_of(piece, operand), IMAGE, block->start[0], block->extent[0], 1);
}

/* The outputs for which a tap meets the image, and the cells that it reads for them. */
typedef struct {
    word axis, output, count, cell, stride;
} Reads;

static Reads reads_of(Slide slide, word tap, Box image, word axis)
{
    word offset = tap * slide.dilation - slide.before;
    Range range = inside(offset, slide.stride, slide.outputs, image.shape[axis]);
    return (Reads){axis, range.first, range.count, range.first * slide.stride + offset,
                   slide.stride};
}

static Box outputs_in(Box box, Reads x) { return sliced(box, x.axis, x.output, x.count, 1); }
static Box cells_in(Box box, Reads x) { return sliced(box, x.axis, x.cell, x.count, x.stride); }

/* Combines the cells of `image` into `pooled`, or if it goes backwards, those into the cells. */
static int slide_along(const Piece *piece, Box image, Box pooled, word axis, Slide slide,
                       bool is_backwards)
{
    int status = 0;
    fill(piece, is_backwards ? image : pooled, words_of(piece)->own);
    for (word tap = 0; tap < slide.taps; tap++) {
        Reads reads = reads_of(slide, tap, image, axis);
        if (!reads.count)
            continue;
        Box cells = cells_in(image, reads), outputs = outputs_in(pooled, reads);
        Box target = is_backwards ? cells : outputs, source = is_backwards ? outputs : cells;
        status |= map(&piece->loops[COMBINE], 3, (Box[]){target, source, target});
    }
    note_flags(piece, COMBINE);
    return status;
}

static int divide(const Piece *piece, Box source, Box counts, Box target)
{
    int status = map(&piece->loops[DIVIDE], 3, (Box[]){source, counts, target});
    note_flags(piece, DIVIDE);
    return status;
}

/* The grid is the images and the result's rows. A mean has its counts as a second operand. */
static int pool(const Piece *piece)
{
    const WindowWords *words = words_of(piece);
    word top = piece->block->start[1], rows = piece->block->extent[1];
    word last = piece->block->grid->operands - 1;
    Box images = images_of(piece, 0), result = sliced(images_of(piece, last), ROW, top, rows, 1);
    Box between = allocate_like(piece, images, ROW, rows);
    if (!between.first)
        return 1;
    int status = slide_along(piece, images, between, ROW, part_of(words->down, top, rows), false);
    status |= slide_along(piece, between, result, COLUMN, words->across, false);
    if (last > 1)
        status |= divide(piece, result, sliced(box_of(piece, 1), ROW, top, rows, 1), result);
    free(between.first);
    return status;
}

/* The grid is the images. */
static int mean_gradient(const Piece *piece)
{
    const WindowWords *words = words_of(piece);
    Box grad = images_of(piece, 0), result = images_of(piece, 2);
    Box shares = allocate_like(piece, grad, ROW, grad.shape[ROW]);
    Box between = allocate_like(piece, result, ROW, grad.shape[ROW]);
    int status = !shares.first || !between.first;
    if (!status) {
        status |= divide(piece, grad, box_of(piece, 1), shares);
        status |= slide_along(piece, between, shares, COLUMN, words->across, true);
        status |= slide_along(piece, result, between, ROW, words->down, true);
    }
    free(shares.first);
    free(between.first);
    return status;
}

/* The first candidate that equals its pool's result, or is a NaN, takes the pool's gradient.
 * It works with masks, since no branch could be predicted. */
#define DEFINE_CLAIM(name, Real, Bits)                                                      \
    static inline void name##_one(Real *target, Real candidate, Real pooled, Real grad,     \
                                  Bits *waiting)                                            \
    {                                                                                       \
        Bits wins = ((candidate == pooled) | (candidate != candidate)) ? *waiting : 0;      \
        Bits share;                                                                         \
        *waiting ^= wins;                                                                   \
        memcpy(&share, &grad, sizeof share);                                                \
        share &= wins;                                                                      \
        memcpy(&grad, &share, sizeof share);                                                \
        *target += grad;                                                                    \
    }                                                                                       \
    static int name(LOOP_PARAMETERS)                                                        \
    {                                                                                       \
        Real *target = (Real *)args[0], *candidate = (Real *)args[1];                       \
        Real *pooled = (Real *)args[2], *grad = (Real *)args[3];                            \
        Bits *waiting = (Bits *)args[4];                                                    \
        word steps[MOST_BOXES], length = *count;                                            \
        bool is_dense = true;                                                               \
        for (word i = 0; i < MOST_BOXES; i++)                                               \
            is_dense &= (steps[i] = strides[i] / (word)sizeof(Real)) == 1;                  \
        if (is_dense)                                                                       \
            for (word i = 0; i < length; i++)                                               \
                name##_one(target + i, candidate[i], pooled[i], grad[i], waiting + i);      \
        else                                                                                \
            for (word i = 0; i < length; i++)                                               \
                name##_one(target + i * steps[0], candidate[i * steps[1]],                  \
                           pooled[i * steps[2]], grad[i * steps[3]], waiting + i * steps[4]); \
        return 0;                                                                           \
    }

DEFINE_CLAIM(claim_single, float, uint32_t)
DEFINE_CLAIM(claim_double, double, uint64_t)

/* `result` is like `image`, and `grad` like `pooled`. */
static int to_winners(const Piece *piece, Box grad, Box image, Box pooled, Box result, word axis,
                      Slide slide)
{
    bool is_single = words_of(piece)->size == sizeof(float);
    Loop claim = {(word)(is_single ? claim_single : claim_double), 0, 0};
    Box waiting = allocate_like(piece, grad, axis, slide.outputs);
    if (!waiting.first)
        return 1;
    fill(piece, waiting, ONES);
    fill(piece, result, ZERO);
    for (word tap = 0; tap < slide.taps; tap++) {
        Reads reads = reads_of(slide, tap, image, axis);
        if (reads.count)
            map(&claim, MOST_BOXES,
                (Box[]){cells_in(result, reads), cells_in(image, reads), outputs_in(pooled, reads),
                        outputs_in(grad, reads), outputs_in(waiting, reads)});
    }
    note_flags(piece, CLAIM);
    free(waiting.first);
    return 0;
}

/* The grid is the images. Rows are chosen first, so a tie goes to the cell that is read first. */
static int maximum_gradient(const Piece *piece)
{
    const WindowWords *words = words_of(piece);
    Box grad = images_of(piece, 0), images = images_of(piece, 1), pooled = images_of(piece, 2);
    Box of_rows = allocate_like(piece, images, COLUMN, words->across.outputs);
    Box to_rows = allocate_like(piece, images, COLUMN, words->across.outputs);
    int status = !of_rows.first || !to_rows.first ||
                 slide_along(piece, images, of_rows, COLUMN, words->across, false) ||
                 to_winners(piece, grad, of_rows, pooled, to_rows, ROW, words->down) ||
                 to_winners(piece, to_rows, images, of_rows, images_of(piece, 3), COLUMN,
                            words->across);
    free(of_rows.first);
    free(to_rows.first);
    return status;
}

const Named pool_routines[] = {{"pool", pool},
                                      {"mean gradient", mean_gradient},
                                      {"maximum gradient", maximum_gradient},
                                      {NULL, NULL}};
