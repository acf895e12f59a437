"""`RUNNEXT_DUMP=SIGUSR1`: that signal prints `runnext.dump()` to standard error.

A handler in Python can be set only by the main thread, and runs only when that is back from C.
`faulthandler`'s has neither limit. So it is pointed at a pipe, and a thread that reads the pipe
prints the dump. Importing runnext must start no thread, so the first executor starts this one.
"""

import faulthandler
import os
import signal
from contextlib import suppress
from functools import partial

from runnext.core.lowlevel import dump
from runnext_devices.environment import is_switched_off
from runnext_devices.sync.forking import FORK_HANDLERS
from runnext_devices.sync.interrupts import pop_into
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import as_bystander

_VARIABLE = "RUNNEXT_DUMP"
_UNUSABLE = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL", "SIGSEGV", "SIGSTOP")
_DUMP_HEADING = b"Stack (most recent call first)"  # `faulthandler` writes it once a signal
_HAS_C_HANDLER = hasattr(faulthandler, "register")  # not on Windows


def signal_named(text: str) -> int:
    name = text.strip().upper()
    known = {each.removeprefix("SIG"): int(x) for each, x in signal.Signals.__members__.items()}
    number = int(name) if name.isdecimal() else known.get(name.removeprefix("SIG"))
    if number is None or number not in signal.valid_signals():
        raise ValueError(f"{_VARIABLE} must name a signal, such as SIGUSR1, not {text!r}")
    if number in [getattr(signal, each, None) for each in _UNUSABLE]:
        raise ValueError(f"{_VARIABLE} must name a signal that a process survives, not {text!r}")
    return number


class DumpSignal:
    """The process's handlers for that signal."""

    def __init__(self) -> None:
        self._number = 0
        self._start_cell: list[bool] = []  # whoever pops it starts the thread
        self._pipe: tuple[int, ...] = ()  # written by whoever pops the cell
        self._handler: object = None  # that Python knew of after `install`

    def install(self) -> None:
        """Called as runnext is imported."""
        text = os.environ.get(_VARIABLE, "")
        if not text.strip() or is_switched_off(_VARIABLE):
            return
        self._number = signal_named(text)
        with suppress(ValueError):  # this is not the main thread
            signal.signal(self._number, _print_dump)
        self._handler = signal.getsignal(self._number)
        if _HAS_C_HANDLER:
            self._wait_for_an_executor()
            FORK_HANDLERS.add(self)

    def listen(self) -> None:
        """Called as an executor is made. It leaves alone a handler that the program has set."""
        if not pop_into([], self._start_cell) or signal.getsignal(self._number) != self._handler:
            return
        reading, writing = self._pipe = os.pipe()
        os.set_blocking(writing, False)
        with suppress(RuntimeError):  # no thread is to be had
            SYSTEM.start_thread(partial(_serve, reading), "runnext-dump", daemon=True)
            faulthandler.register(self._number, writing, all_threads=False)

    def _wait_for_an_executor(self) -> None:
        self._start_cell = [True]
        if self._handler is not _print_dump:  # then the signal would end the process
            faulthandler.register(self._number, 2, all_threads=False)  # others may be running

    def _after_fork(self) -> None:
        """The pipe leads to the parent's thread, so the child needs one of its own."""
        pipe, self._pipe = self._pipe, ()
        if pipe and signal.getsignal(self._number) == self._handler:
            faulthandler.unregister(self._number)
            self._wait_for_an_executor()
        for end in pipe:
            os.close(end)


@as_bystander()
def _serve(pipe: int) -> None:
    with suppress(OSError):  # the program has closed it
        _print_on_each_signal(pipe)


def _print_on_each_signal(pipe: int) -> None:
    while written := os.read(pipe, 1 << 16):
        if _DUMP_HEADING in written:
            _print_dump()


def _print_dump(*_: object) -> None:
    """Not through `sys.stderr`, whose lock the interrupted code may hold."""
    left = memoryview(f"{dump()}\n".encode(errors="backslashreplace"))
    with suppress(OSError):
        while left:
            left = left[os.write(2, left) :]


DUMP_SIGNAL = DumpSignal()
