"""`explore` and `replay`. They import the rest of race mode on first use."""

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
    """Run `program` under many schedules of its tasks and threads, and return its result.

    Each run calls `program(executor)` with a new executor, lets only one task or thread run at a
    time, and switches between them at different places. The run ends when all of its tasks and
    threads have. Code runs many times slower than usual, so keep the inputs small. A pass says
    nothing about schedules that were not tried. What the search could not see is logged to the
    `runnext` logger at the `INFO` level.

    Parameters:

    - `program`: A function of one argument, the executor, which it need not use. It may be a
      coroutine function. It must create its data anew on each call, and should return its result or
      assert what must be true.
    - `runs`: The number of schedules to try.
    - `seed`: Chooses the schedules. The same seed tries the same ones.
    - `timeout`: The seconds for which one step may be blocked before the run counts as stuck.
    - `switch`: Where to switch. `"lines"` is between the lines of your code as well as at all other
      switch points, `"sync"` is at locks, queues and sleeps, and `"tasks"` is only where code
      submits or waits for runnext.
    - `include`: The import names of installed libraries whose lines count as your code.
    - `options`: Keyword arguments for `Executor`, other than `race` and `shuffle`.

    Returns the value that every run returned. If that is a generator, it returns a list of what the
    generator yields.

    Raises `RaceError` for a data race on an array, a deadlock, an exception, a stuck step, or a
    result that differs between runs. Pass the error's `token` to `replay` to repeat the failure.
    Raises `TypeError` or `ValueError` for a bad argument, and `RuntimeError` if it is called from a
    program that is being explored.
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
    """Run `program` again under the schedule in which `explore` found a failure.

    The program runs once, so breakpoints work. If the failure is a difference between two runs, or
    the program's first run differed from its later ones, one run under the plain schedule comes
    first.

    Parameters:

    - `program`: The function that was passed to `explore`.
    - `token`: The `token` of the `RaceError`. It works in any process and on any machine.
    - `timeout`: The seconds for which one step may be blocked before the run counts as stuck.
    - `options`: The keyword arguments for `Executor` that `explore` was given. The token already
      holds `max_workers`, `switch` and `include`.

    Returns the program's result if the failure no longer happens. If the code or the version of
    Python has changed, the token may stand for another schedule, so a pass then gives a
    `RuntimeWarning`. Run `explore` again to check a fix.

    Raises `RaceError` if the failure happens again, and `ValueError` if the token is damaged or
    belongs to another program.
    """
    from runnext.race.tokens import parse

    parsed = parse(token)
    options.setdefault("max_workers", parsed.workers or None)
    for name in Switching._fields:  # the token has them
        options.pop(name, None)
    search = _search(program, timeout, parsed.spec.switching, options)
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
