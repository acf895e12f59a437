"""Finding all the live objects of one kind, as fork and exit must."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakRegistry(Generic[T]):
    """A weak set that takes no lock, and can be listed while other threads add to it."""

    def __init__(self) -> None:
        self._members: dict[weakref.ref[T], None] = {}
        self._strike = self._members.pop  # a callback in C, which Ctrl-C cannot land in

    def add(self, member: T) -> None:
        self._members[weakref.ref(member, self._strike)] = None

    def discard(self, member: T) -> None:
        self._members.pop(weakref.ref(member), None)

    def members(self) -> list[T]:
        return [member for ref in [*self._members] if (member := ref()) is not None]
