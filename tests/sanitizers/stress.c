/* A seeded stress of the native queues, with no Python in it: `stress SEED ROUNDS PATIENCE`.
 *
 * Each round has a new engine and new threads. Tiles share plain memory, so that the thread
 * sanitizer sees any order that the queues fail to give. The stress's own atomics are relaxed, so
 * that they add none.
 */

#define _POSIX_C_SOURCE 200809L

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "engine.h"

#define MAX_WORKERS 6
#define MAX_THREADS (MAX_WORKERS + 2)
#define MAX_NODES 40
#define MAX_INPUTS 3
#define MAX_CALLERS 3
#define JOBS_PER_CLIENT 12
#define UNPARKS 20

#define ADD(counter, n) atomic_fetch_add_explicit(&(counter), n, memory_order_relaxed)
#define GET(counter) atomic_load_explicit(&(counter), memory_order_relaxed)

typedef struct Graph Graph;

typedef struct {
    Work work;
    Graph *graph;
    uint32_t tiles, input_count, inputs[MAX_INPUTS];
    int *runs; /* by tile */
} Step;

typedef struct {
    Engine *engine;
    Helper helpers[MAX_THREADS];
    int threads;
    bool has_meetings;
    atomic_int helpers_in_tiles;
    atomic_bool is_over;
} Round;

/* Stands for the Python object. */
struct Graph {
    Round *round;
    Job *job;
    atomic_int references;
    Step steps[MAX_NODES];
    Outcome ending; /* how one of its tiles ends it, or UNDECIDED */
    uint32_t fatal_node;
    uint32_t meeting; /* if not 0, this many tiles wait for each other */
    atomic_uint arrivals;
};

/* What a thread is started with. */
typedef struct {
    pthread_t thread;
    uint64_t seed;
    Round *round;
    void *subject;
    void (*body)(Round *round, void *subject);
} Actor;

static _Thread_local uint64_t random_state;
static _Thread_local bool is_helper;

static uint32_t below(uint32_t bound) { return random_below(&random_state, bound); }

static void check(bool holds, const char *problem)
{
    if (!holds) {
        fprintf(stderr, "stress: %s\n", problem);
        _exit(1);
    }
}

static void on_alarm(int signal_number)
{
    static const char message[] = "stress: a round hangs\n";
    _exit(write(STDERR_FILENO, message, sizeof message - 1) ? 1 : signal_number);
}

static void nap(uint32_t microseconds)
{
    nanosleep(&(struct timespec){0, 1000L * microseconds}, NULL);
}

static void dawdle(void)
{
    if (!below(48))
        nap(below(100));
}

static void *actor_main(void *argument)
{
    Actor *actor = argument;
    random_state = actor->seed;
    actor->body(actor->round, actor->subject);
    return NULL;
}

static void start(Actor *actor, void (*body)(Round *, void *), Round *round, void *subject)
{
    *actor = (Actor){.seed = below(UINT32_MAX), .round = round, .subject = subject, .body = body};
    check(!pthread_create(&actor->thread, NULL, actor_main, actor), "no thread is to be had");
}

static void join(Actor *actors, int count)
{
    for (int i = 0; i < count; i++)
        pthread_join(actors[i].thread, NULL);
}

static int run_tile(void *work, int64_t tile)
{
    Step *step = work;
    Graph *graph = step->graph;
    Round *round = graph->round;
    if (!is_helper && !graph->meeting && !below(200))
        return TILE_INTERRUPTED;
    if (is_helper)
        check(ADD(round->helpers_in_tiles, 1) < round->engine->workers, "too many helpers");
    for (uint32_t i = 0; i < step->input_count; i++) {
        Step *input = &graph->steps[step->inputs[i]];
        for (uint32_t j = 0; j < input->tiles; j++)
            check(input->runs[j], "a tile ran before its input");
    }
    if (graph->meeting && step->input_count) {
        ADD(graph->arrivals, 1);
        while (GET(graph->arrivals) < graph->meeting)
            nap(10);
    }
    dawdle();
    check(!step->runs[tile]++, "a tile ran twice");
    if (is_helper)
        ADD(round->helpers_in_tiles, -1);
    bool is_fatal = step == &graph->steps[graph->fatal_node] && tile == 0;
    if (is_fatal && graph->ending == CANCELLED)
        job_decide(graph->job, CANCELLED);
    return is_fatal && graph->ending == OUT_OF_MEMORY;
}

static void release_graph(void *owner)
{
    Graph *graph = owner;
    if (atomic_fetch_sub(&graph->references, 1) > 1)
        return;
    for (uint32_t i = 0; i < graph->job->node_count; i++)
        free(graph->steps[i].runs);
    job_release(graph->job);
    free(graph);
}

static Graph *new_graph(Round *round, uint32_t nodes)
{
    Graph *graph = calloc(1, sizeof(Graph));
    graph->round = round;
    graph->references = 1;
    graph->job = job_new(nodes);
    graph->job->owner = graph;
    graph->job->release_owner = release_graph;
    graph->job->is_timed = below(2);
    return graph;
}

static Graph *seal(Graph *graph)
{
    Edge edges[MAX_NODES * MAX_INPUTS];
    uint32_t edge_count = 0;
    for (uint32_t i = 0; i < graph->job->node_count; i++) {
        Step *step = &graph->steps[i];
        step->work.run = run_tile;
        step->graph = graph;
        step->runs = calloc(step->tiles, sizeof(int));
        graph->job->nodes[i].work = &step->work;
        graph->job->nodes[i].tiles = step->tiles;
        for (uint32_t j = 0; j < step->input_count; j++)
            edges[edge_count++] = (Edge){step->inputs[j], i};
    }
    job_seal(graph->job, edges, edge_count);
    return graph;
}

