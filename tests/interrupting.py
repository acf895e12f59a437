"""A program that interrupts what a user does with an executor, and checks what is left.

Run as `interrupting.py everywhere ACTION` or `interrupting.py randomly COUNT`.
"""

import concurrent.futures as cf
import faulthandler
import itertools
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np

import runnext
from runnext.core.blas import GOVERNOR
from support import PATIENCE, until

USUAL_ERRSTATE = np.geterr()
holding = []  # while it has an item, a signal raises nothing


class Scene:
    """An executor, and what the interrupted code had got from it."""

    def __init__(self, ex):
        self.ex = ex
        self.ran, self.futures, self.gates = [], [], []
        self.numbers = itertools.count()
        self.array = np.zeros(4)
        self.tensor = None
        self.last_words = []  # calls that finish and check what the action has begun
        self.expected = []  # tensors, each with the values that all its elements may have

    def note(self, number, *inputs):
        self.ran.append(number)
        return number

    def submit(self, *inputs, to=None):
        self.futures.append(
            future := (to or self.ex).submit(self.note, next(self.numbers), *inputs)
        )
        return future

    def gated(self):
        """Futures that are pending when a wait begins, and that a worker then sets off."""
        self.gates.append(gate := runnext.Future())
        futures = [self.submit(gate) for _ in range(2)]
        self.ex.submit(lambda: open_gate(gate))
        return futures

    def check(self):
        """Submits nothing at first, since that would make up for a lost wake-up."""
        for gate in self.gates:
            open_gate(gate)
        for call in self.last_words:
            call()
        scheduler = self.ex._scheduler
        for future in self.futures:
            until(future.done)
            assert future.cancelled() or future.result() in self.ran
        until(lambda: not (scheduler.blocked or scheduler.waits or scheduler.pool.has_work()))
        assert set(Counter(self.ran).values()) <= {1}, "a task ran twice"
        assert not scheduler.scopes, "a group stayed open"
        if not scheduler.closed:
            self.ex.submit(len, runnext.writes(self.array)).result(PATIENCE)
            assert len(set(self.array)) == 1
            barrier = threading.Barrier(2)
            self.ex.gather([self.ex.submit(barrier.wait, PATIENCE) for _ in "ab"]).result(PATIENCE)
        if self.tensor is not None:
            try:
                assert len(set(self.tensor.numpy())) == 1
            except RuntimeError as error:
                if "a write to this tensor was cut short" not in str(error):
                    raise
        for tensor, values in self.expected:
            assert set(tensor.numpy().flat) in [{value} for value in values], values
        assert np.geterr() == USUAL_ERRSTATE

    def expect(self, tensor, value):
        self.expected.append((tensor, [value]))
        return tensor

    def counter(self, device, size=4):
        self.ex._dispatcher.inline_seconds = -1.0
        return self.expect(self.ex.tensor(np.ones(size), device=device), 1)

    def double(self, tensor):
        """An interrupted write happens once or not at all, and one that has returned happens."""
        (values,) = [values for each, values in self.expected if each is tensor]
        values.append(2 * values[0])
        tensor *= 2
        del values[0]


def open_gate(gate):
    try:
        gate.set_result(None)
    except cf.InvalidStateError:
        pass


def chain(scene):
    scene.submit(scene.submit(scene.submit()), scene.submit()).result()


def set_result(scene):
    scene.gates.append(gate := runnext.Future())
    dependants = [scene.submit(gate), scene.submit(gate, scene.submit())]
    gate.set_result(None)
    scene.ex.gather(dependants).result()


def cancel(scene):
    scene.gates.append(gate := runnext.Future())
    first = scene.submit(gate)
    scene.submit(first)
    first.cancel()


def group(scene):
    with scene.ex.group() as group:
        scene.submit(scene.submit(to=group), to=group)


def cancelled_group(scene):
    scene.gates.append(gate := runnext.Future())
    with scene.ex.group() as group:
        scene.submit(scene.submit(gate, to=group), to=group)
        group.cancel()


def declared(scene):
    scene.submit(runnext.reads(scene.array[:2]))
    scene.ex.submit(np.add, runnext.reads(scene.array), 1, out=runnext.writes(scene.array))
    scene.submit(runnext.writes(scene.array[1:])).result()


