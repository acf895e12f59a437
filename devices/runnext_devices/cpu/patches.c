/* Convolution, and its filters' gradient: the tiles and products of `runnext.nn.patches`. */
#include <stdlib.h>
#include <string.h>

#include "windows.h"

enum { MATMUL, ADD };
enum { SHORT_RUN = 16 }; /* bytes, which are copied sooner than `memcpy` is called */

/* Whole images, whole rows of one image or part of one row, so it is a run of outputs. */
typedef struct {
    Box images;
    Slide down, across;
    word outputs;
    word groups, inputs, depth; /* a group's input channels, and the elements of its patch */
} Tile;

static Tile tile_at(const Piece *piece, const word *start, const word *extent)
{
    const WindowWords *words = words_of(piece);
    Box images = sliced(box_of(piece, 0), IMAGE, start[IMAGE], extent[IMAGE], 1);
    word groups = words->own[0], inputs = images.shape[CHANNEL] / groups;
    return (Tile){images,
                  part_of(words->down, start[ROW], extent[ROW]),
                  part_of(words->across, start[COLUMN], extent[COLUMN]),
                  extent[IMAGE] * extent[ROW] * extent[COLUMN],
                  groups,
                  inputs,
                  words->down.taps * words->across.taps * inputs};
}

/* One row of a patch, whose cells lie `step` bytes apart, and their channels `stride`. */
INLINE void copy_cells(char *to, const char *from, word cells, word step, word channels,
                       word stride, word size)
{
    word bytes = channels * size;
    bool is_dense = stride == size || channels == 1;
    if (is_dense && step == bytes && cells * bytes > SHORT_RUN)
        memcpy(to, from, cells * bytes);
    else if (is_dense && bytes > SHORT_RUN)
        for (word cell = 0; cell < cells; cell++)
            memcpy(to + cell * bytes, from + cell * step, bytes);
    else
        for (word channel = 0; channel < channels; channel++)
            for (word cell = 0; cell < cells; cell++)
                memcpy(to + cell * bytes + channel * size, from + cell * step + channel * stride,
                       size);
}

INLINE void gather_sized(const Tile *tile, const char *first, char *to, word size)
{
    const Box images = tile->images;
    const Slide down = tile->down, across = tile->across;
    word inputs = tile->inputs, cell = inputs * size, line = across.taps * cell;
    word step = min(across.dilation, images.shape[COLUMN]) * images.strides[COLUMN];
    for (word image = 0; image < images.shape[IMAGE]; image++) {
        for (word row = 0; row < down.outputs; row++) {
            word top = row * down.stride - down.before;
            Range high = inside(top, down.dilation, down.taps, images.shape[ROW]);
            for (word column = 0; column < across.outputs; column++, to += down.taps * line) {
                word left = column * across.stride - across.before;
                Range wide = inside(left, across.dilation, across.taps, images.shape[COLUMN]);
                if (high.count < down.taps || wide.count < across.taps)
                    memset(to, 0, down.taps * line);
                if (!wide.count)
                    continue;
                const char *from = first + image * images.strides[IMAGE] +
                                   (left + wide.first * across.dilation) * images.strides[COLUMN];
                for (word tap = high.first; tap < high.first + high.count; tap++)
                    copy_cells(to + tap * line + wide.first * cell,
                               from + (top + tap * down.dilation) * images.strides[ROW],
                               wide.count, step, inputs, images.strides[CHANNEL], size);
            }
        }
    }
}

/* A dense matrix with one group's patch of each output as a row. */
static void gather(const Tile *tile, word group, char *patches, word size)
{
    const char *first = tile->images.first + group * tile->inputs * tile->images.strides[CHANNEL];
    if (size == sizeof(float))
        gather_sized(tile, first, patches, sizeof(float));
    else
        gather_sized(tile, first, patches, sizeof(double));
}

static char *element_at(Box box, const word *index)
{
    for (word axis = 0; axis < AXES; axis++)
        box.first += index[axis] * box.strides[axis];
    return box.first;
}

/* The grid is the result. The own words are the groups, and whether a product may stream. With
 * several groups, a block has all channels. */
