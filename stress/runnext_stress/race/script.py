"""A script as a program to explore: each run starts it afresh, and its result is what it prints."""

import atexit
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from runnext.race.detector.masking import CandidateRace
from runnext.race.search.attempts import Attempt, attempt
from runnext.race.simulation.run import current_run
from runnext.race.strategies import ScheduleSpec
from runnext_stress.race.capture import Capture
from runnext_stress.race.targets import Target


class Script:
    def __init__(self, target: Target, arguments: Sequence[str], timeout: float) -> None:
        self.target = target
        self.arguments = arguments
        self.timeout = timeout
        self.is_quiet = True  # or it has the terminal, as a debugger needs
        self.compares_output = True
        self.is_concurrent = False  # some run has made an executor or started a thread
        self.runs = 0
        self.longest_run = 0.0  # in seconds
        self._pid = os.getpid()
        self.output, self.errors = Capture(), Capture()  # of the latest run
        self._exit_handlers: list[Callable[[], object]] = []

    def attempt(self, spec: ScheduleSpec, masked: CandidateRace | None = None) -> Attempt:
        self.runs += 1
        with ExitStack() as stack:
            stack.enter_context(self._as_main_module())
            stack.enter_context(chdir(os.getcwd()))
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(patch.object(sys, "argv", [self.target.argv0, *self.arguments]))
            stack.enter_context(patch.object(atexit, "register", self._register))
            stack.enter_context(patch.object(os, "_exit", self._exit))
            # It is not on the main thread, which alone may handle signals.
            stack.enter_context(patch.object(signal, "signal", lambda *_: signal.SIG_DFL))
            stack.enter_context(patch.object(signal, "set_wakeup_fd", lambda *_, **__: -1))
            if self.is_quiet:
                stack.enter_context(redirect_stdout(self.output.restart()))
                stack.enter_context(redirect_stderr(self.errors.restart()))
                nothing = stack.enter_context(open(os.devnull))
                stack.enter_context(patch.object(sys, "stdin", nothing))
            began = time.perf_counter()
            result = attempt(self._main, self.timeout, spec, masked)
        self.longest_run = max(self.longest_run, time.perf_counter() - began)
        return result

    @contextmanager
    def _as_main_module(self) -> Iterator[None]:
        with importing_from(self.target.folder):
            before, sys.modules["__main__"] = sys.modules["__main__"], self.target.new_module()
            try:
                yield
            finally:
                sys.modules["__main__"] = before

    def _exit(self, status: int) -> NoReturn:
        """Ending the process would end the search too, and with the script's exit code."""
        if os.getpid() != self._pid:  # a forked child
            _exit_process(status)
        raise SystemExit(status)

    def _register(self, handler: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        """The script's own handlers run at the end of each run, and a library's at real exit."""
        if sys._getframe(1).f_globals is vars(sys.modules["__main__"]):
            self._exit_handlers.append(partial(handler, *args, **kwargs))
            return handler
        return _register_for_process(handler, *args, **kwargs)

    def _main(self) -> list[str] | None:
        run, self._exit_handlers = current_run(), []
        assert run is not None
        try:
            if self.target.spec is not None and self.target.spec.parent:
                importlib.import_module(self.target.spec.parent)
            exec(self.target.code, vars(sys.modules["__main__"]))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        run.finish_work()
        while self._exit_handlers:
            self._exit_handlers.pop()()
        for stream in (sys.stdout, sys.stderr):  # which the script may have replaced
            with suppress(AttributeError, ValueError):
                stream.flush()
        self.is_concurrent |= run.is_concurrent
        # Sorted, since tasks that print may do so in any order.
        return sorted(self.output.lines()) if self.compares_output and self.is_quiet else None


_register_for_process = atexit.register
_exit_process = os._exit


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Modules that the block imports from there are forgotten at its end."""
    before = set(sys.modules)
    with patch.object(sys, "path", [str(folder), *sys.path]):
        yield
        own = [name for name in sys.modules.keys() - before if _lies_in(folder, name)]
    for name in own:
        del sys.modules[name]


def _lies_in(folder: Path, module: str) -> bool:
    """As a module that is imported from there. One in an environment inside it is not."""
    facts = getattr(sys.modules[module], "__dict__", {})
    stem = folder / module.partition(".")[0]
    if file := str(facts.get("__file__") or ""):
        return file == f"{stem}.py" or (file.endswith(".py") and file.startswith(f"{stem}{os.sep}"))
    return any(Path(place).is_relative_to(stem) for place in facts.get("__path__", ()))
