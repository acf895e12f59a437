"""`reads` and `writes`: arguments of `submit` that say how a task uses an array or a tensor.

This module turns them into accesses, which `runnext.memory.ordering` puts in order.
"""

from typing import Any, NoReturn, cast

import numpy as np

from runnext.core.lowlevel import DONE, AccessDeclaration, Dependency, Future, Task
from runnext.memory.domains import (
    ORDERING_LOCK,
    PROCESS_DOMAIN,
    HeldMemory,
    OrderingDomain,
    current_held_memory,
    domain_of,
    footprint_of,
)
from runnext.memory.files import common_address
from runnext.memory.footprint import EVERYTHING, Footprint
from runnext.memory.history import AccessHistory
from runnext.memory.layout import Array
from runnext.memory.ndarrays import hand_out, with_mask
from runnext.memory.ordering import ADDRESSES_AS_THEY_ARE, DeclaredAccess, place_in_order
from runnext.memory.region_tracker import Futures
from runnext.memory.storage import Replica
from runnext.tensor.access import host_replica, value_in
from runnext.tensor.autograd_hooks import note_export
from runnext.tensor.impl import TensorImpl
from runnext_devices.cpu import HOST


def reads(x: Any, /) -> Any:
    """Declare that a task only reads `x`. Pass the result as an argument of `submit`.

    The task receives an array in that argument's place. It starts after the tasks that were
    submitted before it and declared a write to any of the same memory. Tasks that declare a write
    to that memory later wait for it. Readers do not wait for each other, and neither do tasks whose
    views share no byte, such as two columns of one matrix.

    ```python
    ex.submit(np.copyto, runnext.writes(a), 1.0)
    total = ex.submit(np.sum, runnext.reads(a))  # starts once the copy has ended
    ```

    `x` is a NumPy array or a tensor. An array reaches the task as it is, and nothing stops the task
    from writing to it. For a tensor, the task receives a read-only array over the tensor's memory,
    and is also ordered with the ops on that tensor.

    The result must itself be an argument of `submit`, and not inside a list or another container.
    Raises `TypeError` if `x` is neither an array nor a tensor.
    """
    return Declared(x, to_write=False)


def writes(x: Any, /) -> Any:
    """Declare that a task may read and change `x`. Pass the result as an argument of `submit`.

    The task receives a writeable array in that argument's place. It starts after the tasks that
    were submitted before it and declared a read or a write of any of the same memory, and those
    that declare one later wait for it. Tasks whose views share no byte run in parallel.

    ```python
    for row in a:
        ex.submit(np.ndarray.sort, runnext.writes(row))  # in parallel
    largest = ex.submit(np.max, runnext.reads(a))  # after all of them
    ```

    `x` is a NumPy array or a tensor. For a tensor, the task is also ordered with the ops on that
    tensor, and if the task fails, later reads of the tensor raise its error.

    The result must itself be an argument of `submit`, and not inside a list or another container.
    Raises `TypeError` if `x` is a scalar, or is neither an array nor a tensor, and `ValueError` if
    it is read-only.
    """
    return Declared(x, to_write=True)


class Declared(AccessDeclaration):
    """What `reads` and `writes` return. It belongs to no task, and may be used again."""

    __slots__ = ("subject", "to_write")

    def __init__(self, subject: Array | TensorImpl, *, to_write: bool) -> None:
        self.subject = subject
        self.to_write = to_write
        if isinstance(subject, np.ndarray):
            writeable = subject.flags.writeable
        elif isinstance(subject, TensorImpl):
            note_export(subject, "passed to a task")
            layout = subject._final_layout() if to_write else None
            if layout is not None and layout.scalar:
                raise TypeError("writes() cannot take a scalar; for one element, use x[i : i + 1]")
            writeable = layout is None or layout.writeable
        else:
            hint = "; for one element, use x[i : i + 1]" if isinstance(subject, np.generic) else ""
            kind = type(subject).__name__
            raise TypeError(f"{self._verb()}() takes a NumPy array or a tensor, not {kind}{hint}")
        if to_write and not writeable:
            raise ValueError("writes() was given a read-only array")

    def __repr__(self) -> str:
        return f"runnext.{self._verb()}(<{type(self.subject).__name__}>)"

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"{self._verb()}(x) must itself be an argument of submit, not inside one")

    def _verb(self) -> str:
        return "writes" if self.to_write else "reads"

    def _bind_call(
        self, task: Future[Any], arguments: list[Any], needs: Futures, follows: Futures
    ) -> list[Any]:
        task, held, bound = cast("Task[Any]", task), HeldMemory(), []
        needs.append(DONE)  # a task with no inputs would not look for deferred arguments
        for argument in arguments:
            # A bare tensor counts as `reads`. Listed apart, it could make the task wait for itself.
            if isinstance(argument, TensorImpl):
                argument = Declared(argument, to_write=False)
            if isinstance(argument, Declared):
                if held.parent is not None and isinstance(argument.subject, TensorImpl):
                    argument = _as_part_of_caller(argument, argument.subject, task, held)
                kind = (
                    _DeclaredTensor if isinstance(argument.subject, TensorImpl) else _DeclaredArray
                )
                argument = kind(argument, task, held, needs)
            elif isinstance(argument, Dependency):
                argument = argument._bind(task, needs)
            bound.append(argument)
        task._own_context().run(current_held_memory.set, held)
        declared_arguments = [
            argument for argument in bound if isinstance(argument, DeclaredArgument)
        ]
        with ORDERING_LOCK:
            accesses = [access for argument in declared_arguments for access in argument.accesses()]
            for argument in declared_arguments:
                argument.invalidate_copies()
            place_in_order(task, held, accesses, needs, follows)
        return bound


