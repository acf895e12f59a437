/* A job is a graph of nodes, each of independent tiles. A thread that works on it holds one of its
 * lanes: a `runnext` slot, a run queue of ready nodes, and a range of tiles of one node.
 *
 * Nothing is shared for each tile, since a range is one word in its owner's cache line. Yet a thief
 * can take the rest of the range while its owner is inside a long tile. */

#pragma once

#include <limits.h>

#include "range.h"
#include "run_queue.h"

#define NO_NODE UINT32_MAX
#define MAX_TILES (UINT32_MAX - 1) /* of a whole job */
#define TILE_INTERRUPTED INT_MIN   /* from `run`: the thread stops, and the tile is run again */

typedef struct Engine Engine;
typedef struct Job Job;

/* The start of a node's work. Any other result but 0 means that memory ran out. */
typedef struct {
    int (*run)(void *self, int64_t tile);
} Work;

typedef enum { UNDECIDED, SUCCEEDED, CANCELLED, OUT_OF_MEMORY, FAILED } Outcome;

typedef struct {
    /* Fixed once the job is sealed: */
    Work *work;
    uint32_t first_tile, tiles;
    uint32_t first_successor, successors; /* a part of the job's array */

    uint32_t next; /* in the global queue, under the job's mutex */
    _Atomic uint32_t inputs_left, tiles_left; /* whoever takes one to 0 acts on that */
    _Atomic int64_t nanoseconds;
} Node;

typedef struct {
    uint32_t from, to;
} Edge;

typedef struct {
    uint64_t tiles, steals, slot_hits, nodes;
} Counts;

/* A time for which one thread ran a timed job's tiles. */
typedef struct {
    pthread_t thread;
    int64_t start, end;
} Stretch;

typedef struct {
    /* Written for every tile, so it has a cache line to itself. */
    _Alignas(CACHE_LINE) Range range;
    _Alignas(CACHE_LINE) RunQueue queue;
    atomic_bool is_held;
    /* The rest belongs to its holder. The counts and stretches are read once the job ends. */
    _Alignas(CACHE_LINE) Job *job;
    uint32_t runnext; /* nobody steals it, since the holder takes it at once or queues it */
    uint64_t random;
    Counts counts;
    Stretch *stretches;
    size_t stretch_count, stretch_capacity;
} Lane;

struct Job {
    /* Set by its maker, before it is sealed: */
    Node *nodes;
    uint32_t node_count;
    bool is_timed;
    bool may_block; /* its tiles do more than compute, so more threads than cores may be of use */
    void *owner;    /* keeps the works alive */
    void (*release_owner)(void *owner);

    /* Fixed once it is sealed: */
    uint32_t *successors;
    uint32_t width; /* no more tiles than this are ever ready at once */

    /* Fixed by the first caller, under the mutex: */
    Engine *engine;
    Lane *lanes;
    uint32_t lane_count;
    uint32_t thread_limit; /* helpers join only while fewer lanes are held */

    _Atomic Outcome outcome; /* the first to decide it wins */
    atomic_bool has_ended;   /* every tile has returned, or was skipped */
    atomic_int callers;      /* written under the mutex */

    /* Every tile reads the fields above, so those that are written often lie apart. */
    _Alignas(CACHE_LINE) _Atomic uint32_t thread_count; /* how many lanes are held */
    _Atomic uint32_t sinks_left;                /* unfinished nodes that have no successor */
    atomic_int references;                      /* its maker's, and one for each helper */

    Condition condition; /* callers sleep on it */
    /* Written under its mutex: */
    atomic_int sleeping_callers;
    _Atomic uint32_t global_length;
    uint32_t global_head, global_tail;
    bool holds_owner; /* for helpers that were inside tiles when the last caller left */

    /* Under the engine's mutex: */
    Job *next;
    atomic_int helpers; /* but lowered under the job's */
};

/* job.c */

/* NULL if memory ran out. Set each node's `work` and `tiles`, and then seal it. */
Job *job_new(uint32_t node_count);
/* Edges run from earlier nodes to later ones. False if memory ran out. */
bool job_seal(Job *job, const Edge *edges, uint32_t edge_count);
void job_release(Job *job);
/* Skips all tiles that have not begun. False if the outcome was decided already. */
bool job_decide(Job *job, Outcome outcome);
void job_end(Job *job);
bool job_has_work(Job *job);
Node *job_node_of(Job *job, uint32_t tile);
void global_put(Job *job, const uint32_t *batch, uint32_t count);
/* Takes one lane's share, of at most half a queue. Returns how many. */
uint32_t global_take(Job *job, uint32_t *batch);

/* lane.c */

typedef enum { RAN_DRY, STOPPED, INTERRUPTED } Halt;
typedef bool (*MustStop)(void *thread);

/* False if memory ran out. */
bool lanes_create(Job *job, uint32_t count, uint64_t seed);
/* NULL if `limit` lanes are held already. */
Lane *lane_acquire(Job *job, uint32_t limit);
/* Work may be left in it, for thieves and for its next holder. */
void lane_release(Lane *lane);
/* Runs tiles while it finds any, and asks `must_stop` before each. */
Halt lane_work(Lane *lane, MustStop must_stop, void *thread);

/* caller.c */

/* A job stays with the engine of its first caller. False if memory ran out. */
bool job_enter(Job *job, Engine *engine);
/* Works and waits until the job ends or the deadline passes. An external caller holds no worker. */
Halt job_take_part(Job *job, bool is_external, int64_t deadline);
/* True if the job now has the caller's reference to its owner, and will release that itself. */
bool job_leave(Job *job);
