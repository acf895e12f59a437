/* Moving elements as they are: strided copies, and `where`. */
#include <inttypes.h>
#include <string.h>

#include "kernels.h"

/* A row shorter than this costs more to begin than to copy. */
enum { SHORT_ROW = 8 };
enum { CACHE_LINE = 64, FAR = 1024 };
enum { STRETCH = 32 }; /* elements that are passed over together */

/* One axis of a copy: its length, and its strides in the target and in the source. */
typedef struct {
    word count, to, from;
} CopyAxis;

INLINE void copy_sized(char *to, const char *from, CopyAxis outer, CopyAxis inner, word size)
{
    for (word row = 0; row < outer.count; row++) {
        char *restrict target = to + row * outer.to;
        const char *restrict source = from + row * outer.from;
        if (inner.to == size && inner.from == size) {
            memcpy(target, source, inner.count * size);
        } else if (inner.to == size && inner.from == 0) {
            for (word i = 0; i < inner.count; i++)
                memcpy(target + i * size, source, size);
        } else {
#pragma GCC unroll 4
            for (word i = 0; i < inner.count; i++)
                memcpy(target + i * inner.to, source + i * inner.from, size);
        }
    }
}

/* The processor does not see short rows coming that lie far apart. Asking for all of them at once
 * overlaps their misses. */
INLINE void prefetch_rows(const char *first, word rows, word stride, word bytes)
{
    if (imaxabs(stride) >= FAR && bytes > 0 && bytes <= FAR)
        for (word row = 0; row < rows; row++)
            for (word at = 0; at < bytes + CACHE_LINE; at += CACHE_LINE)
                __builtin_prefetch((const char *)((uintptr_t)first + row * stride + at), 0, 2);
}

static void copy_rows(char *to, const char *from, CopyAxis outer, CopyAxis inner, word size)
{
    prefetch_rows(from, outer.count, outer.from, inner.count * inner.from);
    prefetch_rows(to, outer.count, outer.to, inner.count * inner.to);
    switch (size) {
    case 1: copy_sized(to, from, outer, inner, 1); break;
    case 2: copy_sized(to, from, outer, inner, 2); break;
    case 4: copy_sized(to, from, outer, inner, 4); break;
    case 8: copy_sized(to, from, outer, inner, 8); break;
    case 16: copy_sized(to, from, outer, inner, 16); break;
    default: copy_sized(to, from, outer, inner, size);
    }
}

static void copy_axes(char *to, const char *from, const CopyAxis *axes, word rank, word size)
{
    if (rank == 2) {
        copy_rows(to, from, axes[0], axes[1], size);
        return;
    }
    for (word i = 0; i < axes->count; i++)
        copy_axes(to + i * axes->to, from + i * axes->from, axes + 1, rank - 1, size);
}

static word reach(CopyAxis axis) { return imaxabs(axis.to) + imaxabs(axis.from); }

void dense_strides(word rank, const word *extent, word size, word *strides)
{
    for (word axis = rank - 1; axis >= 0; axis--) {
        strides[axis] = size;
        size *= extent[axis];
    }
}

/* The two boxes do not overlap. */
void copy_box(word rank, const word *extent, word size, char *to, const word *to_strides,
              const char *from, const word *from_strides)
{
    CopyAxis axes[MAX_RANK + 2];
    axes[0] = axes[1] = (CopyAxis){1, 0, 0}; /* so that there are always two */
    CopyAxis *last = axes + 1, *longest = last;
    for (word axis = 0; axis < rank; axis++) {
        CopyAxis next = {extent[axis], to_strides[axis], from_strides[axis]};
        if (next.count == 1)
            continue;
        if (last->to == next.to * next.count && last->from == next.from * next.count)
            next.count *= last->count;
        else
            last++;
        *last = next;
        if (last->count >= longest->count)
            longest = last;
    }
    /* Long strides put many cache lines in one set, so rows are the axis with the shortest. */
    CopyAxis *best = longest;
    for (CopyAxis *axis = axes + 2; axis <= last; axis++)
        if (axis->count >= SHORT_ROW && reach(*axis) <= reach(*best))
            best = axis;
    CopyAxis row = *best;
    *best = *last;
    *last = row;
    CopyAxis *first = last - axes > 2 ? axes + 2 : last - 1;
    copy_axes(to, from, first, last - first + 1, size);
}

