"""A *scope* is the state of a group or a timeout: its members, failures and cancellation.

There is no lock. A submitter adds its task and then reads the flags. Whoever sets a flag then reads
the members. So one of them sees the other. While no scope is open, a submit pays one test for all
this.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar, Token
from threading import get_ident
from typing import TYPE_CHECKING, Any

from runnext.core.current import current
from runnext.core.failure import Failure
from runnext.core.future import CANCELLED, Future
from runnext.core.task import Task
from runnext.core.waiter import INTERRUPTED, Waiter

if TYPE_CHECKING:
    from runnext.core.limit import Limit
    from runnext.core.scheduler import Scheduler

# Tasks inherit this from their submitter, so it counts only for the scope's owner.
_innermost_block: ContextVar["Scope | None"] = ContextVar("runnext_group", default=None)


class Scope:
    limit: "Limit | None" = None  # set before it opens
    # For the search for stalls. The code in the `with` block writes them.
    thread = 0
    is_ending = False  # the block waits for the members
    own_error: BaseException | None = None  # that it raises afterwards

    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler = scheduler
        self.cancelled = False  # anyone raises it
        self.failures: dict[Failure, BaseException] = {}  # in order; anyone adds
        self._members: dict[Future[Any], None] = {}  # unfinished; anyone adds and removes
        self._children: dict[Scope, None] = {}  # each adds and removes itself
        self.waiters: dict[Waiter, None] = {}  # on channels and the like; likewise
        # The code in the `with` block writes the rest.
        self.parent = ambient_scope()
        self.owner: object = _running_task()
        self.closed = False
        self.on_cancel: Callable[[], None] | None = None
        self.surrounds_caller: Callable[[], bool] | None = None  # set under an event loop
        self._token: Token[Scope | None] | None = None
        self._to_await: list[weakref.ref[Future[Any]]] = []  # weak, to keep no result alive

    def open(self) -> None:
        self.thread = get_ident()
        self.scheduler.scopes[self] = None
        self._token = _innermost_block.set(self)
        if self.parent is not None:
            self.parent._children[self] = None
            if self.parent.cancelled:
                self.cancelled = True

    def close(self) -> None:
        """May be repeated."""
        self.closed = True
        self.owner = self.on_cancel = self.surrounds_caller = self.own_error = None
        self.scheduler.scopes.pop(self, None)
        if self.parent is not None:
            self.parent._children.pop(self, None)
        token, self._token = self._token, None
        if token is not None and _innermost_block.get() is self:
            try:
                _innermost_block.reset(token)
            except ValueError:  # entered in another context, where it now counts as closed
                pass

    def enrol(self, task: Task[Any]) -> None:
        """Make a new task a member, before anything else listens to it.

        If it fails, the scope is then cancelled before its dependants are queued.
        """
        task._scope = self
        self.watch(task)
        self.refuse_if_closed(task)

    def refuse_if_closed(self, task: Task[Any]) -> None:
        if self.closed and task.cancel():
            raise RuntimeError("cannot submit to a group whose `with` block has ended")

    def confirm(self, task: Task[Any]) -> None:
        """Call after the task's submit, to cancel it if a cancellation overlapped that."""
        if self.cancelled and task.cancel():
            task._let_go()

    def watch(self, member: Future[Any]) -> None:
        self._members[member] = None
        if not member._listen(self):
            self._on_done(member)

    def cancel(self) -> None:
        """Flags first, as a worker starts no task of a cancelled scope."""
        scopes, seen = [self], {self}
        for scope in scopes:
            scope.cancelled = True
            children = [child for child in [*scope._children] if child not in seen]
            seen.update(children)  # a deadline is a child of every scope around it
            scopes += children
        for scope in scopes:
            for waiter in [*scope.waiters]:
                waiter.decide(INTERRUPTED)
        for scope in scopes:
            if (on_cancel := scope.on_cancel) is not None:
                on_cancel()
            for member in reversed([*scope._members]):  # dependants before their inputs
                member.cancel()

    def error_for(self, task: Task[Any]) -> BaseException | None:
        """What a member that has obeyed the cancellation fails with, if anything."""
        return None

    def disown(self) -> None:
        """Wait for none of the present members, as they may never end."""
        self._members.clear()
        self._to_await.clear()

    def members(self) -> list[Future[Any]]:
        return [*self._members]

    def errors(self) -> list[BaseException]:
        """Those that it holds, each once."""
        errors = [*{**self.failures}.values(), self.own_error]
        return [*{id(error): error for error in errors if error is not None}.values()]

    def begin_end(self, own_error: BaseException | None) -> None:
        """The block is over, and is about to wait."""
        self.is_ending = True
        self.own_error = own_error if isinstance(own_error, Exception) else None
        if self._members:
            self.scheduler.stalls.alert()

    def next_to_await(self) -> Future[Any] | None:
        """An unfinished member, newest first. With none left, it takes no more."""
        to_await = self._to_await
        while True:
            while to_await:
                if (member := to_await[-1]()) is not None:
                    if not member._done:
                        return member
                    self._on_done(member)  # its worker may not have told us yet
                to_await.pop()
            if not self._members:
                self.closed = True
                if not self._members:
                    return None
                self.closed = False
            to_await += map(weakref.ref, [*self._members])

    def _on_done(self, member: Future[Any]) -> None:
        error = member._exception
        if error is not None and error is not CANCELLED and member in self._members:
            self.failures[member._result] = error
            if not self.cancelled:
                self.cancel()
            self.scheduler.stalls.alert()
        self._members.pop(member, None)
        if isinstance(member, Task):
            member._scope = None