static int convolve(const Piece *piece)
{
    const word *start = piece->block->start, *extent = piece->block->extent;
    Tile tile = tile_at(piece, start, extent);
    Box filters = box_of(piece, 1), result = box_of(piece, 2);
    word size = words_of(piece)->size, columns = extent[CHANNEL] / tile.groups;
    word bytes = tile.outputs * tile.depth * size;
    char *patches = malloc(bytes + (tile.groups > 1) * tile.outputs * columns * size);
    if (!patches)
        return 1;
    Matrix target = {element_at(result, start), result.shape[CHANNEL] * size, size};
    /* As in NumPy's form, a group's product is dense, since BLAS rounds by the strides. */
    Matrix product = tile.groups > 1 ? (Matrix){patches + bytes, columns * size, size} : target;
    bool may_stream = words_of(piece)->own[1];
    int status = 0;
    for (word group = 0; !status && group < tile.groups; group++) {
        Box own = sliced(filters, CHANNEL, start[CHANNEL] + group * columns, columns, 1);
        gather(&tile, group, patches, size);
        Matrix a = {patches, tile.depth * size, size};
        Matrix b = {own.first, own.strides[COLUMN], own.strides[CHANNEL]};
        word m = tile.outputs, k = tile.depth;
        Attempt attempt = may_stream ? stream_product(a, b, product, m, k, columns) : DECLINED;
        status = attempt == DECLINED ? multiply(piece, MATMUL, a, b, product, m, k, columns)
                                     : attempt == OUT_OF_MEMORY;
        note_flags(piece, MATMUL);
        if (tile.groups > 1)
            copy_box(2, (word[]){tile.outputs, columns}, size,
                     target.first + group * columns * size, (word[]){target.down, size},
                     product.first, (word[]){product.down, size});
    }
    free(patches);
    return status;
}

/* Places the tile with this number, counting in C order. False if there are not so many. */
static bool find_tile(word number, const word *shape, const word *most, word *start, word *extent)
{
    for (word axis = COLUMN; axis >= IMAGE; axis--) {
        word count = (shape[axis] - 1) / most[axis] + 1;
        start[axis] = number % count * most[axis];
        extent[axis] = min(most[axis], shape[axis] - start[axis]);
        number /= count;
    }
    return !number;
}

/* Each group's matrix, one after another. */
static int correlate_tile(const Piece *piece, const word *start, const word *extent, char *patches,
                          char *term)
{
    Tile tile = tile_at(piece, start, extent);
    Box outputs = box_of(piece, 1);
    word size = words_of(piece)->size, columns = outputs.shape[CHANNEL] / tile.groups;
    int status = 0;
    for (word group = 0; !status && group < tile.groups; group++) {
        char *own = element_at(outputs, start) + group * columns * size;
        Matrix product = {term + group * tile.depth * columns * size, columns * size, size};
        gather(&tile, group, patches, size);
        status = multiply(piece, MATMUL, (Matrix){patches, size, tile.depth * size},
                          (Matrix){own, outputs.shape[CHANNEL] * size, size}, product, tile.depth,
                          tile.outputs, columns);
        note_flags(piece, MATMUL);
    }
    return status;
}

/* The grid is the partial sums, each over a tile or more. The own words are the groups and the
 * largest tile's extent. The outputs' gradient is dense. */
static int correlate(const Piece *piece)
{
    const WindowWords *words = words_of(piece);
    Box outputs = box_of(piece, 1), result = box_of(piece, 2);
    word partial = piece->block->start[0], partials = result.shape[ROW];
    word depth = result.shape[COLUMN], channels = result.shape[CHANNEL];
    word size = words->size, groups = words->own[0], bytes = depth * channels * size;
    word start[AXES] = {0}, extent[AXES];
    const word *shape = outputs.shape, *most = words->own + 1;
    word room = (1 + (groups > 1)) * bytes;
    char *term = malloc(room + most[IMAGE] * most[ROW] * most[COLUMN] * depth * size);
    if (!term)
        return 1;
    char *target = result.first + partial * bytes, *sum = groups > 1 ? term + bytes : target;
    int status = 0;
    for (word at = partial; !status && find_tile(at, shape, most, start, extent); at += partials) {
        status = correlate_tile(piece, start, extent, term + room, at == partial ? sum : term);
        if (!status && at != partial)
            status = call_loop(&piece->loops[ADD], (char *[]){sum, term, sum}, depth * channels,
                               (word[]){size, size, size});
        note_flags(piece, ADD);
    }
    word row = channels / groups * size;
    if (groups > 1)
        copy_box(3, (word[]){groups, depth, channels / groups}, size, target,
                 (word[]){row, channels * size, size}, sum, (word[]){depth * row, row, size});
    free(term);
    return status;
}

const Named patch_routines[] = {
    {"convolve", convolve}, {"correlate", correlate}, {NULL, NULL}};
