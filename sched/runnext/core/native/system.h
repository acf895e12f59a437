/* What the queues need of the operating system. */

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define CACHE_LINE 64
#define NEVER INT64_MAX

/* A mutex and its condition variable. No thread takes the GIL while it holds one. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Condition;

void condition_init(Condition *condition);
void condition_destroy(Condition *condition);
/* Call with the mutex held. It may return early. */
void condition_wait(Condition *condition, int64_t deadline);
/* Call without the mutex, after the change that the sleepers wait for. */
void condition_wake_all(Condition *condition);

/* Monotonic, in nanoseconds. */
int64_t clock_now(void);

/* One turn of a spin. */
void spin_once(unsigned turn);

/* How many forks lie between this process and the first call. */
unsigned fork_generation(void);

uint32_t random_below(uint64_t *state, uint32_t bound);
void shuffle(uint64_t *state, uint32_t *items, uint32_t count);
