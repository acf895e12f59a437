/* Which tile a thread runs next, and what its end readies. */

#include <sched.h>
#include <stdlib.h>

#include "engine.h"

#define SHUFFLED_YIELD_ODDS 8
#define SHORTEST_BREAK_NANOSECONDS 20000

/* A tile that this thread alone may run. The rest of its range is in the lane. */
typedef struct {
    Node *node;
    uint32_t tile;
} OwnedTile;

bool lanes_create(Job *job, uint32_t count, uint64_t seed)
{
    job->lanes = aligned_alloc(CACHE_LINE, count * sizeof(Lane));
    if (!job->lanes)
        return false;
    job->lane_count = count;
    for (uint32_t i = 0; i < count; i++) {
        Lane *lane = &job->lanes[i];
        atomic_init(&lane->range, 0);
        queue_init(&lane->queue);
        atomic_init(&lane->is_held, false);
        lane->job = job;
        lane->runnext = NO_NODE;
        lane->random = seed + i;
        lane->counts = (Counts){0};
        lane->stretches = NULL;
        lane->stretch_count = lane->stretch_capacity = 0;
    }
    return true;
}

Lane *lane_acquire(Job *job, uint32_t limit)
{
    uint32_t threads = job->thread_count;
    do {
        if (threads >= limit)
            return NULL;
    } while (!atomic_compare_exchange_weak(&job->thread_count, &threads, threads + 1));
    /* A lane is free before the count falls, so there is one. */
    for (uint32_t i = threads;; i = (i + 1) % job->lane_count)
        if (!atomic_exchange(&job->lanes[i].is_held, true))
            return &job->lanes[i];
}

/* With `shuffle=`, the engine makes Go's random scheduling choices from the seed. */
static void maybe_shuffle(Lane *lane, uint32_t *batch, uint32_t count)
{
    if (lane->job->engine->is_shuffled)
        shuffle(&lane->random, batch, count);
}

/* A full queue sheds its older half. */
static void put(Lane *lane, uint32_t node)
{
    if (queue_put(&lane->queue, node))
        return;
    uint32_t batch[HALF_QUEUE + 1];
    uint32_t count = queue_take(&lane->queue, batch, HALF_QUEUE);
    batch[count++] = node;
    maybe_shuffle(lane, batch, count);
    global_put(lane->job, batch, count);
}

void lane_release(Lane *lane)
{
    Job *job = lane->job;
    if (lane->runnext != NO_NODE)
        put(lane, lane->runnext);
    lane->runnext = NO_NODE;
    lane->is_held = false;
    job->thread_count--;
    if (!job->has_ended && job_has_work(job))
        offer(job, 1);
}

/* The first node that this readies takes the slot, and reads its input from a warm cache. */
static void finish_node(Lane *lane, const Node *node)
{
    Job *job = lane->job;
    uint32_t queued = 0;
    lane->counts.nodes += job->outcome == UNDECIDED; /* else its tiles may have been skipped */
    for (uint32_t i = 0; i < node->successors; i++) {
        uint32_t next = job->successors[node->first_successor + i];
        if (atomic_fetch_sub(&job->nodes[next].inputs_left, 1) > 1)
            continue;
        bool passes_slot = job->engine->is_shuffled && random_below(&lane->random, 2);
        if (lane->runnext == NO_NODE && !passes_slot) {
            lane->runnext = next;
        } else {
            put(lane, next);
            queued++;
        }
    }
    if (queued)
        offer(job, queued);
    if (!node->successors && atomic_fetch_sub(&job->sinks_left, 1) == 1)
        job_end(job);
}

/* The lane's range is empty. Keeps the first of these tiles, and offers the rest. */
static OwnedTile claim_tiles(Lane *lane, Node *node, uint32_t begin, uint32_t end)
{
    if (end - begin > 1) {
        atomic_store(&lane->range, range_pack(begin + 1, end));
        offer(lane->job, end - begin - 1);
    }
    return (OwnedTile){node, begin};
}

static OwnedTile claim_node(Lane *lane, uint32_t index)
{
    Node *node = &lane->job->nodes[index];
    return claim_tiles(lane, node, node->first_tile, node->first_tile + node->tiles);
}

/* Keeps the first node of a batch, and queues the rest. */
static OwnedTile claim_batch(Lane *lane, uint32_t *batch, uint32_t count)
{
    maybe_shuffle(lane, batch, count);
    for (uint32_t i = 1; i < count; i++)
        put(lane, batch[i]);
    /* In transit they were in no queue, and a job's first nodes have not been offered yet. */
    uint32_t spare = count - 1 + lane->job->global_length;
    if (spare)
        offer(lane->job, spare);
    return claim_node(lane, batch[0]);
}

