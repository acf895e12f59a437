/* One block of a matrix product: streamed, or else by NumPy's own loop, which calls BLAS. */
#include "routines.h"

int multiply(const Piece *piece, word loop, Matrix a, Matrix b, Matrix c, word m, word k, word n)
{
    /* As NumPy does, since the strides decide which BLAS function the loop calls. */
    word strides[] = {
        0, 0, 0,
        m > 1 ? a.down : 0, k > 1 ? a.across : 0,
        k > 1 ? b.down : 0, n > 1 ? b.across : 0,
        m > 1 ? c.down : 0, n > 1 ? c.across : 0,
    };
    return call_sized(&piece->loops[loop], (char *[]){a.first, b.first, c.first},
                      (word[]){1, m, k, n}, strides);
}

/* The grid is the result. The words are the inner axis's size and its stride in each factor, and
 * whether the product may stream. */
static int product(const Piece *piece)
{
    const Block *block = piece->block;
    word rows = block->grid->rank - 2, columns = rows + 1;
    const word *inner = piece->words, *strides[3];
    for (word i = 0; i < 3; i++)
        strides[i] = operand_of(block->grid, i)->strides;
    word m = block->extent[rows], n = block->extent[columns];
    bool may_stream = piece->words[3];
    int status = 0;
    for (word matrix = 0; !status && matrix < block->count / (m * n); matrix++) {
        char *at[] = {block->slots[0], block->slots[1], block->slots[2]};
        for (word axis = rows - 1, rest = matrix; axis >= 0; rest /= block->extent[axis--])
            for (word i = 0; i < 3; i++)
                at[i] += rest % block->extent[axis] * strides[i][axis];
        Matrix a = {at[0], strides[0][rows], inner[1]}, b = {at[1], inner[2], strides[1][columns]};
        Matrix c = {at[2], strides[2][rows], strides[2][columns]};
        Attempt attempt = may_stream ? stream_product(a, b, c, m, inner[0], n) : DECLINED;
        status = attempt == DECLINED ? multiply(piece, 0, a, b, c, m, inner[0], n)
                                     : attempt == OUT_OF_MEMORY;
    }
    note_flags(piece, 0);
    return status;
}

const Named product_routines[] = {{"product", product}, {NULL, NULL}};
