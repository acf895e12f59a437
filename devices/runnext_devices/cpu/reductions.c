/* Reducing one block into its totals. The order of terms follows from the block's shape alone. */
#include <string.h>

#include "kernels.h"

enum {
    LONG_ROW = 16, /* terms that repay a call for each total */
    FEW_ROWS = 4,  /* that are not worth halving */
};

/* A block as a matrix, with `depth` terms for each of `width` totals. */
typedef struct {
    char *first;
    word width, depth;
    word total_stride, term_stride;
} Terms;

static bool is_reduced(const Block *block, word axis)
{
    return block->grid->axes[axis].index_stride != 0;
}

/* Where kept and reduced axes alternate, a copy puts the reduced ones first. */
static Terms arrange(const Reduce *reduce, const Block *block)
{
    word rank = block->grid->rank, size = reduce->size;
    word width = 1, depth = 1, changes = 0, last = -1;
    for (word axis = 0; axis < rank; axis++) {
        if (block->extent[axis] == 1)
            continue;
        *(is_reduced(block, axis) ? &depth : &width) *= block->extent[axis];
        changes += last >= 0 && is_reduced(block, axis) != is_reduced(block, last);
        last = axis;
    }
    char *first = block->slots[reduce->terms];
    if (changes > 1) {
        word from[MAX_RANK], to[MAX_RANK], next[2] = {size, width * size};
        dense_strides(rank, block->extent, size, from);
        for (word axis = rank - 1; axis >= 0; axis--) {
            to[axis] = next[is_reduced(block, axis)];
            next[is_reduced(block, axis)] *= block->extent[axis];
        }
        copy_box(rank, block->extent, size, block->slots[reduce->arranged], to, first, from);
        first = block->slots[reduce->arranged];
    } else if (last >= 0 && is_reduced(block, last)) {
        return (Terms){first, width, depth, depth * size, size};
    }
    return (Terms){first, width, depth, size, width * size};
}

/* One call for each total. Given these strides, NumPy's loops reduce, and sum pairwise. */
static int join_along(const Reduce *reduce, Terms terms, char *totals)
{
    int status = 0;
    for (word i = 0; i < terms.width; i++) {
        char *total = totals + i * reduce->size;
        char *args[] = {total, terms.first + i * terms.total_stride, total};
        status |= call_loop(&reduce->join, args, terms.depth, (word[]){0, terms.term_stride, 0});
    }
    return status;
}

/* One call for each term. */
static int join_across(const Reduce *reduce, Terms terms, char *totals)
{
    int status = 0;
    word strides[] = {reduce->size, terms.total_stride, reduce->size};
    for (word i = 0; i < terms.depth; i++) {
        char *args[] = {totals, terms.first + i * terms.term_stride, totals};
        status |= call_loop(&reduce->join, args, terms.width, strides);
    }
    return status;
}

/* Joins the last half of the rows to the first, in `spare`: long calls, and a pairwise sum. */
static int halve(const Reduce *reduce, Terms *terms, char *spare)
{
    word half = terms->depth / 2, left = terms->depth - half, row = terms->term_stride;
    if (left > half && terms->first != spare)
        memcpy(spare + half * row, terms->first + half * row, row);
    char *args[] = {terms->first, terms->first + left * row, spare};
    word strides[] = {reduce->size, reduce->size, reduce->size};
    terms->first = spare;
    terms->depth = left;
    return call_loop(&reduce->join, args, half * terms->width, strides);
}

static int join_all(const Reduce *reduce, char **slots, Terms terms, char *totals, bool is_first)
{
    if (is_first) {
        bool has_identity = reduce->identity != NO_SLOT;
        const char *start = has_identity ? slots[reduce->identity] : terms.first;
        word stride = has_identity ? 0 : terms.total_stride;
        copy_box(1, &terms.width, reduce->size, totals, &reduce->size, start, &stride);
    }
    bool has_dense_rows = terms.term_stride == reduce->size;
    if (reduce->order == AS_NUMPY)
        return (has_dense_rows ? join_along : join_across)(reduce, terms, totals);
    if (reduce->order == IN_TURN)
        return (terms.depth >= terms.width ? join_along : join_across)(reduce, terms, totals);
    if (has_dense_rows)
        return (terms.depth >= LONG_ROW ? join_along : join_across)(reduce, terms, totals);
    int status = 0;
    while (terms.depth > FEW_ROWS)
        status |= halve(reduce, &terms, slots[reduce->halves]);
    return status | join_across(reduce, terms, totals);
}

/* NumPy's vector loop finds each extreme. Its index is sought only if it beats the best so far. */
static int search(const Reduce *reduce, const Block *block, Terms terms, bool is_first)
{
    char *extremes = terms.depth > 1 ? block->slots[reduce->extremes] : terms.first;
    if (terms.depth > 1 && join_all(reduce, block->slots, terms, extremes, true))
        return -1;
    word index = 0;
    for (word axis = 0; axis < block->grid->rank; axis++)
        index += block->start[axis] * block->grid->axes[axis].index_stride;
    char *args[] = {terms.first, extremes, block->slots[reduce->totals]};
    word counts[] = {terms.width, terms.depth, index, is_first};
    word strides[] = {terms.total_stride, terms.term_stride};
    return ((LoopFunction *)reduce->search)(NULL, args, counts, strides, NULL);
}

int reduce_block(const Reduce *reduce, const Block *block, bool is_first)
{
    Terms terms = arrange(reduce, block);
    if (reduce->search)
        return search(reduce, block, terms, is_first);
    return join_all(reduce, block->slots, terms, block->slots[reduce->totals], is_first);
}