def tensors(scene, device="cpu"):
    scene.ex._dispatcher.inline_seconds = -1.0
    scene.tensor = tensor = scene.ex.tensor(np.zeros(4), device=device)
    tensor += np.sin(tensor)
    scene.submit(tensor).result()


def record(scene, device):
    ones = scene.counter(device)
    three = scene.expect(scene.expect(ones + 1, 2) + 1, 3)  # the second is like the first
    scene.expect(three[:] + 1, 4)  # a view gives the one its storage, and the start the other
    scene.ex._dispatcher.start_deferred()


def write(scene, device):
    ones = scene.counter(device)
    scene.expect(ones + 5, 6)
    scene.double(ones)
    scene.double(ones)


def fallible(scene, device):
    ones = scene.counter(device, (1, 1))
    scene.expect(scene.expect(np.linalg.inv(ones + 1), 0.5) + 1, 1.5).numpy()


def flush(scene, device):
    ones = scene.counter(device)
    scene.double(ones)
    assert ones.event is not None
    scene.double(ones)
    scene.ex._dispatcher.start_deferred()


def wait_for_graph(scene, device, size=4):
    ones = scene.counter(device, size)
    scene.double(ones)
    scene.expect(ones[:4] @ ones[:4], 16).numpy()


def replay(scene, way):
    def step():
        ones[...] *= 2
        return np.sort(ones) if way == "job" else ones + 0

    watch = sys.getprofile()
    sys.setprofile(None)  # capturing has too many points to try each; real signals land in it
    ones = scene.counter("cpu")
    scene.ex._dispatcher.inline_seconds = -1.0 if way == "task" else 1.0
    graph, (_, values) = scene.ex.capture(step), scene.expected[-1]
    sys.setprofile(watch)
    values.append(2)
    result = graph()
    del values[0]
    scene.expect(result, 2).numpy()


def product(scene):
    square = scene.ex.tensor(np.ones((4, 4)))
    (square @ square).numpy()


def dask_graph(scene, **options):
    from runnext.dask import get

    graph = {"a": (scene.note, next(scene.numbers)), "b": (id, "a"), "c": (id, "a")}
    get(graph, ["b", "c"], executor=scene.ex, **options)


@contextmanager
def signals_held():
    """For setting a scene."""
    watch = sys.getprofile()
    try:
        holding.append(True)
        sys.setprofile(None)
        yield
    finally:
        holding.clear()
        sys.setprofile(watch)


def receive(scene, capacity=0, take=runnext.Channel.receive):
    """From a blocked sender, and then from one that comes only once we wait."""
    got, sent = [], []

    async def produce():
        for value in range(capacity + 2):
            await channel.asend(value)
            sent.append(value)
            while value == capacity and not (channel._receivers.first or is_over):
                await runnext.timer(0.0002)
        channel.close()

    def check():
        is_over.append(True)
        got.extend(channel)
        until(lambda: len(sent) == capacity + 2)
        assert got == sent, got

    channel, is_over = runnext.Channel(capacity), []
    with signals_held():
        scene.ex.submit(produce)
        scene.last_words.append(check)
        until(lambda: channel._senders.first)
    for _ in range(capacity + 2):
        got.append(take(channel))


def send(scene):
    """To a suspended task and a parked one, which the close then readies too."""
    got, sent = [], []

    async def consume():
        async for value in channel:
            got.append(value)

    def check():
        until(lambda: len(got) >= len(sent))
        if not channel._is_closed:
            channel.close()
        for future in futures:
            future.result(PATIENCE)
        assert sorted(got) in (sent, [*sent, len(sent)]), got

    channel = runnext.Channel()
    with signals_held():
        futures = [scene.ex.submit(consume), scene.ex.submit(lambda: [*map(got.append, channel)])]
        scene.last_words.append(check)
        until(lambda: channel._receivers.first is not channel._receivers.last)
    for value in range(2):
        channel.send(value)
        sent.append(value)
    channel.close()


def timers(scene):
    scene.last_words.append(lambda: runnext.timer(1e-6).result(PATIENCE))
    scene.last_words.append(lambda: until(lambda: not scene.ex._scheduler.scopes))
    runnext.timer(3600).cancel()
    scene.submit(runnext.timer(1e-4), to=scene.ex.options(timeout=3600)).result()