def _as_part_of_caller(
    declared: Declared, tensor: TensorImpl, task: Task[Any], held: HeldMemory
) -> Declared:
    """If an enclosing task has declared this tensor's memory, declare it as a plain array.

    The new task is then ordered among that task's children. As an access to the tensor, it would
    wait for the enclosing task itself.
    """
    storage, layout = tensor._storage, tensor._layout_now()
    home = PROCESS_DOMAIN if storage.borrowed is None else storage.borrowed.domain
    block = held.block_of(storage) if storage.borrowed is None else storage.replicas[HOST].buffer
    if block is None or layout is None or layout.scalar:
        return declared
    if domain_of(layout.view(block)) in (home, PROCESS_DOMAIN):
        return declared
    held.blocks[storage] = block
    array = hand_out(storage, block, layout._replace(writeable=declared.to_write), task)
    return Declared(array, to_write=declared.to_write)


class DeclaredArgument(Dependency):
    """A `Declared` that has been bound to one task."""

    __slots__ = ("held", "subject", "to_write")

    def __init__(
        self, declared: Declared, task: Task[Any], held: HeldMemory, needs: Futures
    ) -> None:
        self.subject: Any = declared.subject
        self.to_write = declared.to_write
        self.held = held

    def accesses(self) -> list[DeclaredAccess]:
        """What the task has to be ordered by. The caller holds the ordering lock."""
        raise NotImplementedError

    def invalidate_copies(self) -> None:
        """If it is a write, mark the copies of this memory on other devices as stale."""
        raise NotImplementedError


class _DeclaredArray(DeclaredArgument):
    __slots__ = ("histories", "parts")

    def accesses(self) -> list[DeclaredAccess]:
        self.histories: list[AccessHistory] = []
        self.parts: list[tuple[Footprint, bool]] = []
        accesses = []
        for array in with_mask(self.subject):
            footprint, domain = footprint_of(array), domain_of(array, to_write=self.to_write)
            histories = domain.addresses.histories_of_relaxed(array)
            self.histories += histories
            self.parts.append((footprint, self.to_write))
            places: list[OrderingDomain | AccessHistory] = (
                [domain, *histories] if footprint.volume else []
            )
            accesses += [DeclaredAccess(place, footprint, self.to_write) for place in places]
        return accesses

    def invalidate_copies(self) -> None:
        for history in self.histories:
            history.version += self.to_write

    def _value(self) -> Any:
        self.held.parts += self.parts
        return self.subject


class _DeclaredTensor(DeclaredArgument):
    __slots__ = ("replica", "task")

    def __init__(
        self, declared: Declared, task: Task[Any], held: HeldMemory, needs: Futures
    ) -> None:
        super().__init__(declared, task, held, needs)
        self.task = task
        self.replica: Replica = self.subject._storage.replica_on(HOST) or host_replica(
            self.subject, []
        )
        if self.replica.arrival is not None:
            needs.append(self.replica.arrival.done)

    def accesses(self) -> list[DeclaredAccess]:
        storage, layout = self.subject._storage, self.subject._layout_now()
        frame, base = id(storage), 0  # its buffer may not exist yet
        if layout is None:
            footprint = EVERYTHING
        else:
            if storage.borrowed is not None:
                frame, base = ADDRESSES_AS_THEY_ARE, common_address(self.replica.buffer)
            start = base + layout.offset
            footprint = Footprint.of(start, layout.shape, layout.strides, layout.dtype.itemsize)
        return [
            DeclaredAccess(storage.history, footprint, self.to_write, frame, poisons=self.to_write)
        ]

    def invalidate_copies(self) -> None:
        if self.to_write:
            self.subject._storage.note_write(HOST, self.replica)

    def _value(self) -> Any:
        tensor, block = self.subject, self.replica.buffer
        layout = tensor._final_layout()
        if layout.scalar:
            return value_in(tensor, block)
        array = hand_out(
            tensor._storage, block, layout._replace(writeable=self.to_write), self.task
        )
        self.held.parts.append((footprint_of(array), self.to_write))
        self.held.blocks[tensor._storage] = block
        return array
