"""What a thread has checked is no longer true when it acts."""

import queue
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress

from . import DEADLOCK, OTHER_RESULT, bug, in_threads


class Client:
    instance = None
    creating = threading.Lock()


@bug(AssertionError)
def lazy_singleton():
    Client.instance = None

    def get_client():
        if Client.instance is None:
            with Client.creating:
                Client.instance = Client()
        return Client.instance

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(get_client), pool.submit(get_client)
        assert first.result() is second.result()


def lazy_singleton_fixed():
    Client.instance = None

    def get_client():
        if Client.instance is None:
            with Client.creating:
                if Client.instance is None:
                    Client.instance = Client()
        return Client.instance

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(get_client), pool.submit(get_client)
        assert first.result() is second.result()


@bug(queue.Empty)
def idle_connection_taken_meanwhile():
    idle = queue.LifoQueue()
    idle.put("connection")

    def query():
        connection = "new connection" if idle.empty() else idle.get_nowait()
        idle.put(connection)

    in_threads(query, query)


def idle_connection_taken_meanwhile_fixed():
    idle = queue.LifoQueue()
    idle.put("connection")

    def query():
        try:
            connection = idle.get_nowait()
        except queue.Empty:
            connection = "new connection"
        idle.put(connection)

    in_threads(query, query)


backlog = queue.SimpleQueue()


def refill_backlog():
    while not backlog.empty():
        backlog.get()
    for name in ("a.png", "b.png", "c.png"):
        backlog.put(name)


@bug(DEADLOCK)
def last_job_taken_meanwhile():
    refill_backlog()
    resized = []

    def work():
        while not backlog.empty():
            resized.append(backlog.get())

    in_threads(work, work)
    return sorted(resized)


def last_job_taken_meanwhile_fixed():
    refill_backlog()
    resized = []

    def work():
        with suppress(queue.Empty):
            while True:
                resized.append(backlog.get(timeout=0.01))

    in_threads(work, work)
    return sorted(resized)


@bug(KeyError)
def entry_evicted_meanwhile():
    cache = {"ann": 3}

    def length_of(name):
        if name in cache:
            return cache[name]
        return len(name)

    expiry = threading.Timer(0.01, cache.clear)
    expiry.start()
    length = length_of("ann")
    expiry.join()
    return length


def entry_evicted_meanwhile_fixed():
    cache = {"ann": 3}

    def length_of(name):
        length = cache.get(name)
        return len(name) if length is None else length

    expiry = threading.Timer(0.01, cache.clear)
    expiry.start()
    length = length_of("ann")
    expiry.join()
    return length


class Stock:
    def __init__(self, units):
        self.lock = threading.RLock()
        self._units = units

    @property
    def units(self):
        with self.lock:
            return self._units

    def remove(self, units):
        with self.lock:
            self._units -= units


@bug(OTHER_RESULT)
def oversold():
    stock = Stock(5)

    def buy(units):
        if stock.units < units:
            return False
        stock.remove(units)
        return True

    with ThreadPoolExecutor(3) as pool:
        sales = sum(pool.map(buy, [2, 2, 2]))
    return sales, stock.units


def oversold_fixed():
    stock = Stock(5)

    def buy(units):
        with stock.lock:
            if stock.units < units:
                return False
            stock.remove(units)
            return True

    with ThreadPoolExecutor(3) as pool:
        sales = sum(pool.map(buy, [2, 2, 2]))
    return sales, stock.units


@bug(IndexError)
def if_in_place_of_while():
    not_empty, items, taken = threading.Condition(), [], []

    def consume():
        with not_empty:
            if not items:
                not_empty.wait()
            taken.append(items.pop())

    def produce():
        for item in range(2):
            with not_empty:
                items.append(item)
                not_empty.notify()

    in_threads(produce, consume, consume)
    return sorted(taken)


def if_in_place_of_while_fixed():
    not_empty, items, taken = threading.Condition(), [], []

    def consume():
        with not_empty:
            while not items:
                not_empty.wait()
            taken.append(items.pop())

    def produce():
        for item in range(2):
            with not_empty:
                items.append(item)
                not_empty.notify()

    in_threads(produce, consume, consume)
    return sorted(taken)


@bug(InvalidStateError)
def two_mirrors_answer_one_future():
    answer = Future()

    def ask_mirror():
        if not answer.done():
            answer.set_result("payload")

    in_threads(ask_mirror, ask_mirror)
    return answer.result(timeout=30)


def two_mirrors_answer_one_future_fixed():
    answer, first = Future(), threading.Lock()

    def ask_mirror():
        if first.acquire(blocking=False):
            answer.set_result("payload")

    in_threads(ask_mirror, ask_mirror)
    return answer.result(timeout=30)
