"""Buggy programs in plain threaded Python. None of them imports runnext.

Each is a function of no arguments that resets its own state. Its twin has the same name with
`_fixed` added, and returns the same value under every schedule.
"""

import threading

DATA_RACE = "data race"
DEADLOCK = "deadlock"
OTHER_RESULT = "the result differs"


def bug(*symptoms):
    """Marks a buggy program with the ways in which it can fail: those above, or exception types."""

    def mark(program):
        program.symptoms = symptoms
        return program

    return mark


def in_threads(*targets):
    threads = [threading.Thread(target=target) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
