"""State that a library keeps, in an object that threads share or for the whole process."""

import io
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from . import OTHER_RESULT, bug, in_threads


@bug(OTHER_RESULT)
def global_random_seed():
    def roll(seed):
        random.seed(seed)
        return [random.randint(1, 6) for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(roll, [1, 2]))


def global_random_seed_fixed():
    def roll(seed):
        dice = random.Random(seed)
        return [dice.randint(1, 6) for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(roll, [1, 2]))


@bug(OTHER_RESULT)
def global_numpy_seed():
    means = np.zeros(2)

    def simulate(trial):
        np.random.seed(trial)
        means[trial] = np.random.normal(size=8).mean()

    in_threads(lambda: simulate(0), lambda: simulate(1))
    return means


seed_lock = threading.Lock()


def global_numpy_seed_fixed():
    means = np.zeros(2)

    def simulate(trial):
        with seed_lock:
            np.random.seed(trial)
            sample = np.random.normal(size=8)
        means[trial] = sample.mean()

    in_threads(lambda: simulate(0), lambda: simulate(1))
    return means


@bug(OTHER_RESULT)
def one_generator_for_all():
    generator = np.random.default_rng(0)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(generator.random, 4) for _ in range(3)]
    return np.stack([future.result() for future in futures])


def one_generator_for_all_fixed():
    generators = np.random.default_rng(0).spawn(3)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(generator.random, 4) for generator in generators]
    return np.stack([future.result() for future in futures])


@bug(AssertionError)
def one_file_position():
    archive = io.BytesIO(b"aaaabbbbcccc")

    def record(index):
        archive.seek(4 * index)
        return archive.read(4)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(record, range(3))) == [b"aaaa", b"bbbb", b"cccc"]


def one_file_position_fixed():
    archive, lock = io.BytesIO(b"aaaabbbbcccc"), threading.Lock()

    def record(index):
        with lock:
            archive.seek(4 * index)
            return archive.read(4)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(record, range(3))) == [b"aaaa", b"bbbb", b"cccc"]


@bug(OTHER_RESULT)
def one_database_cursor():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        cursor, lock = database.cursor(), threading.Lock()

        def double(number):
            with lock:
                cursor.execute("select 2 * ?", (number,))
            with lock:
                return cursor.fetchall()

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(double, [1, 2]))


def one_database_cursor_fixed():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        cursor, lock = database.cursor(), threading.Lock()

        def double(number):
            with lock:
                cursor.execute("select 2 * ?", (number,))
                return cursor.fetchall()

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(double, [1, 2]))
