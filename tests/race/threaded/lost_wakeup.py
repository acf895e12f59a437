"""A signal that comes when nobody listens, or that reaches the wrong thread."""

import threading
from collections import deque
from functools import partial
from threading import Condition, Event

from . import DEADLOCK, bug, in_threads

model_loaded = Condition()


@bug(DEADLOCK)
def waits_with_no_predicate():
    model = {}

    def predict():
        with model_loaded:
            model_loaded.wait()
            model["answer"] = model["weight"] * 2

    def load():
        with model_loaded:
            model["weight"] = 21
            model_loaded.notify()

    in_threads(predict, load)
    return model["answer"]


def waits_with_no_predicate_fixed():
    model = {}

    def predict():
        with model_loaded:
            model_loaded.wait_for(lambda: "weight" in model)
            model["answer"] = model["weight"] * 2

    def load():
        with model_loaded:
            model["weight"] = 21
            model_loaded.notify()

    in_threads(predict, load)
    return model["answer"]


class Reply:
    def __init__(self):
        self.arrived = Condition(threading.Lock())
        self.body = None

    def deliver(self, body):
        with self.arrived:
            self.body = body
            self.arrived.notify_all()


@bug(TimeoutError)
def checks_outside_the_lock():
    reply = Reply()
    threading.Thread(target=reply.deliver, args=("pong",)).start()
    if reply.body is None:
        with reply.arrived:
            if not reply.arrived.wait(timeout=30):
                raise TimeoutError("no reply")
    return reply.body


def checks_outside_the_lock_fixed():
    reply = Reply()
    threading.Thread(target=reply.deliver, args=("pong",)).start()
    with reply.arrived:
        while reply.body is None:
            reply.arrived.wait(timeout=30)
    return reply.body


@bug(DEADLOCK)
def clears_the_event_after_draining():
    pending, written = deque(), []
    has_work = Event()

    def log():
        for line in ("starting", "done"):
            pending.append(line)
            has_work.set()

    def write():
        while len(written) < 2:
            has_work.wait()
            while pending:
                written.append(pending.popleft())
            has_work.clear()

    in_threads(write, log)
    return written


def clears_the_event_after_draining_fixed():
    pending, written = deque(), []
    has_work = Event()

    def log():
        for line in ("starting", "done"):
            pending.append(line)
            has_work.set()

    def write():
        while len(written) < 2:
            has_work.wait()
            has_work.clear()
            while pending:
                written.append(pending.popleft())

    in_threads(write, log)
    return written


@bug(DEADLOCK)
def notify_reaches_the_wrong_waiter():
    changed, printed = Condition(), []

    def print_in_turn(number):
        with changed:
            while len(printed) != number:
                changed.wait()
            printed.append(number)
            changed.notify()

    in_threads(*(partial(print_in_turn, number) for number in range(3)))
    return printed


def notify_reaches_the_wrong_waiter_fixed():
    changed, printed = Condition(), []

    def print_in_turn(number):
        with changed:
            while len(printed) != number:
                changed.wait()
            printed.append(number)
            changed.notify_all()

    in_threads(*(partial(print_in_turn, number) for number in range(3)))
    return printed


@bug(AssertionError)
def event_set_and_cleared_at_once():
    ready, go = threading.Semaphore(0), Event()

    def runner():
        ready.release()
        assert go.wait(timeout=30), "missed the start"

    def starter():
        ready.acquire()
        ready.acquire()
        go.set()
        go.clear()

    in_threads(runner, runner, starter)


def event_set_and_cleared_at_once_fixed():
    ready, go = threading.Semaphore(0), Event()

    def runner():
        ready.release()
        go.wait()

    def starter():
        ready.acquire()
        ready.acquire()
        go.set()

    in_threads(runner, runner, starter)


class Mailbox:
    def __init__(self):
        self.letters = []
        self.not_empty = Condition()

    def put(self, letter):
        with self.not_empty:
            self.letters.append(letter)
            if len(self.letters) == 1:
                self.not_empty.notify()

    def get(self):
        with self.not_empty:
            while not self.letters:
                self.not_empty.wait()
            return self.letters.pop(0)


class NotifyingMailbox(Mailbox):
    def put(self, letter):
        with self.not_empty:
            self.letters.append(letter)
            self.not_empty.notify()


def deliver_through(mailbox):
    received = []

    def send():
        mailbox.put("a")
        mailbox.put("b")

    def receive():
        received.append(mailbox.get())

    in_threads(send, receive, receive)
    return sorted(received)


@bug(DEADLOCK)
def notifies_only_for_the_first_item():
    return deliver_through(Mailbox())


def notifies_only_for_the_first_item_fixed():
    return deliver_through(NotifyingMailbox())
