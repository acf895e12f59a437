"""`Graph`: what `Executor.capture` returns."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from runnext.core.lowlevel import counted, label_of, printable
from runnext.tensor.autograd_hooks import LISTENERS, listeners_of
from runnext.tensor.capture import explaining
from runnext.tensor.capture.aliasing import overlapping
from runnext.tensor.capture.arguments import Arguments
from runnext.tensor.capture.bindings import Bindings
from runnext.tensor.capture.issuing import Issuer
from runnext.tensor.capture.plan import ReplayPlan
from runnext.tensor.capture.record import record
from runnext.tensor.capture.signature import Signature
from runnext.tensor.capture.stepwise import Stepwise
from runnext.tensor.capture.structure import fixed_values, put_together
from runnext.tensor.capture_hooks import RECORDINGS, recording_here
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.tensor import Tensor


class Graph:
    """The tensor ops of a function, recorded once so that they can run again without its Python.

    Make one with `Executor.capture`, and call it as you would call the function:

    ```python
    graph = ex.capture(lambda x: np.sqrt(x * x + 1), np.zeros(1000))
    y = graph(np.arange(1000.0))  # a tensor
    ```

    The arrays and tensors among the examples, also inside containers, are the graph's inputs.
    Tensors that the function reaches in other ways, such as a model's weights, are read and written
    as they are at each call, in program order with all other ops.

    A graph belongs to the executor that made it. Any thread may call it.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        fn: Callable[..., Any],
        examples: tuple[Any, ...],
        named: Mapping[str, Any],
    ) -> None:
        if not callable(fn):
            raise TypeError(f"capture takes a function, not {type(fn).__name__}")
        self._dispatcher = dispatcher
        self.__name__ = self.__qualname__ = label_of(fn)
        self._signature = Signature(fn, examples, named)
        bindings = Bindings([fn, *fixed_values(self._signature.structure)])
        try:
            self._recorded = recorded = record(dispatcher, fn, self._signature)
        except BaseException:
            bindings.restore()
            raise
        self._reached = [*recorded.reached.values()]
        self._written = frozenset(x for x in recorded.written if x not in recorded.reached)
        self._plan: ReplayPlan | None = None
        self._issuer: Issuer | None = None
        if recorded.is_on_host and dispatcher.fuses_replays:
            self._plan = ReplayPlan(recorded, dispatcher.scheduler.settings.workers)
            self._issuer = Issuer(dispatcher, recorded, self._plan)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Issue all the recorded ops on these arguments.

        Each array or tensor must have the shape and the dtype of its example, and every other
        argument must equal its example.

        Returns tensors, in the structure of the function's result. As with any op, they may not
        have their values yet, and an error that depends on values is raised when they are read.

        Raises `ValueError`, which names the argument, if one differs from its example, and
        `TypeError` if the arguments are not those that the graph was captured with.
        """
        if (tracer := self._dispatcher.scheduler.tracer) is not None:
            tracer.note_replay(self.__name__)
        arrays, issuer = self._signature.arrays_in(args, kwargs), self._issuer
        # A tape, or the recording of another graph, has to see each op.
        if (LISTENERS and listeners_of([*arrays, *self._reached])) or (
            RECORDINGS and recording_here()
        ):
            issuer = None
        if issuer is None or (outputs := issuer.run_at_once(arrays)) is None:
            outputs = self._issue(arrays, issuer)
        return put_together(self._recorded.result, outputs)

    def explain(self) -> str:
        """Return a table, as text, of how the graph runs.

        On the CPU it has a row for each kernel, with the ops that were fused into it and their
        source lines. On a GPU it has a row for each submission. The text is meant for people, and
        its format may change.
        """
        if self._plan is not None:
            lines = explaining.kernels_of(self._plan)
        elif not self._dispatcher.fuses_replays:
            lines = explaining.ops_of(self._recorded)
        else:
            lines = explaining.submissions_of(self._recorded, self._stepwise.segments)
        ops = counted(len(self._recorded.steps), "op")
        return "\n".join([f"{printable(self.__name__)}: {ops}, {lines[0]}", *lines[1:]])

    def __repr__(self) -> str:
        ops = counted(len(self._recorded.steps), "op")
        return f"<Graph of {printable(self.__name__)}, {ops}>"

    def _issue(self, arrays: Sequence[Any], issuer: Issuer | None) -> list[Tensor]:
        recorded, outputs = self._recorded, None
        arguments = Arguments(self._dispatcher, recorded.parameters, arrays, self._written)
        has_aliases = bool(recorded.written) and self._has_aliases(arguments)
        tensors = arguments.tensors + self._reached
        if issuer is not None and not has_aliases and not (LISTENERS and listeners_of(tensors)):
            outputs = issuer.run_at_once(arguments.tensors)
            outputs = issuer.issue(tensors) if outputs is None else outputs
        if outputs is None:
            outputs = self._stepwise.issue(arguments.tensors)
        arguments.finish()
        return outputs

    @cached_property
    def _stepwise(self) -> Stepwise:
        return Stepwise(self._dispatcher, self._recorded)

    def _has_aliases(self, arguments: Arguments) -> bool:
        """Whether it writes to memory that it also has as another buffer, which no plan expects."""
        tensors: Sequence[Tensor] = arguments.originals + self._reached
        if len({x._storage.history for x in tensors}) == len(tensors):
            return False
        recorded = self._recorded
        buffers = [*range(len(recorded.parameters)), *recorded.reached]
        found = overlapping(tensors, {at for at, x in enumerate(buffers) if x in recorded.written})
        for number in filter(arguments.is_copied, sorted(found)):
            raise ValueError(
                f"the argument {recorded.parameters[number].name} shares memory that the graph "
                "writes, so it must be contiguous, in the order of its example; pass a copy"
            )
        return bool(found)
