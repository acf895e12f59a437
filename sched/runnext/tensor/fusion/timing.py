"""For a trace: how the time of a pass divides among its ops."""

from collections.abc import Callable, Container
from time import perf_counter
from typing import Any

from runnext.core.hooks import Share, Tracer
from runnext.tensor.fusion.passes import Pass
from runnext.tensor.fusion.steps import Step

_NAMED_OPS = 6


class PassTimer:
    """The `with` block is the pass."""

    def __init__(self, tracer: Tracer, within: Pass, last_steps: Container[Step]) -> None:
        self._tracer = tracer
        # An op may have several steps. Any worker appends to a list.
        self._entries = {id(step.entry): step.entry for step in within.steps}
        self._seconds: dict[int, list[float]] = {key: [] for key in self._entries}
        self._made = {id(step.entry) for step in within.steps if step in last_steps}

    def timed(self, step: Step, kernel: Callable[..., object]) -> Callable[..., object]:
        note = self._seconds[id(step.entry)].append

        def call(*args: Any, **kwargs: Any) -> None:
            started = perf_counter()
            kernel(*args, **kwargs)
            note(perf_counter() - started)

        return call

    def __enter__(self) -> None:
        entries = [*self._entries.values()]
        names = [*dict.fromkeys(entry.op.name for entry in entries)]
        if len(names) > _NAMED_OPS:
            names[_NAMED_OPS:] = ["..."]
        self._tracer.enter(", ".join(names), entries[-1].site.place)

    def __exit__(self, *exc_info: object) -> None:
        shares = [
            Share(
                entry.op.name,
                entry.site.place,
                sum(self._seconds[key]),
                entry.output.layout.nbytes * (key in self._made),
                int(key in self._made),
            )
            for key, entry in self._entries.items()
        ]
        self._tracer.leave(shares=shares)
