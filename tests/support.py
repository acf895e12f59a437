"""Tools for forcing an order of events."""

import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import tracemalloc
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pytest

import runnext
from runnext.backends import jit
from runnext.core.settings import Internals
from runnext.race.simulation.run import current_run
from runnext.tensor.host import execution
from runnext.tensor.lowering import programs, rules, templates

PATIENCE = 60  # seconds; reached only by a test that is failing


@contextmanager
def memory_traced():
    """The JIT is idle meanwhile, since what its thread imports and compiles would be counted."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNEXT_JIT", "0")
        jit.wait()
        tracemalloc.start()
        try:
            yield
        finally:
            tracemalloc.stop()


def until(condition):
    """Wait for another thread to bring about a state that has no event of its own."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        if (run := current_run()) is None:
            time.sleep(0.001)
        else:
            run.poll(run)


@contextmanager
def interrupted_in(function, when=lambda: True):
    """The block must end by one Ctrl-C, which lands inside `function` once `when()` holds.

    The key is pressed again and again, since Python misses a signal that comes just as it blocks.
    Needs the `ctrl_c` fixture, which puts the handler back.
    """
    is_over, unraised = threading.Event(), [KeyboardInterrupt]

    def handle(number, frame):
        stack = [each.f_code for each, _ in traceback.walk_stack(frame)]
        if function.__code__ in stack and unraised:
            raise unraised.pop()

    def press():
        until(lambda: is_over.is_set() or when())
        while unraised and not is_over.wait(0.001):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, handle)
    (thread := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        is_over.set()
        thread.join()


def fail(error):
    raise error


def until_cancelled():
    """A task that runs until it is told to stop."""
    until(runnext.check_cancelled)


def executor(workers, **options):
    internal = {name: options.pop(name) for name in vars(Internals()) if name in options}
    return runnext.Executor(workers, _internals=Internals(**internal), **options)


def all_parked(ex):
    pool = ex._scheduler.pool
    return len(pool.idle) == len(pool.workers) and len(pool.parked) == len(pool.runners)


@contextmanager
def workers_held(ex):
    """Occupy every worker, so that whatever is submitted inside stays pending."""
    count = len(ex.stats().workers)
    started, release = [], threading.Event()

    def hold():
        started.append(True)
        until(release.is_set) if current_run() else release.wait(PATIENCE)

    holders = [ex.submit(hold) for _ in range(count)]
    until(lambda: len(started) == count)
    try:
        yield
    finally:
        release.set()
    for holder in holders:
        holder.result()


def with_threads_started(ex):
    """Without the GIL, each new thread allocates a table as long as all the code imported."""
    with workers_held(ex):
        queued = ex.submit(int)  # which starts the monitor
    queued.result()
    return ex


def make_cheap(ex, fn):
    """As if `fn` had always returned at once."""
    ex._scheduler.costs.of(fn).seconds = 0.0
    return fn


def run_child(source, **options):
    """Run a program that might hang, or that ends its process, on its own."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def run_script(folder, source, **options):
    """Likewise from a file, where `parallel` finds its source."""
    (script := folder / "script.py").write_text(textwrap.dedent(source), "utf-8")
    command = [sys.executable, script]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def assert_same(actual, expected):
    """`actual` is what NumPy gave, down to dtype, shape and being a scalar."""
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        return
    if isinstance(actual, runnext.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual = actual.numpy()
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


class LateDevice(runnext.Device):
    """Does its work in order on a thread of its own, and only while `running` is set."""

    class Buffer:
        array = error = None

    def __init__(self, name="late"):
        self.name = name
        self.running = threading.Event()
        self.running.set()
        self.calls = []
        self._steps = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def launch(self, kernel, inputs, sizes, writes):
        buffers = [self.Buffer() for _ in sizes]

        def step():
            results = kernel(np, *[buffer.array for buffer in inputs])
            for buffer, result in zip(buffers, results, strict=True):
                buffer.array = result

        written = [*inputs[len(inputs) - writes :], *buffers]
        return buffers, self._enqueue("launch", step, inputs, written)

    def send(self, source):
        buffer = self.Buffer()

        def step():
            buffer.array = np.array(source, order="C")

        event = self._enqueue("send", step, [], [buffer])
        return buffer, event, event

    def receive(self, source, destination):
        def step():
            destination[:] = source.array.ravel("K").tobytes()

        return self._enqueue("receive", step, [source], [])

    def close(self):
        self.running.set()
        self._steps.put(None)
        self._thread.join()

    def _enqueue(self, kind, step, read, written):
        event = runnext.Event()
        self._steps.put((step, read, written, event))
        self.calls.append(kind)
        return event

    def _serve(self):
        while (item := self._steps.get()) is not None:
            self.running.wait()
            self._perform(*item)
            del item

    def _perform(self, step, read, written, event):
        error = next((buffer.error for buffer in read if buffer.error), None)
        try:
            if error is None:
                step()
        except Exception as raised:
            error = raised
        for buffer in written:
            buffer.error = error
        event.settle(error)


class _Labelled(np.ndarray):
    """A subclass that changes no behaviour."""


def _read_only(array, folder):
    array.flags.writeable = False
    return array


def _mapped(array, folder):
    np.save(folder / "mapped.npy", array)
    return np.load(folder / "mapped.npy", mmap_mode="r")


AWKWARD = {
    "strided": lambda array, folder: array[::2, ::-3],
    "fortran": lambda array, folder: np.asfortranarray(array),
    "read-only": _read_only,
    "memory-mapped": _mapped,
    "byte-swapped": lambda array, folder: array.astype(array.dtype.newbyteorder()),
    "unaligned": lambda array, folder: np.frombuffer(b"\0" + array.tobytes(), offset=1),
    "field": lambda array, folder: np.asarray(np.rec.fromarrays([array > 0, array]))["f1"],
    "broadcast": lambda array, folder: np.broadcast_to(array[0], array.shape),
    "empty": lambda array, folder: array[:0],
    "0-d": lambda array, folder: array[1, 2, ...],
    "subclassed": lambda array, folder: array.view(_Labelled),
}


def awkward(kind, folder):
    return AWKWARD[kind](np.arange(24.0).reshape(4, 6), folder)


@contextmanager
def programs_seen():
    """The programs that run on the CPU meanwhile."""
    seen, run = [], execution.HostRun
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "HostRun", lambda *x: seen.append(x[0]) or run(*x))
        yield seen


def sum_as_numpy_up_to(monkeypatch, terms):
    """Programs that were made under another limit must not be found, now or later."""
    monkeypatch.setattr(rules, "MAX_NUMPY_TERMS", terms)
    program_for = lru_cache(programs.program_for.__wrapped__)
    program_of = lru_cache(templates.program_of.__wrapped__)
    for module in (programs, templates, execution):
        monkeypatch.setattr(module, "program_for", program_for)
    for module in (templates, execution):
        monkeypatch.setattr(module, "program_of", program_of)
