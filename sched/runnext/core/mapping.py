"""`map`: submitting its calls, and giving their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from runnext.core.future import Future

if TYPE_CHECKING:
    from runnext.core.submitter import Submitter


def start_map(
    submitter: "Submitter",
    fn: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
) -> Generator[Any, None, None]:
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")
    clock = submitter._scheduler.clock
    deadline = None if timeout is None else clock() + timeout
    upcoming = (submitter.submit(fn, *args) for args in zip(*iterables, strict=False))
    return _results(deque(islice(upcoming, buffersize)), upcoming, deadline, clock)


def _results(
    ahead: deque[Future[Any]],
    upcoming: Iterator[Future[Any]],
    deadline: float | None,
    clock: Callable[[], float],
) -> Generator[Any, None, None]:
    has_failed = False
    try:
        while ahead:
            ahead.extend(islice(upcoming, 1))
            # It stays in `ahead` while we wait, to be cancelled on a timeout.
            ahead[0].result(None if deadline is None else deadline - clock())
            yield ahead.popleft().result()
    except Exception:
        has_failed = bool(ahead) and ahead[0]._exception is not None
        raise
    finally:
        while ahead:
            if not ahead[0].cancel() and ahead[0]._done and has_failed:
                ahead[0]._error()  # the first failure stands for the rest in the log
            ahead.popleft()
