/* Running a tile: the walk over its blocks, their steps, and their floating-point flags. */
#include <fenv.h>
#include <stdlib.h>

#include "routines.h"

enum { ALIGNMENT = 64, PAUSE_TILES = 16 };
enum { REPORTED = FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID };

typedef enum { DONE, FAILED, FLAGGED } Outcome;

typedef struct {
    Block block;
    Tiles *tiles;
    char **args; /* for a compiled loop */
    word chunk;  /* within its span */
    bool is_first;
} Walk;

static word ceiling(word a, word b) { return (a + b - 1) / b; }

/* Clears this thread's flags, and returns them as NumPy's bits. */
static unsigned char take_flags(void)
{
    int raised = fetestexcept(REPORTED);
    if (!raised)
        return 0;
    feclearexcept(REPORTED);
    return (raised & FE_DIVBYZERO ? 1 : 0) | (raised & FE_OVERFLOW ? 2 : 0) |
           (raised & FE_UNDERFLOW ? 4 : 0) | (raised & FE_INVALID ? 8 : 0);
}

/* Follows every loop, since the flags belong to the thread and some of NumPy's loops clear them. */
static void record_flags(Tiles *tiles, word node)
{
    unsigned char raised = take_flags();
    if (!raised || node == NO_NODE)
        return;
    /* Reading first keeps the cache line shared. */
    if (raised & ~atomic_load_explicit(&tiles->flags[node], memory_order_relaxed))
        atomic_fetch_or_explicit(&tiles->flags[node], raised, memory_order_relaxed);
}

void note_flags(const Piece *piece, word loop) { record_flags(piece->tiles, loop); }

/* The report takes the place of flags: the operand's number plus one, and the value's bytes. */
void report_failure(const Piece *piece, unsigned char operand, int64_t value)
{
    atomic_uchar *report = piece->tiles->flags;
    atomic_store_explicit(report, operand + 1, memory_order_relaxed);
    for (size_t i = 0; i < sizeof value; i++)
        atomic_store_explicit(report + 1 + i, (uint64_t)value >> 8 * i, memory_order_relaxed);
}

bool has_failed(const Piece *piece)
{
    return atomic_load_explicit(piece->tiles->flags, memory_order_relaxed);
}

static int call_routine(const Routine *call, const Walk *walk)
{
    Piece piece = {&walk->block, walk->tiles, call->loops,
                   (const word *)(call->loops + call->loop_count)};
    return ((RoutineFunction *)call->function)(&piece);
}

static int call(const Call *call, const Block *block)
{
    char *args[MAX_LOOP_ARGS];
    for (word i = 0; i < call->arity; i++)
        args[i] = block->slots[call->rest[i]];
    word count = call->is_uniform ? 1 : block->count;
    return call_loop(&call->loop, args, count, call->rest + call->arity);
}

static void call_compiled(const Compiled *call, const Walk *walk)
{
    for (word i = 0; i < call->arity; i++)
        walk->args[i] = walk->block.slots[call->slots[i]];
    ((void (*)(char **, const word *))call->function)(walk->args, &walk->block.count);
}

static void move(const Move *move, const Walk *walk)
{
    const Block *block = &walk->block;
    word rank = block->grid->rank, dense[MAX_RANK];
    const word *strides = operand_of(block->grid, move->operand)->strides;
    char *memory = block->slots[move->operand] + walk->chunk * move->chunk_stride;
    char *packed = block->slots[move->slot];
    dense_strides(rank, block->extent, move->is_uniform ? 0 : move->size, dense);
    if (move->step.kind == GATHER)
        copy_box(rank, block->extent, move->size, packed, dense, memory, strides);
    else
        copy_box(rank, block->extent, move->size, memory, strides, packed, dense);
}

static Outcome run_steps(const word *next, const Walk *walk)
{
    for (;;) {
        const Step *step = (const Step *)next;
        next += step->length;
        switch (step->kind) {
        case CALL:
        case REDUCE: {
            int status = step->kind == CALL
                             ? call((const Call *)step, &walk->block)
                             : reduce_block((const Reduce *)step, &walk->block, walk->is_first);
            record_flags(walk->tiles, step->node);
            if (status)
                return FAILED;
            break;
        }
        case COMPILED:
            call_compiled((const Compiled *)step, walk);
            if (take_flags())
                return FLAGGED;
            break;
        case GATHER:
        case SCATTER:
            move((const Move *)step, walk);
            break;
        case UPDATE:
            store_changes((const Update *)step, &walk->block);
            break;
        case SHIFT:
            load_shifted((const Shift *)step, &walk->block);
            break;
        case ROUTINE:
            return call_routine((const Routine *)step, walk) ? FAILED : DONE;
        default:
            return DONE;
        }
    }
}

