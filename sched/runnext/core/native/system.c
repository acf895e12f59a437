#ifndef __APPLE__
#define _POSIX_C_SOURCE 200809L
#endif

#include "system.h"

#include <sched.h>
#include <time.h>

#define BILLION 1000000000
#define PAUSES_PER_TURN 8
#define TURNS_PER_YIELD 32

void condition_init(Condition *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init(&condition->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&condition->mutex, NULL);
}

void condition_destroy(Condition *condition)
{
    pthread_cond_destroy(&condition->changed);
    pthread_mutex_destroy(&condition->mutex);
}

void condition_wait(Condition *condition, int64_t deadline)
{
    if (deadline == NEVER) {
        pthread_cond_wait(&condition->changed, &condition->mutex);
        return;
    }
#ifdef __APPLE__
    int64_t left = deadline - clock_now();
    struct timespec span = {left / BILLION, left % BILLION};
    if (left > 0)
        pthread_cond_timedwait_relative_np(&condition->changed, &condition->mutex, &span);
#else
    struct timespec until = {deadline / BILLION, deadline % BILLION};
    pthread_cond_timedwait(&condition->changed, &condition->mutex, &until);
#endif
}

void condition_wake_all(Condition *condition)
{
    /* A sleeper that missed the change holds the mutex until it waits. */
    pthread_mutex_lock(&condition->mutex);
    pthread_mutex_unlock(&condition->mutex);
    pthread_cond_broadcast(&condition->changed);
}

int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * BILLION + now.tv_nsec;
}

void spin_once(unsigned turn)
{
    /* The thread that has the work may be waiting for this very core. */
    if (turn % TURNS_PER_YIELD == TURNS_PER_YIELD - 1)
        sched_yield();
    for (int i = 0; i < PAUSES_PER_TURN; i++) {
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

static unsigned generation; /* written only in a child, while it has one thread */

static void count_fork(void) { generation++; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

unsigned fork_generation(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return generation;
}

/* SplitMix64, whose streams differ even for neighbouring seeds. */
uint32_t random_below(uint64_t *state, uint32_t bound)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (uint32_t)((bits >> 32) * bound >> 32);
}

void shuffle(uint64_t *state, uint32_t *items, uint32_t count)
{
    for (; count > 1; count--) {
        uint32_t chosen = random_below(state, count), item = items[chosen];
        items[chosen] = items[count - 1];
        items[count - 1] = item;
    }
}
