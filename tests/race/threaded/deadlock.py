"""Threads that wait for each other."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue
from threading import Lock, Semaphore

from . import DEADLOCK, bug, in_threads

cache_lock = Lock()
database_lock = Lock()


@bug(DEADLOCK)
def module_locks_in_both_orders():
    cache, database = {}, {"key": 1}

    def read_through():
        with cache_lock, database_lock:
            cache["key"] = database["key"]

    def write():
        with database_lock:
            database["key"] = 2
            with cache_lock:
                cache["key"] = 2

    in_threads(read_through, write)
    return cache


def module_locks_in_both_orders_fixed():
    cache, database = {}, {"key": 1}

    def read_through():
        with cache_lock, database_lock:
            cache["key"] = database["key"]

    def write():
        with cache_lock, database_lock:
            database["key"] = 2
            cache["key"] = 2

    in_threads(read_through, write)
    return cache


class Account:
    def __init__(self, number):
        self.number = number
        self.balance = 100
        self.lock = threading.RLock()

    def add(self, amount):
        with self.lock:
            self.balance += amount


@bug(DEADLOCK)
def opposite_transfers():
    def transfer(source, target, amount):
        with source.lock:
            source.add(-amount)
            target.add(amount)

    ann, bob = Account(1), Account(2)
    in_threads(partial(transfer, ann, bob, 10), partial(transfer, bob, ann, 25))
    return ann.balance, bob.balance


def opposite_transfers_fixed():
    def transfer(source, target, amount):
        first, second = sorted([source, target], key=lambda account: account.number)
        with first.lock, second.lock:
            source.add(-amount)
            target.add(amount)

    ann, bob = Account(1), Account(2)
    in_threads(partial(transfer, ann, bob, 10), partial(transfer, bob, ann, 25))
    return ann.balance, bob.balance


class Philosopher(threading.Thread):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right
        self.meals = 0

    def run(self):
        self.left.acquire()
        self.right.acquire()
        self.meals += 1
        self.right.release()
        self.left.release()


class PolitePhilosopher(Philosopher):
    def __init__(self, left, right, seats):
        super().__init__(left, right)
        self.seats = seats

    def run(self):
        with self.seats:
            super().run()


def dine(philosopher):
    forks = [Lock() for _ in range(3)]
    table = [philosopher(forks[seat], forks[(seat + 1) % 3]) for seat in range(3)]
    for guest in table:
        guest.start()
    for guest in table:
        guest.join()
    return [guest.meals for guest in table]


@bug(DEADLOCK)
def dining_philosophers():
    return dine(Philosopher)


def dining_philosophers_fixed():
    return dine(partial(PolitePhilosopher, seats=Semaphore(2)))


@bug(DEADLOCK)
def pool_waits_for_itself():
    def page_size(url):
        return pool.submit(len, url).result()

    with ThreadPoolExecutor(max_workers=2) as pool:
        return list(pool.map(page_size, ["a", "bb"]))


def pool_waits_for_itself_fixed():
    def page_size(url):
        return fetchers.submit(len, url).result()

    with ThreadPoolExecutor(max_workers=2) as fetchers, ThreadPoolExecutor(max_workers=2) as pool:
        return list(pool.map(page_size, ["a", "bb"]))


class Poller:
    def __init__(self):
        self.lock = Lock()
        self.running = True
        self.polls = 0
        self.thread = threading.Thread(target=self.poll)
        self.thread.start()

    def poll(self):
        while self.running:
            with self.lock:
                self.polls += 1
            time.sleep(0.01)


@bug(DEADLOCK)
def joins_while_holding_the_lock():
    poller = Poller()
    with poller.lock:
        poller.running = False
        poller.thread.join()


def joins_while_holding_the_lock_fixed():
    poller = Poller()
    with poller.lock:
        poller.running = False
    poller.thread.join()


@bug(DEADLOCK)
def waits_for_an_item_inside_the_mutex():
    buffer, taken = deque(), []
    mutex, items, spaces = Lock(), Semaphore(0), Semaphore(2)

    def produce():
        for item in range(2):
            spaces.acquire()
            with mutex:
                buffer.append(item)
            items.release()

    def consume():
        for _ in range(2):
            with mutex:
                items.acquire()
                taken.append(buffer.popleft())
            spaces.release()

    in_threads(produce, consume)
    return taken


def waits_for_an_item_inside_the_mutex_fixed():
    buffer, taken = deque(), []
    mutex, items, spaces = Lock(), Semaphore(0), Semaphore(2)

    def produce():
        for item in range(2):
            spaces.acquire()
            with mutex:
                buffer.append(item)
            items.release()

    def consume():
        for _ in range(2):
            items.acquire()
            with mutex:
                taken.append(buffer.popleft())
            spaces.release()

    in_threads(produce, consume)
    return taken


def crawl(frontier):
    links = {"home": ["about"], "news": [], "about": []}
    visited = []

    def crawler():
        while (page := frontier.get()) is not None:
            visited.append(page)
            for link in links[page]:
                frontier.put(link)
            frontier.task_done()

    thread = threading.Thread(target=crawler)
    thread.start()
    frontier.put("home")
    frontier.put("news")
    frontier.join()
    frontier.put(None)
    thread.join()
    return sorted(visited)


@bug(DEADLOCK)
def consumer_feeds_its_own_full_queue():
    return crawl(Queue(maxsize=1))


def consumer_feeds_its_own_full_queue_fixed():
    return crawl(Queue())
