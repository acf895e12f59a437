"""Whether a channel's history is one that a bounded first-in, first-out queue could have.

The schedule decides who gets which value. So the model takes that from the history, and relies
only on this: an operation that ended before another began took effect first.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple


class Operation(NamedTuple):
    kind: str  # "send", "receive" or "close"
    value: int | None  # None if it closed the channel, or found it closed
    began: int
    ended: int


def check(history: Sequence[Operation], capacity: int) -> Iterator[str]:
    """The history ends with the channel closed and drained. It has no operation that gave up."""
    sends = [x for x in history if x.kind == "send" and x.value is not None]
    receives = [x for x in history if x.kind == "receive" and x.value is not None]
    sent, received = {x.value for x in sends}, Counter(x.value for x in receives)
    for value in sorted(sent | set(received), key=str):
        if value not in sent:
            yield f"value {value} was received, though no send of it succeeded"
        elif received[value] != 1:
            yield f"value {value} was {'doubled' if received[value] else 'lost'}"
    yield from _order(sends, receives)
    changes = sorted([(x.ended, 1) for x in sends] + [(x.began, -1) for x in receives])
    if (held := max(accumulate(change for _, change in changes), default=0)) > capacity:
        yield f"it held {held} values, with a capacity of {capacity}"
    yield from _closing(history, sends, receives)


def _order(sends: list[Operation], receives: list[Operation]) -> Iterator[str]:
    receive_of = {x.value: x for x in receives}
    moments = [(tick, x) for x in sends if x.value in receive_of for tick in (x.began, x.ended)]
    last: Operation | None = None  # the latest receive to begin, of the values sent so far
    for tick, send in sorted(moments):
        receive = receive_of[send.value]
        if tick == send.ended:
            if last is None or receive.began > last.began:
                last = receive
        elif last is not None and receive.ended < last.began:
            yield f"value {send.value} overtook value {last.value}"


def _closing(
    history: Sequence[Operation], sends: list[Operation], receives: list[Operation]
) -> Iterator[str]:
    closes = [x for x in history if x.kind == "close"]
    refused = [x for x in history if x.kind != "close" and x.value is None]
    closed_by = min((x.ended for x in closes + refused), default=inf)
    if closed_by < min((x.began for x in closes), default=inf):
        yield "it was found closed before anyone closed it"
    if any(x.began > closed_by for x in sends):
        yield "it took a value after it was closed"
    empty_by = min((x.ended for x in refused if x.kind == "receive"), default=inf)
    if any(x.began > empty_by for x in receives):
        yield "a receive found it closed while it still held a value"