static void seek(Block *block, word number)
{
    const Axis *axes = block->grid->axes;
    for (word place = block->grid->rank - 1; place >= 0; place--) {
        word axis = axes[place].walk, blocks = ceiling(axes[axis].size, axes[axis].block);
        block->start[axis] = number % blocks * axes[axis].block;
        number /= blocks;
    }
}

static void advance(Block *block)
{
    const Axis *axes = block->grid->axes;
    for (word place = block->grid->rank - 1; place >= 0; place--) {
        word axis = axes[place].walk;
        if ((block->start[axis] += axes[axis].block) < axes[axis].size)
            return;
        block->start[axis] = 0;
    }
}

/* Measures the block at `start`, and points the operands' slots to it. */
static void enter(Block *block, char *const *origins)
{
    const Grid *grid = block->grid;
    word rank = grid->rank, moving = grid->moving;
    block->count = 1;
    for (word axis = 0; axis < rank; axis++) {
        word left = grid->axes[axis].size - block->start[axis];
        block->count *= block->extent[axis] = min(grid->axes[axis].block, left);
    }
    for (word i = 0; i < moving; i++) {
        const word *strides = operand_of(grid, i)->strides;
        word offset = 0;
        for (word axis = 0; axis < rank; axis++)
            offset += block->start[axis] * strides[axis];
        block->slots[i] = origins[i] + offset;
    }
}

/* Shrinks the block to its totals. */
static void drop_reduced_axes(Block *block)
{
    block->count = 1;
    for (word axis = 0; axis < block->grid->rank; axis++) {
        if (block->grid->axes[axis].index_stride)
            block->extent[axis] = 1;
        block->count *= block->extent[axis];
    }
}

/* Returns what to free. Both forms of the code share it, and so share a reduction's totals. */
static void *allocate_slots(Walk *walk, const Code *plain, const Code *fast)
{
    word first = plain->slots - plain->registers;
    word registers = max(plain->registers, fast->registers);
    word bytes = max(plain->register_bytes, fast->register_bytes);
    word table = (first + registers + fast->max_arity) * sizeof(char *);
    char *memory = malloc(table + ALIGNMENT + registers * bytes);
    if (!memory)
        return NULL;
    char **slots = walk->block.slots = (char **)memory;
    char *aligned = memory + table + -(uintptr_t)(memory + table) % ALIGNMENT;
    walk->args = slots + first + registers;
    for (word i = 0; i < walk->block.grid->operands; i++)
        slots[i] = walk->tiles->origins[i];
    for (word i = 0; i < registers; i++)
        slots[first + i] = aligned + i * bytes;
    return memory;
}

static const Code *choose_code(Stage *stage)
{
    const Code *compiled = atomic_load_explicit(&stage->compiled, memory_order_acquire);
    int pause = atomic_load_explicit(&stage->pause, memory_order_relaxed);
    if (pause)
        atomic_store_explicit(&stage->pause, pause - 1, memory_order_relaxed);
    return compiled && !pause ? compiled : stage->plain;
}

int run_tile(void *tiles, int64_t tile)
{
    Walk walk;
    walk.tiles = tiles;
    Stage *stage = walk.tiles->stage;
    const Grid *grid = walk.block.grid = stage->grid;
    const Code *plain = stage->plain, *code = choose_code(stage);
    void *memory = allocate_slots(&walk, plain, code);
    if (!memory)
        return 1;
    take_flags();

    word first = tile * grid->tile_chunks, end = min(first + grid->tile_chunks, grid->chunks);
    word span_chunks = ceiling(grid->span, grid->chunk_blocks);
    walk.chunk = first % span_chunks;
    seek(&walk.block, first / span_chunks * grid->span + walk.chunk * grid->chunk_blocks);
    Outcome outcome = DONE;
    for (word chunk = first; chunk < end && outcome == DONE; chunk++) {
        word blocks = min(grid->chunk_blocks, grid->span - walk.chunk * grid->chunk_blocks);
        for (word i = 0; i < blocks && outcome == DONE; i++) {
            enter(&walk.block, walk.tiles->origins);
            walk.is_first = i == 0;
            outcome = run_steps(code->steps, &walk);
            if (outcome == FLAGGED) {
                /* A warning has to name its op, so the block is repeated op by op. No input has
                 * been overwritten yet. More flags are likely, so the rest of the tile goes that
                 * way too, and if the very first block had one, so do the next tiles. */
                if (chunk == first && i == 0)
                    atomic_store_explicit(&stage->pause, PAUSE_TILES, memory_order_relaxed);
                code = plain;
                outcome = run_steps(code->steps, &walk);
            }
            advance(&walk.block);
        }
        if (code->finish && outcome == DONE) {
            drop_reduced_axes(&walk.block);
            outcome = run_steps(code->steps + code->finish, &walk);
        }
        if (++walk.chunk == span_chunks)
            walk.chunk = 0;
    }
    free(memory);
    return outcome != DONE;
}
