"""For `runnext profile`: a process that traces all its executors, and saves the log at its exit.

An environment variable turns this on, so the script runs as an ordinary `python script.py`.
"""

import atexit
import os
import pickle
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from runnext.core.lowlevel import Scheduler
from runnext.tracing.log import PAUSE, RESUME, Log, LogSnapshot
from runnext.tracing.recorder import attach

_VARIABLE = "_RUNNEXT_PROFILE"
_explainers: dict[Hashable, Callable[[], str]] = {}  # any thread adds


class Profile(NamedTuple):
    recording: LogSnapshot
    explanations: list[str]  # of the functions under `parallel` that have run


def request(file: Path, max_events: int) -> dict[str, str]:
    """The environment for a process that is to save its profile in `file`."""
    return {**os.environ, _VARIABLE: f"{max_events} {file}"}


def collect(file: Path) -> Profile | None:
    """None if the process did not import runnext, or did not exit in the usual way."""
    profile: Profile | None = pickle.loads(file.read_bytes()) if file.exists() else None
    return profile


def explain_at_exit(key: Hashable, explain: Callable[[], str]) -> None:
    if _log is not None:
        _explainers[key] = explain


def include(scheduler: Scheduler) -> None:
    if _log is not None:
        attach(scheduler, _log)


def _begin(max_events: str, file: str) -> Log:
    log = Log(int(max_events))
    # These hooks run last to first, so this comes before the wait for unfinished work.
    threading._register_atexit(log.note, PAUSE, ())  # type: ignore[attr-defined]
    atexit.register(_save, log, Path(file), os.getpid())
    return log


def _save(log: Log, file: Path, process: int) -> None:
    if os.getpid() != process:  # a forked child
        return
    log.note(RESUME, None)
    part = file.with_suffix(".part")
    profile = Profile(log.so_far().portable(), [explain() for explain in [*_explainers.values()]])
    part.write_bytes(pickle.dumps(profile))
    part.replace(file)


_requested = os.environ.pop(_VARIABLE, None)  # so that the script's own children do not see it
_log = None if _requested is None else _begin(*_requested.split(" ", 1))
