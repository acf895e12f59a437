/* Go's bounded run queue, of nodes. Its owner adds at the tail, and anyone takes from the head. */

#pragma once

#include "system.h"

#ifndef QUEUE_SIZE
#define QUEUE_SIZE 256 /* a power of two; tests shrink it to reach overflow */
#endif
#define HALF_QUEUE (QUEUE_SIZE / 2)

typedef struct {
    _Atomic uint32_t head; /* whoever moves it owns the cells that it passed */
    _Atomic uint32_t tail; /* written by the owner */
    _Atomic uint32_t cells[QUEUE_SIZE];
} RunQueue;

void queue_init(RunQueue *queue);
bool queue_is_empty(RunQueue *queue);
/* For the owner. False if it is full. */
bool queue_put(RunQueue *queue, uint32_t node);
/* Take the older half, rounded up, but no more than `most`. Returns how many. */
uint32_t queue_take(RunQueue *queue, uint32_t *batch, uint32_t most);
