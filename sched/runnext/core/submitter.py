"""`submit`, `asubmit`, `map`, `gather` and `options`, for everything that offers them."""

import concurrent.futures
from collections.abc import Callable, Generator, Iterable
from math import inf
from sys import _getframe
from types import FunctionType, MethodType
from typing import Any, NamedTuple, cast

from runnext.core import signatures
from runnext.core.deadline import Deadline
from runnext.core.future import AccessDeclaration, Dependency, Future
from runnext.core.mapping import start_map
from runnext.core.progress import Bar, title_of
from runnext.core.scheduler import Scheduler
from runnext.core.scope import Scope, scope_for_task
from runnext.core.settings import duration
from runnext.core.task import Task
from runnext_devices.device import Device
from runnext_devices.sync.awaiting import running_loop
from runnext_devices.sync.event import Event

# Calling the class would re-enter the interpreter through C, which is 5% of an empty task.
_allocate, _initialize = object.__new__, Task.__init__
_OUR_GLOBALS, _MAP_GLOBALS = globals(), start_map.__globals__


class DeviceTarget(NamedTuple):
    """A device other than the CPU, and how to rewrite `(fn, args, kwargs)` to run there."""

    device: Device
    rewrite: Callable[..., tuple[Any, tuple[Any, ...], dict[str, Any]]]
    submitter: "type[Submitter] | None" = None  # if the rewritten call is no ordinary task