static uint32_t common_divisor(uint32_t a, uint32_t b) { return b ? common_divisor(b, a % b) : a; }

/* Visits each lane once, from a random start and by a random step, so that thieves spread out. */
static OwnedTile steal(Lane *thief, uint32_t *batch)
{
    Job *job = thief->job;
    uint32_t lanes = job->lane_count, index = random_below(&thief->random, lanes);
    uint32_t step = 1 + random_below(&thief->random, lanes);
    while (common_divisor(step, lanes) != 1)
        step--;
    for (uint32_t visits = 0; visits < lanes; visits++, index = (index + step) % lanes) {
        Lane *victim = &job->lanes[index];
        uint32_t count = queue_take(&victim->queue, batch, HALF_QUEUE);
        uint64_t tiles = count ? 0 : range_steal(&victim->range);
        if (!count && !tiles)
            continue;
        thief->counts.steals++;
        if (count)
            return claim_batch(thief, batch, count);
        Node *node = job_node_of(job, range_begin(tiles));
        return claim_tiles(thief, node, range_begin(tiles), range_end(tiles));
    }
    return (OwnedTile){NULL, 0};
}

static OwnedTile find_tile(Lane *lane)
{
    uint32_t batch[HALF_QUEUE], count, tile, slot = lane->runnext;
    if (range_take_first(&lane->range, &tile)) /* left by an earlier holder */
        return (OwnedTile){job_node_of(lane->job, tile), tile};
    if (slot != NO_NODE) {
        lane->runnext = NO_NODE;
        lane->counts.slot_hits++;
        return claim_node(lane, slot);
    }
    if (queue_take(&lane->queue, batch, 1))
        return claim_node(lane, batch[0]);
    if ((count = global_take(lane->job, batch)))
        return claim_batch(lane, batch, count);
    return steal(lane, batch);
}

/* A stretch for which there is no memory is left out. */
static void charge(Lane *lane, Node *node, int64_t started)
{
    Stretch new = {pthread_self(), started, clock_now()};
    node->nanoseconds += new.end - started;
    Stretch *last = lane->stretch_count ? &lane->stretches[lane->stretch_count - 1] : NULL;
    if (last && pthread_equal(last->thread, new.thread) &&
        started - last->end < SHORTEST_BREAK_NANOSECONDS) {
        last->end = new.end;
        return;
    }
    if (lane->stretch_count == lane->stretch_capacity) {
        size_t capacity = 2 * lane->stretch_capacity + 4;
        Stretch *grown = realloc(lane->stretches, capacity * sizeof(Stretch));
        if (!grown)
            return;
        lane->stretches = grown;
        lane->stretch_capacity = capacity;
    }
    lane->stretches[lane->stretch_count++] = new;
}

/* Runs the claimed tile and the lane's range, and then counts them all off at once. */
static Halt run_range(Lane *lane, OwnedTile claim, MustStop must_stop, void *thread)
{
    Job *job = lane->job;
    Node *node = claim.node;
    Halt halt = RAN_DRY;
    uint32_t ran = 0, skipped = 0;
    int64_t started = job->is_timed ? clock_now() : 0;
    do {
        if (job->outcome != UNDECIDED) {
            skipped = 1 + range_length(atomic_exchange(&lane->range, 0));
            break;
        }
        int status = node->work->run(node->work, claim.tile - node->first_tile);
        if (status == TILE_INTERRUPTED) {
            range_put_back(&lane->range, claim.tile);
            if (engine_is_inherited(job->engine))
                return INTERRUPTED;
            halt = INTERRUPTED;
            break;
        }
        if (status)
            job_decide(job, OUT_OF_MEMORY);
        ran++;
        if (must_stop(thread))
            halt = STOPPED;
    } while (halt == RAN_DRY && range_take_first(&lane->range, &claim.tile));

    uint32_t done = ran + skipped;
    if (!done)
        return halt;
    lane->counts.tiles += ran;
    if (job->is_timed && ran)
        charge(lane, node, started);
    if (atomic_fetch_sub(&node->tiles_left, done) == done)
        finish_node(lane, node);
    return halt;
}

Halt lane_work(Lane *lane, MustStop must_stop, void *thread)
{
    Halt halt = must_stop(thread) ? STOPPED : RAN_DRY;
    while (halt == RAN_DRY) {
        OwnedTile claim = find_tile(lane);
        if (!claim.node)
            break;
        if (lane->job->engine->is_shuffled && !random_below(&lane->random, SHUFFLED_YIELD_ODDS))
            sched_yield();
        halt = run_range(lane, claim, must_stop, thread);
    }
    return halt;
}