static Graph *random_graph(Round *round)
{
    uint32_t nodes = 1 + below(MAX_NODES), most_tiles = below(2) ? 1 : 20, hubs = 1 + below(nodes);
    Graph *graph = new_graph(round, nodes);
    graph->job->may_block = below(2);
    graph->ending = below(8) ? UNDECIDED : below(2) ? CANCELLED : OUT_OF_MEMORY;
    graph->fatal_node = below(nodes);
    for (uint32_t i = 0; i < nodes; i++) {
        Step *step = &graph->steps[i];
        step->tiles = 1 + below(most_tiles);
        step->input_count = i ? below(MAX_INPUTS + 1) : 0;
        for (uint32_t j = 0; j < step->input_count; j++)
            step->inputs[j] = below(i < hubs ? i : hubs);
    }
    return seal(graph);
}

/* It ends only if every wake-up arrives. After one root come nodes whose tiles all meet. */
static Graph *meeting_graph(Round *round, uint32_t size)
{
    uint32_t nodes = below(2) ? 1 : size;
    Graph *graph = new_graph(round, 1 + nodes);
    graph->job->may_block = true;
    graph->meeting = size;
    graph->steps[0].tiles = 1;
    for (uint32_t i = 1; i <= nodes; i++)
        graph->steps[i] = (Step){.tiles = size / nodes, .input_count = 1};
    return seal(graph);
}

static void check_ended(Graph *graph)
{
    Outcome expected = graph->ending == UNDECIDED ? SUCCEEDED : graph->ending;
    check(graph->job->outcome == expected, "the outcome is wrong");
    for (uint32_t i = 0; i < graph->job->node_count; i++) {
        Step *step = &graph->steps[i];
        for (uint32_t j = 0; j < step->tiles; j++)
            check(step->runs[j] || expected != SUCCEEDED, "a tile never ran");
    }
}

/* As the main thread does, it may be interrupted, and then come back or give the job up. */
static void call(Round *round, void *subject)
{
    Graph *graph = subject;
    Job *job = graph->job;
    do {
        bool is_patient = graph->meeting || below(3);
        job_enter(job, round->engine);
        job_take_part(job, true, is_patient ? NEVER : clock_now() + below(200000));
        graph->references++;
        if (!job_leave(job))
            graph->references--;
    } while (!job->has_ended && below(4));
    if (job->has_ended)
        check_ended(graph);
    release_graph(graph);
}

static void run_random_jobs(Round *round, void *unused)
{
    for (int i = 0; i < JOBS_PER_CLIENT; i++) {
        Graph *graph = random_graph(round);
        Actor others[MAX_CALLERS];
        int count = below(4) ? 0 : below(MAX_CALLERS);
        graph->references += count;
        for (int j = 0; j < count; j++)
            start(&others[j], call, round, graph);
        call(round, graph);
        join(others, count);
        dawdle();
    }
    (void)unused;
}

/* Meetings that run at once must fit the workers together. */
static void run_meetings(Round *round, void *most)
{
    for (int i = 0; i < JOBS_PER_CLIENT; i++) {
        call(round, meeting_graph(round, 1 + below(*(uint32_t *)most)));
        dawdle();
    }
}

/* As a runner does, it takes a worker whenever it is notified. It may never come back to help. */
static void park(Round *round, void *helper)
{
    is_helper = true;
    while (!GET(round->is_over)) {
        nap(below(300));
        if (!helper_wait(helper, below(8) ? NEVER : clock_now() + below(200000)))
            continue;
        bool keeps_worker = !round->has_meetings && below(2);
        engine_occupy(round->engine);
        do
            nap(below(100));
        while (keeps_worker && !GET(round->is_over));
        engine_vacate(round->engine);
    }
}

/* Only for a while, since every unpark makes up for a wake-up that was lost. */
static void unpark(Round *round, void *unused)
{
    for (uint32_t unparks = below(UNPARKS); unparks; unparks--) {
        nap(below(100));
        helper_unpark(&round->helpers[below(round->threads)]);
    }
    (void)unused;
}

static void play_round(void)
{
    int workers = 1 + below(MAX_WORKERS), has_meetings = below(2), clients = 1 + below(2);
    Round round = {.engine = engine_new(workers, 1 + below(8), below(2), below(UINT32_MAX))};
    round.has_meetings = has_meetings;
    round.threads = has_meetings ? workers + below(3) : 1 + below(MAX_THREADS);
    Actor parked[MAX_THREADS], actors[3];
    for (int i = 0; i < round.threads; i++) {
        helper_init(&round.helpers[i], round.engine);
        start(&parked[i], park, &round, &round.helpers[i]);
    }
    uint32_t most = workers < clients ? 1 : workers / clients;
    for (int i = 0; i < clients; i++)
        start(&actors[i], has_meetings ? run_meetings : run_random_jobs, &round, &most);
    start(&actors[clients], unpark, &round, NULL);
    join(actors, clients + 1);

    round.is_over = true;
    for (int i = 0; i < round.threads; i++)
        helper_unpark(&round.helpers[i]);
    join(parked, round.threads);
    Engine *engine = round.engine;
    check(engine->vacancies == workers && !engine->spinners, "a count has drifted");
    check(!engine->jobs && !engine->sleepers, "a list is not empty");
    for (int i = 0; i < round.threads; i++)
        helper_destroy(&round.helpers[i]);
    engine_free(engine);
}

int main(int count, char **arguments)
{
    check(count == 4, "give a seed, a number of rounds, and the seconds that one may take");
    random_state = strtoull(arguments[1], NULL, 10);
    signal(SIGALRM, on_alarm);
    for (int rounds = atoi(arguments[2]); rounds > 0; rounds--) {
        alarm(atoi(arguments[3]));
        play_round();
    }
    return 0;
}
