"""The observer, admission policies and the platform."""

import threading

from runnext.core.admission import AdmissionPolicy
from runnext_devices.sync.platform import Platform
from support import PATIENCE, executor, until, workers_held


class Recorder:
    def __init__(self):
        self.events = []

    def submit(self, task):
        self.events.append(("submit", task, *task._inputs))

    def start(self, task, worker):
        self.events.append(("start", task, worker))

    def finish(self, task):
        self.events.append(("finish", task))

    def steal(self, thief, victim, count):
        self.events.append(("steal", {thief, victim}, count))


class Turnstile(AdmissionPolicy):
    def __init__(self):
        self.waiting = []

    def admit(self, task, cell):
        if task._name == "held":
            self.waiting.append(lambda: task._scheduler.release(task, cell))
        return task._name != "held"


def test_the_observer_hears_each_step_in_order():
    recorder = Recorder()
    with executor(1, observer=recorder) as ex, workers_held(ex):
        recorder.events.clear()
        a = ex.submit(int)
        b = ex.submit(abs, a)
        c = ex.submit(int)
        c.cancel()
    assert [event for event in recorder.events if event[1] in (a, b, c)] == [
        ("submit", a),
        ("submit", b, a),
        ("submit", c),
        ("finish", c),
        ("start", a, 0),
        ("finish", a),
        ("start", b, 0),
        ("finish", b),
    ]


def test_the_observer_hears_of_steals():
    recorder, stolen = Recorder(), threading.Event()
    with executor(2, observer=recorder) as ex:
        ex.submit(lambda: ex.submit(stolen.set) and stolen.wait(PATIENCE))
    assert ("steal", {0, 1}, 1) in recorder.events


def test_a_policy_holds_a_task_back_even_from_its_waiter():
    gate = Turnstile()
    with executor(1, policies=(gate,)) as ex:
        held = ex.options(name="held").submit(abs, ex.submit(int, "-7"))
        until(lambda: gate.waiting)
        waiter = ex.submit(held.result)
        until(lambda: ex._scheduler.pool.suspended)
        assert not held.done()
        gate.waiting.pop()()
    assert waiter.result(0) == 7


def test_every_thread_comes_from_the_platform():
    class Counting(Platform):
        def start_thread(self, body, name, *, daemon):
            started.append(super().start_thread(body, name, daemon=daemon))
            return started[-1]

    started, before = [], set(threading.enumerate())
    with executor(2, platform=Counting()) as ex:
        ex.submit(lambda: ex.submit(int).result()).result()
        with ex._scheduler.pool.lock:
            assert set(threading.enumerate()) - before == set(started)
    assert len(started) >= 2
