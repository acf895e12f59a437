"""Steps that belong together, and that another thread can come between."""

import threading
from concurrent.futures import ThreadPoolExecutor
from threading import Lock, Thread

import numpy as np

from . import DATA_RACE, OTHER_RESULT, bug, in_threads

hits = 0
hits_lock = Lock()


@bug(AssertionError)
def global_counter():
    global hits
    hits = 0

    def serve():
        global hits
        for _ in range(3):
            hits += 1

    in_threads(serve, serve)
    assert hits == 6


def global_counter_fixed():
    global hits
    hits = 0

    def serve():
        global hits
        for _ in range(3):
            with hits_lock:
                hits += 1

    in_threads(serve, serve)
    assert hits == 6


PAGES = ["the cat sat", "a dog ran", "the end"]


@bug(OTHER_RESULT)
def word_counts():
    counts = {}

    def count(page):
        for word in page.split():
            counts[word] = counts.get(word, 0) + 1

    with ThreadPoolExecutor(max_workers=3) as pool:
        list(pool.map(count, PAGES))
    return sorted(counts.items())


def word_counts_fixed():
    counts = {}
    lock = Lock()

    def count(page):
        for word in page.split():
            with lock:
                counts[word] = counts.get(word, 0) + 1

    with ThreadPoolExecutor(max_workers=3) as pool:
        list(pool.map(count, PAGES))
    return sorted(counts.items())


class Bank:
    def __init__(self):
        self.lock = threading.RLock()
        self.balances = {"ann": 100, "bob": 50}

    def add(self, name, amount):
        with self.lock:
            self.balances[name] += amount

    def transfer(self, source, target, amount):
        self.add(source, -amount)
        self.add(target, amount)

    def audit(self):
        with self.lock:
            assert sum(self.balances.values()) == 150


@bug(AssertionError)
def money_in_flight():
    bank = Bank()
    in_threads(lambda: bank.transfer("ann", "bob", 30), bank.audit)
    return bank.balances


def money_in_flight_fixed():
    bank = Bank()

    def pay():
        with bank.lock:
            bank.transfer("ann", "bob", 30)

    in_threads(pay, bank.audit)
    return bank.balances


SAMPLES = np.array([[0, 1, 1], [2, 1, 3]])


@bug(DATA_RACE, OTHER_RESULT)
def shared_histogram():
    bins = np.zeros(4, dtype=int)

    def tally(row):
        for value in row:
            bins[value] += 1

    threads = [Thread(target=tally, args=(row,)) for row in SAMPLES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return bins


def shared_histogram_fixed():
    bins = np.zeros((len(SAMPLES), 4), dtype=int)

    def tally(index):
        for value in SAMPLES[index]:
            bins[index, value] += 1

    threads = [Thread(target=tally, args=(index,)) for index in range(len(SAMPLES))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return bins.sum(axis=0)


@bug(AssertionError)
def ticket_read_after_unlock():
    last = 0
    lock = Lock()

    def next_ticket():
        nonlocal last
        with lock:
            last += 1
        return last

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(next_ticket) for _ in range(3)]
    assert sorted(future.result() for future in futures) == [1, 2, 3]


def ticket_read_after_unlock_fixed():
    last = 0
    lock = Lock()

    def next_ticket():
        nonlocal last
        with lock:
            last += 1
            return last

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(next_ticket) for _ in range(3)]
    assert sorted(future.result() for future in futures) == [1, 2, 3]


@bug(RuntimeError)
def dict_grows_during_a_loop():
    inboxes = {"ann": [], "bob": []}
    lock = Lock()

    def broadcast():
        for inbox in inboxes.values():
            inbox.append("hello")

    def connect():
        with lock:
            inboxes["eve"] = []

    in_threads(broadcast, connect)
    return inboxes["ann"], inboxes["bob"]


def dict_grows_during_a_loop_fixed():
    inboxes = {"ann": [], "bob": []}
    lock = Lock()

    def broadcast():
        with lock:
            known = list(inboxes.values())
        for inbox in known:
            inbox.append("hello")

    def connect():
        with lock:
            inboxes["eve"] = []

    in_threads(broadcast, connect)
    return inboxes["ann"], inboxes["bob"]


class Downloader:
    def __init__(self):
        self.connections = threading.BoundedSemaphore(2)
        self.received = 0

    def fetch(self, url):
        with self.connections:
            self.received += len(url)


class LockedDownloader(Downloader):
    def __init__(self):
        super().__init__()
        self.lock = Lock()

    def fetch(self, url):
        with self.connections, self.lock:
            self.received += len(url)


def download_with(downloader):
    threads = [Thread(target=downloader.fetch, args=(url,)) for url in ("a", "bb", "cccc")]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(timeout=1)
    return downloader.received


@bug(OTHER_RESULT)
def semaphore_taken_for_a_lock():
    return download_with(Downloader())


def semaphore_taken_for_a_lock_fixed():
    return download_with(LockedDownloader())