class Submitter:
    """Submits tasks to an executor, with fixed options. `options` returns one.

    `Executor` and `Group` get their methods `submit`, `asubmit`, `map`, `gather` and `options` from
    this class.
    """

    __slots__ = (
        "_after",
        "_costs",
        "_find_place",
        "_marks_tasks",
        "_name",
        "_place",
        "_scheduler",
        "_scope",
        "_submits_each",
        "_timeout",
        "_waits_for_room",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        find_place: Callable[[Device | str], DeviceTarget | None],
        name: str | None = None,
        after: tuple[Dependency, ...] = (),
        place: DeviceTarget | None = None,
        scope: Scope | None = None,
        timeout: float | None = None,
    ) -> None:
        self._scheduler = scheduler
        self._find_place = find_place
        self._place = place
        self._name = name
        self._after = after
        self._scope = scope
        self._timeout = timeout
        self._waits_for_room = has_limit = scope is not None and scope.limit is not None
        self._marks_tasks = name is not None or scope is not None or timeout is not None
        # Whether `map` needs a task for each call.
        self._submits_each = has_limit or timeout is not None or place is not None
        self._costs = scheduler.costs.by_key

    @signatures.like(signatures.submit)
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Schedule `fn(*args, **kwargs)` as a task, and return its `Future`.

        An argument that is a runnext future or a tensor is a dependency: the task starts once it is
        done, and receives its value. If a dependency fails or is cancelled, the task does not run
        and has the same outcome. Containers are not searched for futures, so use `gather` for a
        list. An array in `reads` or `writes` orders the task against others that use the same
        memory.

        If `fn` returns a coroutine, the task runs it to its end and holds no thread while it
        awaits. The task runs in a copy of the caller's context variables. In a group with a limit,
        this call blocks until there is room.

        **Raises** `RuntimeError` if the executor has been shut down, or the group's block has
        ended.
        """
        scheduler = self._scheduler
        cost = self._costs.get(id(fn.__code__)) if type(fn) is FunctionType else None
        task: Task[Any] = _allocate(Task)
        _initialize(task, scheduler, fn, args, kwargs or None, cost or scheduler.costs.of(fn))
        try:
            caller: Any = _getframe(1)
            while (names := caller.f_globals) is _OUR_GLOBALS or names is _MAP_GLOBALS:
                caller = caller.f_back
            task._code, task._offset = caller.f_code, caller.f_lasti
        except (ValueError, AttributeError):  # called straight from C, as by `atexit`
            task._code, task._offset = Submitter.submit.__code__, 0
        must_link = only_futures = False
        if kwargs or self._after:
            must_link = True
        elif args:  # outside the `try`, which Ctrl-C could skip from the end of these loops
            for argument in args:
                if type(argument) is not Task:
                    for argument in args:
                        if isinstance(argument, Dependency):
                            must_link = True
                            break
                    break
            else:
                only_futures = True
        try:
            scope = self._mark(task) if self._marks_tasks or scheduler.scopes else None
            if must_link:
                self._link(task, args, kwargs)
            elif only_futures:  # the commonest kind of dependency
                task._inputs = args
                task._unchecked = reversed(args)
                if scope is None:
                    task._listeners = []  # it is likely to have dependants; this is cheaper
            scheduler.submit(task)
            if scope is not None:
                scope.confirm(task)
        except BaseException:
            scheduler.retract(task)
            raise
        return task

    @signatures.like(signatures.asubmit)
    async def asubmit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `submit`, but await room in a group with a limit, and do not block the thread.

        Awaiting it gives the task's `Future`. Await that in turn for the result.
        """
        scope, place = self._scope, object()
        if scope is None or scope.limit is None:
            if (loop := running_loop()) is not None:
                await loop.checkpoint()
            return self.submit(fn, *args, **kwargs)
        try:
            await scope.limit.aenter(place, scope)
            return self._without_waiting().submit(fn, *args, **kwargs)
        finally:
            scope.limit.leave(place)  # the task has one of its own by now

    @signatures.like(signatures.map)
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Generator[Any, None, None]:
        """Call `fn` on the items of `iterables` in parallel, and return an iterator of the results.

        The results come in the order of the input, which ends with the shortest iterable. Items
        that are futures or tensors are dependencies, as in `submit`. If a call has failed, the
        iterator raises its error on reaching it. That cancels the calls that have not started, and
        so does closing the iterator once it has been started.

        **Parameters**

        - `timeout`: the iterator raises `TimeoutError` if a result is not ready this many seconds
          after the call of `map`.
        - `chunksize`: has no effect, as in `ThreadPoolExecutor`. Short calls are batched
          automatically.
        - `buffersize`: how many calls are submitted ahead of the reader, so that the input may be
          endless. By default all are submitted before `map` returns.
        """
        return start_map(self, fn, iterables, timeout, buffersize)

    @signatures.like(signatures.gather)
    def gather(self, futures: Iterable[Any], *, progress: bool | str = False) -> Future[list[Any]]:
        """Return a `Future` of the list of the values of `futures`, in the same order.

        The items may be futures of any executor, tensors and events. Any other item is passed
        through as it is. If items fail or are cancelled, the future has the outcome of the first
        such item, once all have ended.

        `progress=True` draws a progress bar on standard error, and a string also gives it a title.
        """
        title, items = title_of(progress), [adopt(item) for item in futures]
        submitter = self._without_waiting()
        if title is None:
            return Submitter.submit(submitter, gather, *items)
        bar = Bar(title)
        try:
            bar.show(items)
            gathered = Submitter.submit(submitter, bar.gather, *items)
            gathered.add_done_callback(lambda _: bar.close())  # if it fails or is cancelled
        except BaseException:
            bar.close()
            raise
        return gathered

    def options(
        self,
        *,
        name: str | None = None,
        device: Device | str | None = None,
        after: Iterable[Any] = (),
        timeout: float | None = None,
    ) -> "Submitter":
        """Return an object whose `submit`, `asubmit`, `map` and `gather` apply these options.

        ```python
        ex.options(name="load", timeout=5).submit(load, path)
        ```

        **Parameters**

        - `name`: the tasks' name in errors, dumps and traces. The default is the function's name.
        - `device`: the device, or the name of the device, on which the functions run.
        - `after`: futures, tensors or events that must succeed before the tasks start. Their values
          are not passed to the function.
        - `timeout`: a task that has not ended this many seconds after its submit is cancelled as in
          a group, and its future raises `TimeoutError`. A running task has to notice, through
          `check_cancelled` or a wait on a channel or a timer, and its future is done only when it
          ends.

        Options that are left out keep their present values, and `after` adds to the present ones.
        """
        seconds = self._timeout if timeout is None else duration("timeout", timeout)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        place = self._place if device is None else self._find_place(device)
        if isinstance(after, Dependency | Event | concurrent.futures.Future):
            after = [after]
        earlier = [adopt(item) for item in after]
        for item in earlier:
            if not isinstance(item, Dependency) or isinstance(item, AccessDeclaration):
                raise TypeError(
                    f"after= takes futures, tensors and events, not {type(item).__name__}"
                )
        name = self._name if name is None else name
        kind = Submitter if place is None else place.submitter or _PlacedSubmitter
        after = (*self._after, *earlier)
        seconds = None if seconds == inf else seconds
        return kind(self._scheduler, self._find_place, name, after, place, self._scope, seconds)

    def __repr__(self) -> str:
        options: dict[str, object]
        options = {"name": self._name, "device": self._place and self._place.device.name}
        options |= {} if self._timeout is None else {"timeout": self._timeout}
        given = [f", {key}={value!r}" for key, value in options.items() if value is not None]
        given += [f", after {len(self._after):,}"] * bool(self._after)
        return f"<Submitter to {self._scheduler.settings.thread_name_prefix!r}{''.join(given)}>"

    def _has_custom_submit(self) -> bool:
        """Subclasses and wrappers of `ThreadPoolExecutor.submit` count on seeing a map's calls."""
        method: object = self.submit
        return type(method) is not MethodType or method.__func__ is not _OWN_SUBMIT

    def _without_waiting(self) -> "Submitter":
        """A submitter whose tasks count towards the group's limit, but do not wait for room."""
        if not self._waits_for_room:
            return self
        fields = self._name, self._after, self._place, self._scope, self._timeout
        twin = type(self)(self._scheduler, self._find_place, *fields)
        twin._waits_for_room = False
        return twin

    def _mark(self, task: Task[Any], *, is_part: bool = False) -> Scope | None:
        """Give the task its name, its group and its timeout, and return its scope.

        With `is_part` it is a part of another task, so it has no timeout and counts towards no
        limit.
        """
        task._name = self._name
        scope = self._scope or scope_for_task(self._scheduler)
        if self._submits_each and not is_part:
            return self._mark_bounded(task, scope)
        if scope is not None:
            scope.enrol(task)
        return scope

    def _mark_bounded(self, task: Task[Any], scope: Scope | None) -> Scope | None:
        group = self._scope
        limit = None if group is None else group.limit
        try:
            if group is not None and limit is not None:
                limit.enter(task, group, waits=self._waits_for_room)
            if self._timeout is not None:
                scope = Deadline(self._scheduler, scope, task, self._timeout)
            if scope is not None:
                scope.enrol(task)
            if limit is not None:  # last, so that a failure cancels the group before it makes room
                limit.follow(task)
        except BaseException:
            if limit is not None:
                limit.leave(task)
            raise
        return scope

    def _link(self, task: Task[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make the task depend on `after=`, and on the dependencies among its arguments."""
        needs: list[Future[Any]] = []
        follows: list[Future[Any]] = []
        values = [*args, *kwargs.values()]
        for value in values:
            if isinstance(value, AccessDeclaration):
                break
        else:
            values = [v._bind(task, needs) if isinstance(v, Dependency) else v for v in values]
            value = None
        for earlier in self._after:
            needs += earlier._unfinished()
        if value is not None:
            self._scheduler.shutdown.refuse_if_closed(task)  # before a write is on record
            values = value._bind_call(task, values, needs, follows)
        task._args = values[: len(args)]
        if kwargs:
            kwargs.update(zip(kwargs, values[len(args) :], strict=True))
        task._depend_on((*needs, *follows), len(needs))


_OWN_SUBMIT = Submitter.submit  # as it is before anyone patches the class


class _PlacedSubmitter(Submitter):
    """Rewrites each call so that it runs on a device."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        assert self._place is not None
        fn, args, kwargs = self._place.rewrite(fn, args, kwargs)
        task = cast("Task[Any]", super().submit(fn, *args, **kwargs))
        task._device = self._place.device
        return task


def gather(*values: Any) -> list[Any]:
    return list(values)


def adopt(item: Any) -> Any:
    """Turn an event or a future of another kind into one of ours."""
    if isinstance(item, Dependency) or not isinstance(item, Event | concurrent.futures.Future):
        return item
    ours: Future[Any] = Future()
    ours._is_bare = isinstance(item, Event)

    def relay(source: Event | concurrent.futures.Future[Any]) -> None:
        if isinstance(source, Event):
            ours._settle_unstarted(source._error())
        elif source.cancelled():
            ours.cancel()
        elif (error := source.exception()) is not None:
            ours._settle_unstarted(error)
        else:
            ours._settle_unstarted(None, source.result())

    if isinstance(item, Event):
        item._subscribe(lambda: relay(item))
    else:
        item.add_done_callback(relay)
    return ours
