/* What a parked thread does until Python unparks it. */

#include "engine.h"

void helper_init(Helper *helper, Engine *engine)
{
    *helper = (Helper){.engine = engine};
    condition_init(&helper->condition);
}

void helper_destroy(Helper *helper)
{
    if (!engine_is_inherited(helper->engine))
        condition_destroy(&helper->condition);
}

void helper_unpark(Helper *helper)
{
    if (!atomic_exchange(&helper->is_notified, true) && !engine_is_inherited(helper->engine))
        condition_wake_all(&helper->condition);
}

static void leave_job(Helper *helper)
{
    if (!helper->lane)
        return;
    Job *job = helper->lane->job;
    lane_release(helper->lane);
    helper->lane = NULL;
    pthread_mutex_lock(&job->condition.mutex);
    bool releases_owner = --job->helpers == 0 && job->holds_owner;
    if (releases_owner)
        job->holds_owner = false;
    pthread_mutex_unlock(&job->condition.mutex);
    if (releases_owner)
        job->release_owner(job->owner);
    job_release(job);
}

/* Whether Python wants this thread, or has taken the worker that it stands in for. */
static bool must_leave(Helper *helper)
{
    Engine *engine = helper->engine;
    int vacancies = engine->vacancies;
    while (vacancies < 0 && helper->fills_vacancy)
        if (atomic_compare_exchange_weak(&engine->vacancies, &vacancies, vacancies + 1))
            helper->fills_vacancy = false;
    return helper->is_notified || !helper->fills_vacancy;
}

static bool must_stop(void *thread)
{
    Helper *helper = thread;
    return must_leave(helper) || !helper->lane->job->callers;
}

/* Spins until its lane's job has work, and may change jobs for that. False if it gives up. */
static bool search(Helper *helper)
{
    Engine *engine = helper->engine;
    int64_t deadline = clock_now() + SPIN_NANOSECONDS;
    unsigned offers_seen = engine->offers - 1;
    for (unsigned turn = 0; !must_leave(helper); turn++) {
        Job *job = helper->lane ? helper->lane->job : NULL;
        if (job && (job->has_ended || !job->callers))
            leave_job(helper);
        else if (job && job_has_work(job))
            return true;
        unsigned offers = engine->offers;
        Lane *lane = offers == offers_seen ? NULL : engine_find_lane(engine);
        offers_seen = offers;
        if (lane) {
            leave_job(helper);
            helper->lane = lane;
            return true;
        }
        if (!engine_may_spin(engine) || clock_now() >= deadline)
            break;
        spin_once(turn);
    }
    return false;
}

/* It comes as a spinner that fills a vacancy, and goes as neither. False if a tile forked. */
static bool help(Helper *helper)
{
    Engine *engine = helper->engine;
    helper->fills_vacancy = true;
    while (search(helper)) {
        helper->is_working = true;
        engine->spinners--;
        review(engine); /* several producers may have counted on this one spinner */
        Halt halt = lane_work(helper->lane, must_stop, helper);
        if (halt == INTERRUPTED && engine_is_inherited(engine))
            return false;
        if (halt != RAN_DRY)
            leave_job(helper);
        engine->spinners++;
        helper->is_working = false;
    }
    engine->spinners--;
    if (helper->fills_vacancy)
        engine->vacancies++;
    leave_job(helper);
    return true;
}

static void sleep_until(Helper *helper, int64_t deadline)
{
    pthread_mutex_lock(&helper->condition.mutex);
    while (!helper->is_notified && !helper->is_recruited && clock_now() < deadline)
        condition_wait(&helper->condition, deadline);
    pthread_mutex_unlock(&helper->condition.mutex);
}

bool helper_wait(Helper *helper, int64_t deadline)
{
    Engine *engine = helper->engine;
    if (engine_is_inherited(engine))
        return true;
    while (!helper->is_notified) {
        engine_add_sleeper(engine, helper);
        review(engine); /* it may well recruit this very thread */
        sleep_until(helper, deadline);
        if (!engine_remove_sleeper(engine, helper))
            break;
        if (!help(helper))
            return true;
    }
    review(engine); /* another may take its place */
    return atomic_exchange(&helper->is_notified, false);
}
