/* A kernel as `runnext.backends.native` encodes it. Python decides everything, and C trusts it.
 *
 * A stage cuts its axes into blocks that fit the first-level cache, and runs the same steps on
 * each. A tile is a run of blocks, which the scheduler hands to one thread.
 *
 * A step finds its data in slots. The first slots point to the operands, and the last to registers,
 * each of which holds one block with no gaps, in the order of the stage's axes.
 *
 * In a reduction, the inputs are "terms", the running results are "totals", and to "join" is to
 * apply the binary operation. */
#ifndef RUNNEXT_KERNELS_H
#define RUNNEXT_KERNELS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_RANK = 64, MAX_LOOP_ARGS = 8, SCALAR_BYTES = 32 };

/* The structs of words are read in place from Python's lists of numbers. */
typedef intptr_t word;

#define INLINE static inline __attribute__((always_inline))

static inline word min(word a, word b) { return a < b ? a : b; }
static inline word max(word a, word b) { return a > b ? a : b; }

/* NumPy's `PyArrayMethod_StridedLoop`. Ours have that form too. */
#define LOOP_PARAMETERS                                                          \
    __attribute__((unused)) void *context, char *const *args, const word *count, \
        __attribute__((unused)) const word *strides, __attribute__((unused)) void *data
typedef int LoopFunction(LOOP_PARAMETERS);

typedef struct {
    word function, context, data;
} Loop;

/* A loop or a routine of ours, which Python finds by name. Each table ends with a null name. */
typedef struct {
    const char *name;
    void *function;
} Named;

extern const Named cast_loops[], erf_loops[], half_loops[], move_loops[], power_loops[],
    search_loops[];

/* A loop over matrices has more sizes than its count. */
static inline int call_sized(const Loop *loop, char *const *args, const word *sizes,
                             const word *strides)
{
    LoopFunction *function = (LoopFunction *)loop->function;
    return function((void *)loop->context, args, sizes, strides, (void *)loop->data);
}

static inline int call_loop(const Loop *loop, char *const *args, word count, const word *strides)
{
    return call_sized(loop, args, &count, strides);
}

/* Steps. */

enum { END, CALL, COMPILED, GATHER, SCATTER, SHIFT, REDUCE, UPDATE, ROUTINE };
enum { NO_NODE = -1, NO_SLOT = -1 };

typedef struct {
    word kind;
    word length; /* in words */
    word node;   /* whose floating-point flags it raises */
} Step;

typedef struct {
    Step step;
    Loop loop;
    word is_uniform; /* one element stands for the block */
    word arity;
    word rest[]; /* the slots, and then their strides */
} Call;

typedef struct {
    Step step;
    word function, arity;
    word slots[];
} Compiled;

/* A gather or a scatter, between an operand and the block in a slot. */
typedef struct {
    Step step;
    word operand, slot, size, is_uniform;
    word chunk_stride; /* each chunk of a reduction may have a place of its own in the operand */
} Move;

/* A scatter of only those elements in `slot` that differ from the ones in `old`. It serves a store
 * through a mask, where another thread may own the other elements. */
typedef struct {
    Step step;
    word operand, slot, old, size;
} Update;

enum { CONSTANT, EDGE, REFLECT, SYMMETRIC, WRAP };

typedef struct {
    Step step;
    word operand, size, mode;
    word is_contiguous; /* a block that lies inside the operand needs no copy */
    word result;        /* the slot that is pointed to the operand or to `spare` */
    word spare, fill, fill_is_uniform;
    struct {
        word before, size;
    } axes[];
} Shift;

/* How terms are joined: as is quickest, strictly one after another, or as NumPy's iterator does. */
enum { ANY_ORDER, IN_TURN, AS_NUMPY };

/* Joins a block's terms into `totals`, which has one element for each that the block keeps. */
typedef struct {
    Step step;
    Loop join;
    word search; /* for argmin and argmax, a loop that places the extremes of `join`; or 0 */
    word terms, totals;
    word arranged, halves, extremes; /* registers to work in */
    word identity; /* with none, joining a term twice must do no harm */
    word size;     /* of a term */
    word order;
} Reduce;

/* A stage with one of these has no other step. See routines.h. */
typedef struct {
    Step step;
    word function, loop_count;
    Loop loops[]; /* its words follow */
} Routine;

typedef struct {
    word slots, registers, register_bytes;
    word max_arity;
    word finish; /* where the steps begin that follow a chunk, in words; 0 if there are none */
    word steps[];
} Code;

/* Stages. */

typedef struct {
    word size, block;
    word index_stride; /* among the terms of a reduction; 0 if the axis is kept */
    word walk;         /* the axis that has this place as blocks are counted: kept ones first */
} Axis;

enum { IN_SCALARS = -1, IN_PARTIALS = -2 };

typedef struct {
    word base; /* the number of an address, or one of the above */
    word offset;
    word strides[];
} Operand;

/* A chunk is a run of blocks with the same totals. With no reduction it is one block. */
typedef struct {
    word rank, operands;
    word moving;       /* how many of the first operands have slots that follow the block */
    word span;         /* blocks with the same totals */
    word chunk_blocks; /* a span is cut into chunks of this many */
    word chunks, tile_chunks;
    Axis axes[]; /* slowest first; the operands follow */
} Grid;

static inline const Operand *operand_of(const Grid *grid, word index)
{
    return (const Operand *)((const word *)(grid->axes + grid->rank) + index * (2 + grid->rank));
}

/* Shared by all runs of a kernel. */
typedef struct {
    Grid *grid;
    Code *plain;
    _Atomic(Code *) compiled; /* any thread may set it; the stage keeps each alive */
    atomic_int pause;         /* tiles that are yet to do without it; a hint, so updates may race */
} Stage;

/* One run of a stage. Only `flags` changes after it is made. */
typedef struct {
    int (*run)(void *self, int64_t tile); /* first, for the scheduler */
    Stage *stage;
    atomic_uchar *flags; /* by node; any tile adds to them */
    char *origins[];     /* each operand's first element */
} Tiles;

/* Where a tile is. */
typedef struct {
    const Grid *grid;
    char **slots;
    word count; /* of elements */
    word start[MAX_RANK], extent[MAX_RANK];
} Block;

int run_tile(void *tiles, int64_t tile);

void dense_strides(word rank, const word *extent, word size, word *strides);
void copy_box(word rank, const word *extent, word size, char *to, const word *to_strides,
              const char *from, const word *from_strides);
void store_changes(const Update *update, const Block *block);
void load_shifted(const Shift *shift, const Block *block);
int reduce_block(const Reduce *reduce, const Block *block, bool is_first);

#endif
