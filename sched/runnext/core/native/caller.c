/* A thread that runs a job and waits for its end. It runs no other job's tiles, which could keep
 * it long after its own job had ended. */

#include "engine.h"

#define SPARE_LANES 2 /* for callers that find the helpers at their limit */
#define SEED_STRIDE 0x100000001b3

static uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

static bool attach(Job *job, Engine *engine)
{
    uint32_t width = job->width ? job->width : 1, limit = smaller(width, engine->workers);
    /* Unless its tiles may block, more threads than cores would only take turns. */
    job->thread_limit = job->may_block ? limit : smaller(limit, engine->cores);
    uint64_t seed = atomic_fetch_add(&engine->seed, SEED_STRIDE);
    if (!lanes_create(job, smaller(width, job->thread_limit + SPARE_LANES), seed))
        return false;
    job->engine = engine;
    return true;
}

bool job_enter(Job *job, Engine *engine)
{
    pthread_mutex_lock(&job->condition.mutex);
    bool is_resumed = job->engine, is_bound = is_resumed || attach(job, engine);
    if (is_bound && job->callers++ == 0 && job->thread_limit > 1)
        engine_add_job(job->engine, job);
    pthread_mutex_unlock(&job->condition.mutex);
    if (is_resumed)
        review(job->engine); /* nothing is offered to helpers while a job has no caller */
    return is_bound;
}

bool job_leave(Job *job)
{
    bool keeps_reference = false;
    pthread_mutex_lock(&job->condition.mutex);
    if (--job->callers == 0 && job->thread_limit > 1) {
        engine_remove_job(job->engine, job);
        keeps_reference = !job->has_ended && job->helpers && !job->holds_owner;
        job->holds_owner |= keeps_reference;
    }
    pthread_mutex_unlock(&job->condition.mutex);
    return keeps_reference;
}

static bool is_past(void *deadline)
{
    return *(int64_t *)deadline != NEVER && clock_now() >= *(int64_t *)deadline;
}

static void sleep_until(Job *job, bool has_lane, int64_t deadline)
{
    pthread_mutex_lock(&job->condition.mutex);
    job->sleeping_callers++;
    bool can_work = (has_lane || job->thread_count < job->lane_count) && job_has_work(job);
    if (!can_work && !job->has_ended)
        condition_wait(&job->condition, deadline);
    job->sleeping_callers--;
    pthread_mutex_unlock(&job->condition.mutex);
}

/* Returns when there may be work, or the job has ended, or the deadline has passed. */
static void await_work(Job *job, bool has_lane, int64_t deadline)
{
    int64_t spin_end = clock_now() + SPIN_NANOSECONDS;
    for (unsigned turn = 0; engine_may_spin(job->engine) && clock_now() < spin_end; turn++) {
        if (job->has_ended || (has_lane && job_has_work(job)))
            return;
        spin_once(turn);
    }
    sleep_until(job, has_lane, deadline);
}

Halt job_take_part(Job *job, bool is_external, int64_t deadline)
{
    Engine *engine = job->engine;
    /* An external caller stands in for a worker, or the cores would have one thread too many. */
    bool fills_vacancy = is_external && job->thread_limit > 1;
    if (fills_vacancy)
        engine_occupy(engine);
    Lane *lane = NULL;
    Halt halt = RAN_DRY;
    while (halt == RAN_DRY && !job->has_ended) {
        if (lane || (lane = lane_acquire(job, job->lane_count)))
            halt = lane_work(lane, is_past, &deadline);
        else if (is_past(&deadline))
            halt = STOPPED;
        if (halt == RAN_DRY && !job->has_ended)
            await_work(job, lane, deadline);
    }
    if (engine_is_inherited(engine))
        return INTERRUPTED;
    if (lane)
        lane_release(lane);
    if (fills_vacancy)
        engine_vacate(engine);
    return halt;
}