def ambient_scope() -> Scope | None:
    """The scope of the innermost group's block around the caller, or else of its task."""
    task, scope = _running_task(), _innermost_block.get()
    while scope is not None and (scope.closed or scope.owner is task):
        surrounds_caller = scope.surrounds_caller
        if not scope.closed and (surrounds_caller is None or surrounds_caller()):
            return scope
        scope = scope.parent
    return None if task is None else task._scope


def scope_for_op(scheduler: "Scheduler") -> Scope | None:
    return _nearest(ambient_scope(), scheduler)


def scope_for_task(scheduler: "Scheduler") -> Scope | None:
    """The scope that a task joins if it is given to the executor, and not to a group.

    That is the scope of the submitting task. A group's block does not count, since a library that
    is called in the block may start work that must outlive it.
    """
    task = _running_task()
    return None if task is None else _nearest(task._scope, scheduler)


def check_cancelled() -> None:
    """Raise `concurrent.futures.CancelledError` if the calling code has been asked to stop.

    Python cannot interrupt a running function, so a task with a long loop should call this on each
    turn. It raises in these cases, and otherwise returns at once:

    - The task belongs to a group that has been cancelled, or the caller is in such a group's block.
    - The task has passed the timeout that `options(timeout=...)` gave it.
    - The task's executor has been shut down with `cancel_futures=True`.

    A task that lets the error propagate ends as cancelled, or with `TimeoutError` after a timeout.
    """
    cancellation_point(is_users_poll=True)


def cancellation_point(is_users_poll: bool = False) -> Scope | None:
    """Raise if the caller is cancelled. Otherwise return the scope that can cancel its next wait.

    Every channel operation begins here, so the usual case of `ambient_scope` is written out.
    Race mode may switch tasks at a poll by the user's code.
    """
    runner = current.runner
    task = None if runner is None else runner.task
    block = _innermost_block.get()
    if block is not None and (block.owner is task or block.closed):
        scope = ambient_scope()
    else:
        scope = None if task is None else task._scope
    if (scope is not None and scope.cancelled) or (
        task is not None
        and (task._poll_for_stop() if is_users_poll else task._scheduler.cancelling)
    ):
        del task  # the traceback holds this frame
        raise CancelledError
    return scope


def _nearest(scope: Scope | None, scheduler: "Scheduler") -> Scope | None:
    while scope is not None and (scope.closed or scope.scheduler is not scheduler):
        scope = scope.parent
    return scope


def _running_task() -> Task[Any] | None:
    runner = current.runner
    return None if runner is None else runner.task