/* Unchanged elements are written to a spare place, because a branch on data is mispredicted. */
INLINE void update_row(char *to, word stride, const char *new, const char *old, word count,
                       word size)
{
    char spare[SCALAR_BYTES];
    for (word first = 0; first < count; first += STRETCH) {
        word end = first + STRETCH < count ? first + STRETCH : count;
        if (!memcmp(new + first * size, old + first * size, (end - first) * size))
            continue;
        for (word i = first; i < end; i++) {
            uintptr_t differs = -(uintptr_t)(memcmp(new + i * size, old + i * size, size) != 0);
            uintptr_t own = (uintptr_t)(to + i * stride) & differs;
            memcpy((char *)(own | ((uintptr_t)spare & ~differs)), new + i * size, size);
        }
    }
}

void store_changes(const Update *update, const Block *block)
{
    const word *strides = operand_of(block->grid, update->operand)->strides;
    word last = block->grid->rank - 1, size = update->size;
    word count = last < 0 ? 1 : block->extent[last], stride = last < 0 ? 0 : strides[last];
    for (word row = 0; row * count < block->count; row++) {
        char *to = block->slots[update->operand];
        for (word axis = last - 1, rest = row; axis >= 0; rest /= block->extent[axis--])
            to += rest % block->extent[axis] * strides[axis];
        const char *new = block->slots[update->slot] + row * count * size;
        const char *old = block->slots[update->old] + row * count * size;
        switch (size) {
        case 1: update_row(to, stride, new, old, count, 1); break;
        case 4: update_row(to, stride, new, old, count, 4); break;
        case 8: update_row(to, stride, new, old, count, 8); break;
        case 16: update_row(to, stride, new, old, count, 16); break;
        default: update_row(to, stride, new, old, count, size);
        }
    }
}

/* Its data is the size of an element. */
static int copy(LOOP_PARAMETERS)
{
    CopyAxis row = {*count, strides[1], strides[0]};
    copy_rows(args[1], args[0], (CopyAxis){1, 0, 0}, row, (word)data);
    return 0;
}

/* Its data is the size of an element. */
static int where(LOOP_PARAMETERS)
{
    for (word i = 0; i < *count; i++) {
        int side = 1 + !args[0][i * strides[0]];
        char *to = args[3] + i * strides[3], *from = args[side] + i * strides[side];
        memcpy(to, from, (size_t)data);
    }
    return 0;
}

static const uint8_t NONE[STRETCH];

/* Masks, because a branch on data is mispredicted. Each input is contiguous or uniform. Wide
 * elements are slow to load, so a stretch in which none is chosen is left unread. */
#define WHERE(bytes, Bits, Part)                                                            \
    INLINE void blend##bytes(char *const *args, word count, word yes_step, word no_step)    \
    {                                                                                       \
        const uint8_t *condition = (const uint8_t *)args[0];                                \
        const Bits *yes = (const Bits *)args[1], *no = (const Bits *)args[2];               \
        Bits *restrict out = (Bits *)args[3];                                               \
        for (word first = 0, end; first < count; first = end) {                             \
            end = bytes > 8 && first + STRETCH < count ? first + STRETCH : count;           \
            if (bytes > 8 && !memcmp(condition + first, NONE, end - first))                 \
                for (word i = first; i < end; i++)                                          \
                    out[i] = no[i * no_step];                                               \
            else                                                                            \
                for (word i = first; i < end; i++) {                                        \
                    Bits mask = (Bits){0} | (Part)(int8_t)-(condition[i] != 0);             \
                    out[i] = (yes[i * yes_step] & mask) | (no[i * no_step] & ~mask);        \
                }                                                                           \
        }                                                                                   \
    }                                                                                       \
    static int where##bytes(LOOP_PARAMETERS)                                                \
    {                                                                                       \
        if (!strides[0])                                                                    \
            return where(context, args, count, strides, data);                              \
        if (strides[1])                                                                     \
            strides[2] ? blend##bytes(args, *count, 1, 1) : blend##bytes(args, *count, 1, 0); \
        else                                                                                \
            strides[2] ? blend##bytes(args, *count, 0, 1) : blend##bytes(args, *count, 0, 0); \
        return 0;                                                                           \
    }

typedef uint64_t __attribute__((aligned(4))) Bits64; /* complex64 is aligned only so far */
typedef uint64_t __attribute__((vector_size(16), aligned(8))) Bits128;

WHERE(1, uint8_t, uint8_t)
WHERE(2, uint16_t, uint16_t)
WHERE(4, uint32_t, uint32_t)
WHERE(8, Bits64, uint64_t)
WHERE(16, Bits128, uint64_t)

const Named move_loops[] = {
    {"copy", copy},      {"where", where},    {"where 1", where1},   {"where 2", where2},
    {"where 4", where4}, {"where 8", where8}, {"where 16", where16}, {NULL, NULL},
};
