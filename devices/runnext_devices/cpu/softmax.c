/* `softmax` and its logarithm on contiguous rows, in the calls that NumPy would make. */
#include <stdlib.h>
#include <string.h>

#include "routines.h"

enum { MAXIMUM, SHIFT_DOWN, EXP, SUM, SCALE, LOG };

/* Combines each row with its own one of `values`. */
static int along_rows(const Piece *piece, word loop, char *from, char *values, char *to)
{
    word length = piece->words[0], size = piece->words[1];
    int status = 0;
    for (word row = 0; row < piece->block->count; row++) {
        char *args[] = {from + row * length * size, values + row * size, to + row * length * size};
        status |= call_loop(&piece->loops[loop], args, length, (word[]){size, 0, size});
    }
    note_flags(piece, loop);
    return status;
}

/* Joins each row into its total, less its first `skipped` terms. */
static int reduce_rows(const Piece *piece, word loop, char *from, char *totals, word skipped)
{
    word length = piece->words[0], size = piece->words[1];
    int status = 0;
    for (word row = 0; length > skipped && row < piece->block->count; row++) {
        char *total = totals + row * size;
        char *args[] = {total, from + (row * length + skipped) * size, total};
        status |= call_loop(&piece->loops[loop], args, length - skipped, (word[]){0, size, 0});
    }
    note_flags(piece, loop);
    return status;
}

static int map(const Piece *piece, word loop, char *from, char *to, word count)
{
    word size = piece->words[1];
    int status = call_loop(&piece->loops[loop], (char *[]){from, to}, count, (word[]){size, size});
    note_flags(piece, loop);
    return status;
}

/* The grid is the rows. The words are their length, an element's size, and if it is the log. */
static int softmax(const Piece *piece)
{
    word rows = piece->block->count, length = piece->words[0], size = piece->words[1];
    bool as_log = piece->words[2];
    char *source = piece->block->slots[0], *target = piece->block->slots[1];
    char *totals = malloc(rows * size * (1 + as_log * length));
    if (!totals)
        return 1;
    char *powers = as_log ? totals + rows * size : target;
    for (word row = 0; row < rows; row++)
        memcpy(totals + row * size, source + row * length * size, size);
    int status = reduce_rows(piece, MAXIMUM, source, totals, 1);
    status |= along_rows(piece, SHIFT_DOWN, source, totals, target);
    status |= map(piece, EXP, target, powers, rows * length);
    memset(totals, 0, rows * size);
    status |= reduce_rows(piece, SUM, powers, totals, 0);
    if (as_log)
        status |= map(piece, LOG, totals, totals, rows);
    status |= along_rows(piece, SCALE, target, totals, target);
    free(totals);
    return status;
}

const Named softmax_routines[] = {{"softmax", softmax}, {NULL, NULL}};
