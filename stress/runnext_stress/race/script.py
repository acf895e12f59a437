"""A script as a program to explore: each run starts it afresh, and its result is what it prints."""

import io
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from runnext.race.attempts import Attempt, attempt
from runnext.race.run import current_run
from runnext.race.strategies import Recipe
from runnext.race.veil import Suspicion


class Script:
    def __init__(self, path: Path, arguments: Sequence[str], timeout: float) -> None:
        self.path = path
        self.arguments = arguments
        self.timeout = timeout
        self.is_quiet = True  # or it has the terminal, as a debugger needs
        self.compares_output = True
        self.made_executor = False
        self.runs = 0
        self._output = io.BytesIO()

    def attempt(self, recipe: Recipe, veiled: Suspicion | None = None) -> Attempt:
        folder, modules = self.path.resolve().parent, set(sys.modules)
        self.runs += 1
        with ExitStack() as stack:
            stack.enter_context(chdir(os.getcwd()))
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(patch.object(sys, "argv", [str(self.path), *self.arguments]))
            stack.enter_context(patch.object(sys, "path", [str(folder), *sys.path]))
            # It is not on the main thread, which alone may set a handler.
            stack.enter_context(patch.object(signal, "signal", lambda number, handler: None))
            if self.is_quiet:
                self._output = _KeptOpen()
                stack.enter_context(redirect_stdout(_as_text(self._output)))
                stack.enter_context(redirect_stderr(_as_text(_KeptOpen())))
                stack.enter_context(patch.object(sys, "stdin", _as_text(_KeptOpen())))
            result = attempt(self._main, self.timeout, recipe, veiled)
        for name in set(sys.modules) - modules:
            if _lies_beside_script(name, folder):
                del sys.modules[name]
        return result

    def _main(self) -> list[str] | None:
        run = current_run()
        assert run is not None
        try:
            runpy.run_path(str(self.path), run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        finally:
            self.made_executor |= bool(run.schedulers)
        run.finish_work()
        if not (self.compares_output and self.is_quiet):
            return None
        # Sorted, since tasks that print may do so in any order.
        return sorted(self._output.getvalue().decode(errors="replace").splitlines())


class _KeptOpen(io.BytesIO):
    """A logging handler may outlive the run in which it was made."""

    def close(self) -> None:
        pass


def _as_text(raw: io.BytesIO) -> io.TextIOWrapper:
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _lies_beside_script(module: str, folder: Path) -> bool:
    """Such modules are the program's own. An environment inside that folder is not."""
    file = str(getattr(sys.modules[module], "__file__", None))
    stem = folder / module.partition(".")[0]
    return file == f"{stem}.py" or (file.endswith(".py") and file.startswith(f"{stem}{os.sep}"))
