/* A job's graph, its global queue and its end. */

#include <stdlib.h>
#include <string.h>

#include "engine.h"

Job *job_new(uint32_t node_count)
{
    Job *job = aligned_alloc(CACHE_LINE, sizeof(Job));
    Node *nodes = calloc((size_t)node_count + 1, sizeof(Node));
    if (!job || !nodes) {
        free(job);
        free(nodes);
        return NULL;
    }
    memset(job, 0, sizeof(Job));
    job->nodes = nodes;
    job->node_count = node_count;
    atomic_init(&job->references, 1);
    condition_init(&job->condition);
    return job;
}

static void append_global(Job *job, uint32_t node)
{
    if (job->global_length)
        job->nodes[job->global_tail].next = node;
    else
        job->global_head = node;
    job->global_tail = node;
    job->global_length++;
}

static bool precedes_next(const Job *job, uint32_t index)
{
    const Node *node = &job->nodes[index];
    for (uint32_t i = 0; i < node->successors; i++)
        if (job->successors[node->first_successor + i] == index + 1)
            return true;
    return false;
}

/* Of a run of nodes that each follow the one before, only one is ready at a time. */
static uint32_t bound_width(const Job *job)
{
    uint32_t width = 0, widest = 0;
    for (uint32_t i = 0; i < job->node_count; i++) {
        if (job->nodes[i].tiles > widest)
            widest = job->nodes[i].tiles;
        if (!precedes_next(job, i)) {
            width += widest;
            widest = 0;
        }
    }
    return width;
}

bool job_seal(Job *job, const Edge *edges, uint32_t edge_count)
{
    job->successors = malloc(((size_t)edge_count + 1) * sizeof(uint32_t));
    if (!job->successors)
        return false;
    for (uint32_t i = 0; i < edge_count; i++) {
        job->nodes[edges[i].from].successors++;
        job->nodes[edges[i].to].inputs_left++;
    }
    uint32_t tiles = 0, successors = 0;
    for (uint32_t i = 0; i < job->node_count; i++) {
        Node *node = &job->nodes[i];
        node->first_tile = tiles;
        tiles += node->tiles;
        atomic_init(&node->tiles_left, node->tiles);
        successors += node->successors;
        node->first_successor = successors; /* its end, until it is filled from the back */
        if (!node->successors)
            job->sinks_left++;
        if (!node->inputs_left)
            append_global(job, i);
    }
    for (uint32_t i = edge_count; i-- > 0;)
        job->successors[--job->nodes[edges[i].from].first_successor] = edges[i].to;
    job->width = bound_width(job);
    if (!job->node_count) {
        job->outcome = SUCCEEDED;
        job->has_ended = true;
    }
    return true;
}

void job_release(Job *job)
{
    if (atomic_fetch_sub(&job->references, 1) > 1)
        return;
    /* A caller that is still counted was lost in a fork, and destroying would wait for it. */
    if (!job->callers)
        condition_destroy(&job->condition);
    for (uint32_t i = 0; i < job->lane_count; i++)
        free(job->lanes[i].stretches);
    free(job->lanes);
    free(job->successors);
    free(job->nodes);
    free(job);
}

/* The nodes still pass through the queues, so that there is only one way for a job to end. */
bool job_decide(Job *job, Outcome outcome)
{
    Outcome undecided = UNDECIDED;
    return atomic_compare_exchange_strong(&job->outcome, &undecided, outcome);
}

void job_end(Job *job)
{
    Engine *engine = job->engine;
    Counts sum = {0};
    for (uint32_t i = 0; i < job->lane_count; i++) {
        sum.tiles += job->lanes[i].counts.tiles;
        sum.steals += job->lanes[i].counts.steals;
        sum.slot_hits += job->lanes[i].counts.slot_hits;
        sum.nodes += job->lanes[i].counts.nodes;
    }
    engine->jobs_run++;
    engine->tiles_run += sum.tiles;
    engine->steals += sum.steals;
    engine->slot_hits += sum.slot_hits;
    engine->nodes_run += sum.nodes;
    job_decide(job, SUCCEEDED);
    job->has_ended = true;
    wake_callers(job);
}

bool job_has_work(Job *job)
{
    for (uint32_t i = 0; i < job->lane_count; i++) {
        Lane *lane = &job->lanes[i];
        if (!queue_is_empty(&lane->queue) || range_length(lane->range))
            return true;
    }
    return job->global_length > 0;
}

Node *job_node_of(Job *job, uint32_t tile)
{
    uint32_t low = 0, high = job->node_count;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        if (job->nodes[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    return &job->nodes[low];
}

void global_put(Job *job, const uint32_t *batch, uint32_t count)
{
    pthread_mutex_lock(&job->condition.mutex);
    for (uint32_t i = 0; i < count; i++)
        append_global(job, batch[i]);
    pthread_mutex_unlock(&job->condition.mutex);
}

uint32_t global_take(Job *job, uint32_t *batch)
{
    if (!job->global_length)
        return 0;
    pthread_mutex_lock(&job->condition.mutex);
    uint32_t count = (job->global_length + job->thread_limit - 1) / job->thread_limit;
    if (count > HALF_QUEUE)
        count = HALF_QUEUE;
    for (uint32_t i = 0; i < count; i++) {
        batch[i] = job->global_head;
        job->global_head = job->nodes[batch[i]].next;
    }
    job->global_length -= count;
    pthread_mutex_unlock(&job->condition.mutex);
    return count;
}
