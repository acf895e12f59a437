"""An executor on a stage, with small queues and tasks that count their runs."""

import runnext
from runnext.core.settings import Internals
from support import all_parked, make_cheap


class Workshop:
    def __init__(self, stage, workers, *, capacity=2, slow_tasks=False, **options):
        self.stage = stage
        self.ex = runnext.Executor(
            workers,
            "worker",
            devices=[],
            blas_threads=None,
            _internals=Internals(platform=stage, queue_capacity=capacity),
            **options,
        )
        self.scheduler = scheduler = self.ex._scheduler
        self.pool = pool = scheduler.pool
        self.ran = []
        self._slow_tasks = slow_tasks
        make_cheap(self.ex, self.cheap)
        # After a task has waited, the monitor looks for deadlock once more before it ends.
        stage.reasons_for_time.append(
            lambda: scheduler.monitor.waits_changed and pool.retiring and not pool.runners
        )

    def costly(self, name, *inputs):
        """Worth waking a worker for, as is any function for its first few runs."""
        return self._run(name)

    def cheap(self, name, *inputs):
        return self._run(name)

    def warm_up(self, *, arm_monitor=False):
        """Leave a parked thread for each worker. Arming the monitor now shortens the search."""
        if arm_monitor:
            self.scheduler.monitor.arm()
        for _ in self.pool.workers:
            self.pool.start_runner()
        self.stage.settle()

    def check_ran(self, names):
        ran, expected = sorted(self.ran), sorted(names)
        assert ran == expected, f"the tasks that ran are {ran}, and not {expected}"

    def check_at_rest(self):
        self.stage.settle()
        pool, scheduler = self.pool, self.scheduler
        assert not pool.has_work(), "every thread is asleep, with work queued"
        assert all_parked(self.ex), "a worker or a thread is astray"
        assert len(set(pool.idle)) == len(pool.idle), "a worker is idle twice"
        assert not any([scheduler.blocked, scheduler.waits, pool.suspended]), "a task is left over"

    def shut_down(self, **options):
        self.ex.shutdown(**options)
        assert not any(thread.is_alive() for thread in self.pool.threads), "a thread was not joined"

    def finish(self, names):
        """Check before shutdown, which wakes every thread and so would find forgotten work."""
        self.check_at_rest()
        self.check_ran(names)
        self.shut_down()

    def _run(self, name):
        self.ran.append(name)
        if self._slow_tasks:  # or a thief would empty the queue before its rival moves again
            self.stage.give_way()
        return name
