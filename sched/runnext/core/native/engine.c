/* The jobs that want help, the helpers that sleep, and waking the one for the other. */

#include "engine.h"

#include <stdlib.h>
#include <string.h>

/* Each helper that finds a wide range wakes this many more, so 64 are up after six rounds. */
#define WAKE_UPS_PER_OFFER 2

Engine *engine_new(int workers, int cores, bool is_shuffled, uint64_t seed)
{
    Engine *engine = aligned_alloc(CACHE_LINE, sizeof(Engine));
    if (!engine)
        return NULL;
    memset(engine, 0, sizeof(Engine));
    engine->workers = workers;
    engine->cores = cores;
    engine->generation = fork_generation();
    engine->is_shuffled = is_shuffled;
    atomic_init(&engine->vacancies, workers);
    atomic_init(&engine->seed, seed);
    pthread_mutex_init(&engine->mutex, NULL);
    return engine;
}

void engine_free(Engine *engine)
{
    if (!engine_is_inherited(engine))
        pthread_mutex_destroy(&engine->mutex);
    free(engine);
}

bool engine_is_inherited(const Engine *engine) { return engine->generation != fork_generation(); }

void engine_occupy(Engine *engine) { engine->vacancies--; }

void engine_vacate(Engine *engine)
{
    engine->vacancies++;
    if (!engine_is_inherited(engine))
        review(engine);
}

bool engine_may_spin(const Engine *engine)
{
    /* One core is left for the thread that will bring the next job. */
    int awake = engine->workers - engine->vacancies;
    return engine->cores > 1 && awake <= engine->cores && engine->spinners < engine->cores;
}

void engine_add_job(Engine *engine, Job *job)
{
    pthread_mutex_lock(&engine->mutex);
    Job *last = engine->jobs;
    while (last && last->next)
        last = last->next;
    job->next = NULL;
    if (last)
        last->next = job;
    else
        engine->jobs = job;
    pthread_mutex_unlock(&engine->mutex);
}

void engine_remove_job(Engine *engine, Job *job)
{
    pthread_mutex_lock(&engine->mutex);
    Job *before = engine->jobs;
    if (before == job) {
        engine->jobs = job->next;
    } else {
        while (before->next != job)
            before = before->next;
        before->next = job->next;
    }
    pthread_mutex_unlock(&engine->mutex);
}

static bool wants_help(Job *job)
{
    return job->thread_count < job->thread_limit && job_has_work(job);
}

Lane *engine_find_lane(Engine *engine)
{
    if (!engine->jobs)
        return NULL;
    Lane *lane = NULL;
    pthread_mutex_lock(&engine->mutex);
    for (Job *job = engine->jobs; job && !lane; job = job->next) {
        if (wants_help(job) && (lane = lane_acquire(job, job->thread_limit))) {
            job->references++;
            job->helpers++;
        }
    }
    pthread_mutex_unlock(&engine->mutex);
    return lane;
}

void engine_add_sleeper(Engine *engine, Helper *helper)
{
    pthread_mutex_lock(&engine->mutex);
    helper->next = engine->sleepers;
    engine->sleepers = helper;
    pthread_mutex_unlock(&engine->mutex);
}

bool engine_remove_sleeper(Engine *engine, Helper *helper)
{
    pthread_mutex_lock(&engine->mutex);
    bool is_recruited = atomic_exchange(&helper->is_recruited, false);
    Helper *before = engine->sleepers;
    if (before == helper) {
        engine->sleepers = helper->next;
    } else if (!is_recruited) {
        while (before->next != helper)
            before = before->next;
        before->next = helper->next;
    }
    pthread_mutex_unlock(&engine->mutex);
    return is_recruited;
}

static bool can_recruit(const Engine *engine, uint32_t spinners_wanted)
{
    return (uint32_t)engine->spinners < spinners_wanted && engine->vacancies > 0 &&
           engine->sleepers;
}

/* Call under the mutex, which the helper needs before it can go away. */
static void recruit(Engine *engine)
{
    Helper *helper = engine->sleepers;
    engine->spinners++;
    engine->vacancies--;
    engine->sleepers = helper->next;
    helper->is_recruited = true;
    condition_wake_all(&helper->condition);
}

void wake_callers(Job *job)
{
    if (job->sleeping_callers)
        condition_wake_all(&job->condition);
}

void offer(Job *job, uint32_t tiles)
{
    Engine *engine = job->engine;
    wake_callers(job);
    uint32_t threads = job->thread_count;
    if (job->thread_limit == 1 || threads >= job->thread_limit || !job->callers)
        return;
    if (engine->spinners)
        engine->offers++;
    uint32_t room = job->thread_limit - threads, wanted = tiles < room ? tiles : room;
    if (!can_recruit(engine, wanted))
        return;
    pthread_mutex_lock(&engine->mutex);
    for (int i = 0; i < WAKE_UPS_PER_OFFER && can_recruit(engine, wanted); i++)
        recruit(engine);
    pthread_mutex_unlock(&engine->mutex);
}

void review(Engine *engine)
{
    if (!engine->jobs || !can_recruit(engine, 1))
        return;
    pthread_mutex_lock(&engine->mutex);
    for (Job *job = engine->jobs; job && can_recruit(engine, 1); job = job->next)
        if (wants_help(job))
            recruit(engine);
    pthread_mutex_unlock(&engine->mutex);
}
