/* Products of float32 that read one factor where it lies.
 *
 * BLAS first copies both factors into an order of its own, and with few rows on the left that takes
 * as long as the arithmetic. Here a narrow panel of one factor is copied, and the other streams
 * past it. An element's terms are summed in one order, whatever its place and the layouts. */
#include "routines.h"

#ifdef __x86_64__
#include <fenv.h>
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define WIDE __attribute__((target("avx512f")))
#define WIDE_INLINE WIDE INLINE
#define UNROLLED _Pragma("GCC unroll 16")

/* A tile of the result is `ROWS` by up to `VECTORS` vectors, all in registers. */
enum { SIZE = sizeof(float), LANES = 16, VECTORS = 3, ROWS = 8, PANEL = VECTORS * LANES };
enum { CACHE_LINE = 64, ROWS_AHEAD = 16 };
enum {
    CHAIN = 256,           /* terms are summed apart in runs of so many, which limits rounding */
    MOST_TERMS = 4096,     /* so that a panel stays in the second-level cache */
    FEW_ROWS = 2 * PANEL,  /* of the left factor, which then makes the panels */
    MOST_REREAD = 1 << 20, /* elements; a larger factor would come from memory for each panel */
};

static char *at(Matrix x, word row, word column)
{
    return x.first + row * x.down + column * x.across;
}

static Matrix from(Matrix x, word row, word column)
{
    return (Matrix){at(x, row, column), x.down, x.across};
}

static Matrix transposed(Matrix x) { return (Matrix){x.first, x.across, x.down}; }

WIDE_INLINE __mmask16 first_lanes(word count) { return (1 << min(count, LANES)) - 1; }

/* It may point past the end of the array. */
WIDE_INLINE void prefetch(const char *base, word offset)
{
    __builtin_prefetch((const char *)((uintptr_t)base + offset), 0, 2);
}

