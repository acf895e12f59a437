"""`with executor.group() as group`: tasks that end together."""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager
from types import TracebackType

from runnext.core.async_exit import is_loop_cancellation, shielded_wait
from runnext.core.failure import without_cancellations
from runnext.core.limit import Limit
from runnext.core.progress import ShownScope, title_of
from runnext.core.scope import Scope
from runnext.core.second_interrupt import is_second_interrupt, note_interrupt
from runnext.core.settings import positive
from runnext.core.submitter import Submitter
from runnext_devices.device import DeviceError
from runnext_devices.sync.awaiting import running_loop


class Group(Submitter):
    """A set of tasks that end together. `with executor.group() as group` gives one.

    ```python
    with ex.group() as group:
        for path in paths:
            group.submit(load, path)
    ```

    It has the executor's methods `submit`, `asubmit`, `map`, `gather` and `options`. Its members
    are the tasks given to it, whatever those submit to the same executor, and the tensor ops that
    they or the block issue. Leaving the block waits for all of them.

    The group is cancelled by the first failure of a member, by an exception in the block, or by
    `cancel`. After a failure the block raises an `ExceptionGroup` that has each root cause once.
    """

    _scope: Scope

    def cancel(self) -> None:
        """Cancel the members that have not started, and ask the running ones to stop.

        A running task gets `CancelledError` from `check_cancelled`, from channels and from timers.
        The block still waits for it, and raises nothing because of this call. Any thread may call
        it.
        """
        self._scope.cancel()

    def __repr__(self) -> str:
        scope = self._scope
        state = ", cancelled" * scope.cancelled + ", ended" * scope.closed
        limit = "" if scope.limit is None else f", limit={scope.limit.size:,}"
        return f"<Group, {len(scope._members):,} unfinished{limit}{state}>"


class GroupBlock:
    """For one `with` or `async with`, which gives a `Group`."""

    _scope: Scope | None = None
    _body: AbstractAsyncContextManager[Callable[[], None]] | None = None

    def __init__(self, executor: Submitter, limit: int | None, progress: bool | str) -> None:
        self._executor = executor
        self._limit = None if limit is None else positive("limit", limit)
        self._title = title_of(progress)

    def __enter__(self) -> Group:
        if self._scope is not None:
            raise RuntimeError("a group can be entered only once")
        executor = self._executor
        scheduler, title = executor._scheduler, self._title
        scope = self._scope = Scope(scheduler) if title is None else ShownScope(scheduler, title)
        if self._limit is not None:
            scope.limit = Limit(scope, self._limit)
        try:
            scope.open()
            return Group(scheduler, executor._find_place, scope=scope)
        except BaseException:
            scope.close()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        scope = self._scope
        assert scope is not None
        try:
            own_error = _own(error, scope)
            if own_error is not None:
                scope.cancel()
            scope.begin_end(own_error)
            if not is_second_interrupt(error):
                _wait(scope)
        except BaseException:
            scope.cancel()
            if not isinstance(error, KeyboardInterrupt):  # a second one leaves at once
                _wait(scope)
            raise
        finally:
            scope.close()
        return _conclude(scope, own_error, error)

    async def __aenter__(self) -> Group:
        group = self.__enter__()
        if (loop := running_loop()) is not None:
            group._scope.surrounds_caller = loop.block_test()
            self._body = loop.interruptible()
            interrupt = group._scope.on_cancel = await self._body.__aenter__()
            if group._scope.cancelled:
                interrupt()
        return group

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        scope, own_error = self._scope, error
        assert scope is not None
        try:
            if self._body is not None and await self._body.__aexit__(kind, error, traceback):
                own_error = None
        except BaseException as remainder:  # of an exception group, less our own cancellation
            own_error = remainder
        try:
            if (own_error := _own(own_error, scope)) is not None:
                scope.cancel()
            scope.begin_end(own_error)
            interruption = await shielded_wait(scope.next_to_await, scope.cancel, own_error)
        finally:
            scope.close()
        if own_error is None or not (interruption is None or is_loop_cancellation(interruption)):
            own_error = interruption
        if scope.failures and is_loop_cancellation(own_error):
            own_error = None  # errors must not be lost to a timeout, as in both loops' own groups
        return _conclude(scope, own_error, error)

    def __del__(self) -> None:
        # Ctrl-C can land as `__exit__` begins, before its first line, or in its `finally`.
        if (scope := self._scope) is not None:
            if not scope.closed:
                scope.cancel()
            scope.close()


def _wait(scope: Scope) -> None:
    try:
        while (member := scope.next_to_await()) is not None:
            member._wait(None)
    except KeyboardInterrupt as interrupt:
        note_interrupt(interrupt)
        raise


def _own(error: BaseException | None, scope: Scope) -> BaseException | None:
    """The block's error, less what merely follows from the group's cancellation."""
    return without_cancellations(error) if scope.cancelled else error


def _conclude(scope: Scope, error: BaseException | None, original: BaseException | None) -> bool:
    """Raise the group's outcome, or return whether `with` should swallow `original`."""
    failures, scope.failures = scope.failures, {}
    errors = list(failures.values())
    if isinstance(error, Exception) or (errors and isinstance(error, BaseExceptionGroup)):
        errors.append(error)
    elif error is not None:  # Ctrl-C, an exit or a cancellation; the tasks' errors get logged
        if error is original:
            return False
        raise error
    if errors:
        for failure in failures:
            failure.is_read = True
        raise BaseExceptionGroup("errors in a runnext group", _root_causes(errors)) from None
    if scope.parent is not None and scope.parent.cancelled:
        raise CancelledError from None  # what follows the block would count on its results
    return True


def _root_causes(errors: Iterable[BaseException]) -> list[BaseException]:
    seen: set[int] = set()

    def is_new(error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return False  # which makes `subgroup` look inside
        # A fault gives each op that it fails an error of its own.
        root = id(error.__cause__ or error) if type(error) is DeviceError else id(error)
        return root not in seen and not seen.add(root)  # type: ignore[func-returns-value]

    causes = [
        error.subgroup(is_new) if isinstance(error, BaseExceptionGroup) else error
        for error in errors
        if isinstance(error, BaseExceptionGroup) or is_new(error)
    ]
    return [cause for cause in causes if cause is not None]
