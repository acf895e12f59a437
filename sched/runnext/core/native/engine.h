/* Matching threads with jobs. A *caller* works on its own job until that ends. A *helper* is one of
 * the executor's parked threads, and works on any job until Python unparks its parker. An
 * *external* caller holds no worker. A *vacancy* is an idle worker, whose place a helper or an
 * external caller takes. A *spinner* is a helper that polls briefly for work before it sleeps.
 *
 * Why no wake-up is lost
 * ----------------------
 * Each case is a write and then a read, against a write and then a read. All four are sequentially
 * consistent, so at least one side sees the other's write.
 *
 * A producer (1) puts work in a lane or the global queue, and then (2) calls `offer`. Moving work
 * between queues counts as (1), and so does releasing a lane while there is work.
 *
 * A caller (a) counts itself in `sleeping_callers`, (b) looks for work and for the job's end, and
 * only then sleeps, all under the job's mutex. If (b) missed either, then (2) or `job_end` sees the
 * count, and takes the mutex before it signals. So a job ends even if no helper ever comes: work is
 * either in the lane of a thread that will run it, or was offered to a caller.
 *
 * A producer wakes no helper if enough are spinning, or none sleeps, or there is no vacancy. Each
 * of those excuses ends with `review`, which looks at every job: a spinner calls it after it has
 * stopped spinning, a helper after it has joined the sleepers, and anyone after making a vacancy.
 * A helper that is woken counts as spinning, so one wake-up leads to the next.
 *
 * Whoever unparks a helper sets `is_notified` and then reads `is_working`. A helper sets
 * `is_working` and then, before every tile, reads `is_notified`. So either the helper leaves at
 * once, or the other thread sees that it may be inside a tile, and unparks another.
 *
 * A helper's mutex is taken after the engine's, and that after a job's.
 */

#pragma once

#include "job.h"

/* How long a thread without work spins, so that the next job finds it awake. It is about the time
 * between two statements of a Python loop, and a few times that of a wake-up. */
#ifndef SPIN_NANOSECONDS
#define SPIN_NANOSECONDS 100000
#endif

typedef struct Helper Helper;

struct Helper {
    Engine *engine;
    Condition condition;
    atomic_bool is_notified;    /* anyone raises it, and its thread lowers it */
    atomic_bool is_working; /* written by its thread */
    /* Under the engine's mutex: */
    atomic_bool is_recruited; /* it was taken off the sleepers, with a vacancy, as a spinner */
    Helper *next;
    /* Its thread's own: */
    Lane *lane;
    bool fills_vacancy;
};

struct Engine {
    /* Fixed: */
    int workers, cores;
    unsigned generation;
    bool is_shuffled;
    /* Idle workers, less helpers and external callers. Below 0, a helper leaves. Read per tile. */
    atomic_int vacancies;

    _Alignas(CACHE_LINE) atomic_int spinners;
    atomic_uint offers; /* changes when spinners should look at the jobs again */

    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
    /* Written under the mutex: */
    Job *_Atomic jobs;        /* those with callers and room for a helper, oldest first */
    Helper *_Atomic sleepers; /* the last to sleep is the first to wake */

    _Alignas(CACHE_LINE) _Atomic uint64_t seed; /* moves on with each job */
    _Atomic uint64_t jobs_run, tiles_run, steals, slot_hits, nodes_run;
};

/* engine.c */

/* NULL if memory ran out. All of its workers are idle. */
Engine *engine_new(int workers, int cores, bool is_shuffled, uint64_t seed);
void engine_free(Engine *engine);
/* In a forked child its threads are gone, and its mutexes may be held for ever. */
bool engine_is_inherited(const Engine *engine);
/* A worker is taken for Python tasks or an external caller, and is given back. */
void engine_occupy(Engine *engine);
void engine_vacate(Engine *engine);
/* Whether a core is free for a thread that has nothing to do. */
bool engine_may_spin(const Engine *engine);
void engine_add_job(Engine *engine, Job *job);
void engine_remove_job(Engine *engine, Job *job);
/* A lane of some job that has work, with a reference to that job. NULL if there is none. */
Lane *engine_find_lane(Engine *engine);
void engine_add_sleeper(Engine *engine, Helper *helper);
/* True if it has been recruited meanwhile. */
bool engine_remove_sleeper(Engine *engine, Helper *helper);
/* Call after making about this many tiles available to other threads. */
void offer(Job *job, uint32_t tiles);
void review(Engine *engine);
void wake_callers(Job *job);

/* helper.c */

void helper_init(Helper *helper, Engine *engine);
void helper_destroy(Helper *helper);
/* An unpark that comes early is kept. */
void helper_unpark(Helper *helper);
/* Sleeps and helps until it is notified. False if the deadline found it asleep. */
bool helper_wait(Helper *helper, int64_t deadline);