def limit(scene):
    with scene.ex.group(limit=1) as group:
        scene.last_words.append(lambda: until(lambda: not group._scope.limit._holders))
        scene.submit(runnext.timer(1e-3), to=group)
        scene.submit(to=group)


def shutdown(scene):
    scene.submit(scene.submit())
    scene.ex.shutdown(cancel_futures=True)


ACTIONS = {
    "submit": lambda scene: scene.submit().result(),
    "chain": chain,
    "set_result": set_result,
    "cancel": cancel,
    "callback": lambda scene: scene.gated()[0].add_done_callback(id),
    "map": lambda scene: list(scene.ex.map(scene.note, itertools.islice(scene.numbers, 3))),
    "wait": lambda scene: cf.wait(scene.gated()),
    "wait-first": lambda scene: cf.wait(scene.gated(), return_when=cf.FIRST_COMPLETED),
    "as_completed": lambda scene: list(cf.as_completed(scene.gated())),
    "group": group,
    "cancelled-group": cancelled_group,
    "declared": declared,
    "tensors": tensors,
    "device": lambda scene: tensors(scene, "sim:0"),
    **{
        f"{action.__name__}-{device}": partial(action, device=device)
        for action in (record, write, fallible, flush, wait_for_graph)
        for device in ("cpu", "sim:0")
    },
    "wait_for_tiles": partial(wait_for_graph, device="cpu", size=200_000),
    **{f"replay-{way}": partial(replay, way=way) for way in ("serial", "job", "task")},
    "product": product,
    "dask": dask_graph,
    "dask-reported": lambda scene: dask_graph(scene, cache={}),
    "receive": receive,
    "receive-buffered": partial(receive, capacity=1),
    "select": partial(receive, take=lambda channel: runnext.select(channel, runnext.Event())[1]),
    "send": send,
    "timers": timers,
    "limit": limit,
    "shutdown": shutdown,
}


def new_executor():
    return runnext.Executor(2, devices=["sim:0"])


def is_interrupted_at(point, action, scene):
    """Python looks for signals as a function starts and after a call to C."""
    points = itertools.count()

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt  # which also ends the profiling

    try:
        sys.setprofile(watch)
        action(scene)
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    return next(points) > point


def everywhere(name):
    """On a new executor each time, and again on one whose threads are there already."""
    ACTIONS[name](scene := Scene(new_executor()))  # so that no import is interrupted
    scene.check()
    interrupts = 0
    for is_warm in (False, True):
        for point in itertools.count():
            with new_executor() as ex:
                if is_warm:
                    Scene(ex).check()
                faulthandler.dump_traceback_later(PATIENCE / 2, exit=True)
                print(f"warm={is_warm} {point=}", flush=True)
                if not is_interrupted_at(point, ACTIONS[name], scene := Scene(ex)):
                    break
                scene.check()
            interrupts += 1
            assert not GOVERNOR._requests
    return interrupts


def randomly(count):
    """By a real signal, which also lands in the middle of a blocking call."""
    rng, is_armed = random.Random(0), False

    def on_alarm(signum, frame):
        if is_armed and not holding:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, on_alarm)
    actions, interrupts = [name for name in ACTIONS if name != "shutdown"], 0
    with new_executor() as ex:
        seconds = {}
        for name in actions * 2:
            began = time.perf_counter()
            ACTIONS[name](scene := Scene(ex))
            seconds[name] = min(seconds.get(name, 0.005), time.perf_counter() - began)
            scene.check()
        while interrupts < int(count):
            name, scene = rng.choice(actions), Scene(ex)
            faulthandler.dump_traceback_later(PATIENCE / 2, exit=True)
            print(name, flush=True)
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2 * seconds[name]))
                ACTIONS[name](scene)
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
                interrupts += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            scene.check()
    assert not GOVERNOR._requests
    return interrupts


def ignore_interrupts(unraisable):
    """Python drops one that lands in a finalizer."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    sys.unraisablehook = ignore_interrupts
    print({"everywhere": everywhere, "randomly": randomly}[sys.argv[1]](sys.argv[2]))
