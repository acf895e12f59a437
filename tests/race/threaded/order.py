"""One thing must come before another, and nothing makes it."""

import queue
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed, wait
from time import sleep
from types import SimpleNamespace

import numpy as np

from . import DATA_RACE, OTHER_RESULT, bug, in_threads


class Worker(threading.Thread):
    def __init__(self):
        super().__init__()
        self.answer = None
        self.start()

    def run(self):
        self.answer = self.work()


class Greeter(Worker):
    def __init__(self, guest):
        super().__init__()
        self.guest = guest

    def work(self):
        return f"hello, {self.guest}"


class PreparedGreeter(Greeter):
    def __init__(self, guest):
        self.guest = guest
        Worker.__init__(self)


@bug(AttributeError)
def started_by_its_base_class():
    greeter = Greeter("ann")
    greeter.join()
    return greeter.answer


def started_by_its_base_class_fixed():
    greeter = PreparedGreeter("ann")
    greeter.join()
    return greeter.answer


@bug(KeyError)
def sleep_in_place_of_a_wait():
    server = {}

    def listen():
        sleep(0.01)
        server["port"] = 8080

    threading.Thread(target=listen, daemon=True).start()
    sleep(0.1)
    return server["port"]


def sleep_in_place_of_a_wait_fixed():
    server = {}
    listening = threading.Event()

    def listen():
        sleep(0.01)
        server["port"] = 8080
        listening.set()

    threading.Thread(target=listen, daemon=True).start()
    while not listening.wait(timeout=0.1):
        pass
    return server["port"]


@bug(OTHER_RESULT)
def results_in_order_of_completion():
    names = ["ann", "bob", "eve"]
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(str.upper, name) for name in names]
        shouted = [future.result() for future in as_completed(futures)]
    return dict(zip(names, shouted, strict=True))


def results_in_order_of_completion_fixed():
    names = ["ann", "bob", "eve"]
    with ThreadPoolExecutor(3) as pool:
        futures = {pool.submit(str.upper, name): name for name in names}
        shouted = {futures[future]: future.result() for future in as_completed(futures)}
    return sorted(shouted.items())


@bug(TypeError)
def flag_raised_before_the_data():
    job = SimpleNamespace(done=False, rows=None)

    def load():
        job.done = True
        job.rows = [1, 2, 3]

    loader = threading.Thread(target=load)
    loader.start()
    while not job.done:
        pass
    total = sum(job.rows)
    loader.join()
    return total


def flag_raised_before_the_data_fixed():
    job = SimpleNamespace(done=False, rows=None)

    def load():
        job.rows = [1, 2, 3]
        job.done = True

    loader = threading.Thread(target=load)
    loader.start()
    while not job.done:
        pass
    total = sum(job.rows)
    loader.join()
    return total


def squares_by(worker):
    jobs, squares = queue.Queue(), []
    for _ in range(2):
        threading.Thread(target=worker, args=(jobs, squares), daemon=True).start()
    for number in range(3):
        jobs.put(number)
    jobs.join()
    return sorted(squares)


@bug(OTHER_RESULT)
def task_done_too_early():
    def worker(jobs, squares):
        while True:
            number = jobs.get()
            jobs.task_done()
            squares.append(number * number)

    return squares_by(worker)


def task_done_too_early_fixed():
    def worker(jobs, squares):
        while True:
            number = jobs.get()
            squares.append(number * number)
            jobs.task_done()

    return squares_by(worker)


@bug(DATA_RACE, OTHER_RESULT)
def one_barrier_too_few():
    heat = np.array([0.0, 8.0, 0.0, 4.0, 2.0, 0.0])
    barrier = threading.Barrier(2)

    def smooth(low, high):
        for _ in range(2):
            mean = (heat[low - 1 : high - 1] + heat[low + 1 : high + 1]) / 2
            barrier.wait()
            heat[low:high] = mean

    in_threads(lambda: smooth(1, 3), lambda: smooth(3, 5))
    return heat


def one_barrier_too_few_fixed():
    heat = np.array([0.0, 8.0, 0.0, 4.0, 2.0, 0.0])
    barrier = threading.Barrier(2)

    def smooth(low, high):
        for _ in range(2):
            mean = (heat[low - 1 : high - 1] + heat[low + 1 : high + 1]) / 2
            barrier.wait()
            heat[low:high] = mean
            barrier.wait()

    in_threads(lambda: smooth(1, 3), lambda: smooth(3, 5))
    return heat


@bug(AttributeError)
def timer_outlives_its_connection():
    session = SimpleNamespace(connection=[])
    heartbeat = threading.Timer(0.01, lambda: session.connection.append("ping"))
    heartbeat.start()
    time.sleep(0.01)
    heartbeat.cancel()
    session.connection = None


def timer_outlives_its_connection_fixed():
    session = SimpleNamespace(connection=[])
    heartbeat = threading.Timer(0.01, lambda: session.connection.append("ping"))
    heartbeat.start()
    time.sleep(0.01)
    heartbeat.cancel()
    heartbeat.join()
    session.connection = None


@bug(KeyError)
def waits_for_the_first_and_uses_both():
    settings = {}
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(settings.update, host="db"), pool.submit(settings.update, port=5432)]
        wait(loads, return_when=FIRST_COMPLETED)
        return f"{settings['host']}:{settings['port']}"


def waits_for_the_first_and_uses_both_fixed():
    settings = {}
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(settings.update, host="db"), pool.submit(settings.update, port=5432)]
        while loads:
            _, loads = wait(loads, timeout=1, return_when=FIRST_COMPLETED)
        return f"{settings['host']}:{settings['port']}"
