"""Requests for loops, the thread that serves them, and the cache of what it has compiled."""

import sys
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import TypeAlias

from runnext.backends.jit.machine import MachineCode, compile_for_host
from runnext.backends.jit.structure import Structure, structure_of
from runnext.graph.ir import Map, Operand, View
from runnext_devices.environment import is_switched_off
from runnext_devices.sync.callbacks import logger
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.service_thread import ServiceThread

Done: TypeAlias = Callable[[int, object], None]

LLVM = "llvmlite.binding"
MAX_CACHED = 512
MAX_QUEUED = 256

# Any thread appends, and the service thread pops. A forked child serves them at its next request.
_jobs: deque[Callable[[], None]] = deque()
# Only the service thread writes these. None stands for a run that could not be compiled.
_cache: dict[Structure, MachineCode | None] = {}
_has_failed = False

_service_thread = ServiceThread(SYSTEM, "runnext-jit", lambda: None)


def is_available() -> bool:
    return not is_switched_off("RUNNEXT_JIT") and _is_installed()


def is_loaded() -> bool:
    return LLVM in sys.modules


@cache
def _is_installed() -> bool:
    return find_spec("llvmlite") is not None


def request(
    nodes: Sequence[Map],
    inputs: Sequence[Operand],
    uniform: Sequence[bool],
    outputs: Sequence[View],
    done: Done,
) -> None:
    """Have `done(address, owner)` called: now if the loop is cached, or else once it is compiled.

    It is never called if the queue is full or compiling fails. The code is valid while `owner`
    lives. It is `void f(char **args, const intptr_t *n)`, where `args` are the inputs and then the
    outputs, of `*n` contiguous elements each, or one for a uniform input. No output may overlap
    an input.

    The loop raises every floating-point flag that NumPy would. Its results are NumPy's, NaN
    payloads aside, unless it raises the invalid flag for a float that is out of an integer's range.
    """
    run = structure_of(nodes, inputs, uniform, outputs)
    if (code := _cache.get(run)) is not None:
        done(code.address, code)
        return
    if len(_jobs) < MAX_QUEUED:
        _jobs.append(partial(_answer, run, done))
    _service_thread.call(_serve)


def wait() -> None:
    """Block until all requests so far are done."""
    reached = allocate_lock()
    reached.acquire()
    _jobs.append(reached.release)
    _service_thread.call(_serve)
    reached.acquire()


def _serve() -> None:
    while _jobs:
        try:
            _jobs.popleft()()
        except Exception:
            logger.exception("exception in a callback of the JIT")


def _answer(run: Structure, done: Done) -> None:
    if run not in _cache:
        while len(_cache) >= MAX_CACHED:
            del _cache[next(iter(_cache))]  # the oldest; whoever uses it still owns it
        _cache[run] = _compiled(run)
    if (code := _cache[run]) is not None:
        done(code.address, code)


def _compiled(run: Structure) -> MachineCode | None:
    global _has_failed
    try:
        return compile_for_host(run)
    except Exception:
        if not _has_failed:
            _has_failed = True
            logger.warning("the JIT could not compile a loop, so NumPy's are used", exc_info=True)
        return None
