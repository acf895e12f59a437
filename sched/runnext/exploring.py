"""`explore` and `replay`."""

import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from runnext.core.lowlevel import GOVERNOR, label_of
from runnext.defaults import set_default_executor
from runnext.executor import Executor
from runnext.race.modes import DEFAULT_TIMEOUT, checked_seed, is_being_explored
from runnext.race.switching import Switching
from runnext_devices.sync.callbacks import logger

if TYPE_CHECKING:
    from runnext.race.search.explorer import Search

T = TypeVar("T")

DEFAULT_RUNS = 100


def explore(
    program: Callable[[Executor], T],
    *,
    runs: int = DEFAULT_RUNS,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    switch: str = "lines",
    include: Iterable[str] = (),
    **options: Any,
) -> T:
    """Call `program(executor)` under `runs` schedules, and return the value that all of them gave.

    Raises `RaceError` for a data race, a deadlock, an exception or a value that differs.
    `timeout` is the seconds that one step may spend blocked. `switch` is "lines", "sync" or
    "tasks", and `include` names libraries to switch inside. `options` go to `Executor`.
    """
    if operator.index(runs) < 1:
        raise ValueError("runs must be greater than 0")
    search = _search(program, timeout, Switching.checked(switch, include), options)
    value: T = search.explore(runs, checked_seed("seed", seed)).value
    for sentence in search.unseen():
        logger.info("%s passed. %s", label_of(program), sentence)
    return value


def replay(
    program: Callable[[Executor], T],
    token: str,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> T:
    """Run `program` under a `RaceError`'s schedule: raise the error again, or return its value.

    Pass the `options` that `explore` had. A damaged token, or another program's, is a `ValueError`.
    """
    from runnext.race.search.tokens import parse

    parsed = parse(token)
    options.setdefault("max_workers", parsed.workers or None)
    for name in Switching._fields:  # the token has them
        options.pop(name, None)
    search = _search(program, timeout, parsed.recipe.switching, options)
    value: T = search.replay(token).value
    for sentence in search.changes:
        warnings.warn(f"The replay passed. {sentence}", RuntimeWarning, stacklevel=2)
    return value


def _search(
    program: Callable[[Executor], Any],
    timeout: float,
    switching: Switching,
    options: dict[str, Any],
) -> "Search":
    from runnext.race.search.attempts import attempt
    from runnext.race.search.explorer import Search

    if not callable(program):
        raise TypeError(f"program must be a function of an executor, not {type(program).__name__}")
    if not timeout > 0:
        raise ValueError("timeout must be greater than 0")
    if not options.keys().isdisjoint(("race", "shuffle")):
        raise TypeError("the schedules come from seed= or the token, not from race= or shuffle=")
    if is_being_explored():
        raise RuntimeError("a program that is being explored cannot explore another")
    for name in ("devices", "initargs"):
        if isinstance(options.get(name), Iterator):
            options[name] = list(options[name])
    with Executor(**options, race=False) as trial:  # so that a bad option is no finding
        workers = trial._max_workers if options.get("max_workers") is not None else 0

    # A run pins BLAS for the whole process, which spares each task doing so for itself.
    pinned = options if GOVERNOR.is_per_thread() else {**options, "blas_threads": None}

    def call() -> Any:
        set_default_executor(executor := Executor(**pinned))
        value = program(executor)
        if inspect.isgenerator(value):  # as from `map`
            return list(value)
        return executor.submit(lambda: value).result() if inspect.iscoroutine(value) else value

    name = label_of(program)
    shown = getattr(program, "__name__", "")
    shown = shown if shown.isidentifier() else "program"
    rest = "".join(f", {option}=..." for option in options if option != "max_workers")
    return Search(
        partial(attempt, call, timeout),
        name,
        workers,
        lambda token: f'Replay: runnext.replay({shown}, "{token}"{rest})',
        switching,
    )
