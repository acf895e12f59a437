/* A routine computes one block of an op that cannot be fused. `runnext.ops.routines` describes it.
 *
 * The block's slots point to its first element in each operand, and then in each result. */
#pragma once

#include "kernels.h"

typedef struct {
    const Block *block;
    Tiles *tiles;
    const Loop *loops;
    const word *words; /* each routine says what its own mean */
} Piece;

/* Returns 0, unless memory ran out. */
typedef int RoutineFunction(const Piece *piece);

extern const Named gather_routines[], join_routines[];
extern const Named product_routines[], softmax_routines[];
extern const Named patch_routines[], pool_routines[];

/* Puts the floating-point flags that have been raised since the last call down to that loop. */
void note_flags(const Piece *piece, word loop);

/* A routine with no loops may fail on its values. Its run goes on, and Python makes the error
 * from the report afterwards. Every block that reports must say the same. */
void report_failure(const Piece *piece, unsigned char operand, int64_t value);
bool has_failed(const Piece *piece);

typedef struct {
    char *first;
    word down, across; /* strides */
} Matrix;

/* `c` becomes the product of `a`, which is `m` by `k`, and `b`. `loop` is that of `matmul`. */
int multiply(const Piece *piece, word loop, Matrix a, Matrix b, Matrix c, word m, word k, word n);

typedef enum { MULTIPLIED, DECLINED, OUT_OF_MEMORY } Attempt;

/* Likewise for float32, faster than BLAS, and with other rounding. It declines what does not suit
 * it, and also whatever raises a floating-point flag, so that warnings are those of BLAS. It
 * clears this thread's flags. */
Attempt stream_product(Matrix a, Matrix b, Matrix c, word m, word k, word n);