/* Each round moves one bit of an element's row number into its lane number. */
WIDE_INLINE void transpose(__m512 rows[LANES])
{
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        __m512 mixed[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 ? high : low,
                                              rows[(i + LANES) / 2]);
        UNROLLED for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

/* The rows of `target` are contiguous, and so are either the rows or the columns of `source`.
 * If `pads`, each row is filled up to whole vectors, with zeros or with its last element. */
WIDE_INLINE void copy(Matrix target, Matrix source, word rows, word columns, bool pads)
{
    for (word row = 0; row < rows; row += source.across == SIZE ? 1 : LANES)
        for (word column = 0; column < columns; column += LANES) {
            __mmask16 taken = first_lanes(columns - column), stored = pads ? 0xffff : taken;
            if (source.across == SIZE) {
                prefetch(at(source, row, column), ROWS_AHEAD * source.down);
                __m512 values = _mm512_maskz_loadu_ps(taken, at(source, row, column));
                _mm512_mask_storeu_ps(at(target, row, column), stored, values);
                continue;
            }
            __m512 square[LANES];
            UNROLLED for (word i = 0; i < LANES; i++)
                square[i] = _mm512_maskz_loadu_ps(first_lanes(rows - row),
                                                  at(source, row, min(column + i, columns - 1)));
            transpose(square);
            UNROLLED for (word i = 0; i < LANES; i++)
                if (row + i < rows)
                    _mm512_mask_storeu_ps(at(target, row + i, column), stored, square[i]);
        }
}

/* Adds the terms from `begin` to `end` to the tile. Meanwhile the next tile's rows are fetched. */
WIDE_INLINE void add_chain(float *tile, const char *const rows[ROWS], word down, const float *panel,
                      word begin, word end, word vectors)
{
    __m512 sums[ROWS][VECTORS];
    UNROLLED for (word i = 0; i < ROWS; i++)
        UNROLLED for (word j = 0; j < vectors; j++)
            sums[i][j] = _mm512_setzero_ps();
    for (word line = begin; line < end; line += LANES) {
        UNROLLED for (word i = 0; i < ROWS; i++)
            prefetch(rows[i], ROWS * down + line * SIZE);
        for (word term = line, last = min(line + LANES, end); term < last; term++)
            UNROLLED for (word i = 0; i < ROWS; i++) {
                float factor;
                memcpy(&factor, rows[i] + term * SIZE, SIZE);
                UNROLLED for (word j = 0; j < vectors; j++) {
                    __m512 others = _mm512_load_ps(panel + (term * vectors + j) * LANES);
                    sums[i][j] = _mm512_fmadd_ps(_mm512_set1_ps(factor), others, sums[i][j]);
                }
            }
    }
    UNROLLED for (word i = 0; i < ROWS; i++)
        UNROLLED for (word j = 0; j < vectors; j++) {
            float *total = tile + i * PANEL + j * LANES;
            if (begin)
                sums[i][j] = _mm512_add_ps(_mm512_load_ps(total), sums[i][j]);
            _mm512_store_ps(total, sums[i][j]);
        }
}

/* Of the first `ROWS` rows of `a`. If its `height` is less, the last is repeated. */
WIDE static void multiply_tile(float *tile, Matrix a, word height, const float *panel, word k,
                               word vectors)
{
    const char *rows[ROWS];
    for (word i = 0; i < ROWS; i++)
        rows[i] = at(a, min(i, height - 1), 0);
    for (word begin = 0; begin < k; begin += CHAIN) {
        word end = min(begin + CHAIN, k);
        switch (vectors) {
        case 1: add_chain(tile, rows, a.down, panel, begin, end, 1); break;
        case 2: add_chain(tile, rows, a.down, panel, begin, end, 2); break;
        default: add_chain(tile, rows, a.down, panel, begin, end, VECTORS);
        }
    }
}

/* `a` streams, so its rows are contiguous. */
WIDE static void stream(Matrix a, Matrix b, Matrix c, word m, word k, word n, float *panel)
{
    _Alignas(CACHE_LINE) float tiles[LANES * PANEL];
    Matrix done = {(char *)tiles, PANEL * SIZE, SIZE};
    for (word column = 0, width; column < n; column += width) {
        /* A panel of one vector is slow, so the last four make two of two. */
        word left = (n - column + LANES - 1) / LANES, vectors = left == 4 ? 2 : min(left, VECTORS);
        width = min(n - column, vectors * LANES);
        Matrix packed = {(char *)panel, vectors * LANES * SIZE, SIZE};
        copy(packed, from(b, 0, column), k, width, true);
        for (word row = 0; row < m; row += LANES) {
            word height = min(m - row, LANES);
            for (word part = 0; part < height; part += ROWS)
                multiply_tile(tiles + part * PANEL, from(a, row + part, 0), height - part, panel, k,
                              vectors);
            if (c.across == SIZE)
                copy(from(c, row, column), done, height, width, false);
            else
                copy(transposed(from(c, row, column)), transposed(done), width, height, false);
        }
    }
}

/* Whether it beats OpenBLAS, as measured on Ice Lake. `swaps` if the right factor streams. */
static bool pays(Matrix b, word m, word k, word n, bool swaps)
{
    if (m < 2 || n < LANES / 2 || k < LANES || k > MOST_TERMS)
        return false;
    if (b.down == SIZE)
        return swaps || m * k <= MOST_REREAD;
    /* A panel takes a little of every row of `b`, which is slow, so more work must repay it. */
    return m * k <= MOST_REREAD && m >= 2 * LANES && k <= min(MOST_TERMS / 2, 2 * LANES * m);
}

Attempt stream_product(Matrix a, Matrix b, Matrix c, word m, word k, word n)
{
    bool swaps = b.down == SIZE && m <= FEW_ROWS && m < n;
    bool has_rows = a.across == SIZE && c.across == SIZE && (b.down == SIZE || b.across == SIZE);
    if (!has_rows || !pays(b, m, k, n, swaps) || !__builtin_cpu_supports("avx512f"))
        return DECLINED;
    char *memory = malloc(k * PANEL * SIZE + CACHE_LINE);
    if (!memory)
        return OUT_OF_MEMORY;
    float *panel = (float *)(memory + -(uintptr_t)memory % CACHE_LINE);
    feclearexcept(FE_ALL_EXCEPT);
    if (swaps)
        stream(transposed(b), transposed(a), transposed(c), n, k, m, panel);
    else
        stream(a, b, c, m, k, n, panel);
    bool is_flagged = fetestexcept(FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID);
    feclearexcept(FE_ALL_EXCEPT);
    free(memory);
    return is_flagged ? DECLINED : MULTIPLIED;
}
#else
Attempt stream_product(Matrix a, Matrix b, Matrix c, word m, word k, word n)
{
    (void)a, (void)b, (void)c, (void)m, (void)k, (void)n;
    return DECLINED;
}
#endif
