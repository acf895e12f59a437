"""A short replay whose inputs are ready, as one call to the engine on the caller's thread.

It ends before the next op is issued, so no history lists it, and a plain array needs no copy.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from runnext.memory.layout import Array, Layout
from runnext.memory.storage import Storage
from runnext.ops.float_errors import UNDERFLOW
from runnext.tensor.access import has_no_readers, settled_replica
from runnext.tensor.capture.plan import ReplayPlan
from runnext.tensor.capture.replay_errors import ReplayErrors, poison
from runnext.tensor.capture.steps import Recorded
from runnext.tensor.dispatch import Dispatcher
from runnext.tensor.host.products import pinned
from runnext.tensor.impl import LAZY_STORAGE
from runnext.tensor.issue_info import current_errstate, may_raise
from runnext.tensor.tensor import Tensor
from runnext_devices.cpu import HOST

_ONLY_UNDERFLOWS = bytes([0, UNDERFLOW])


class SerialReplay:
    """For a plan that `is_serial`. If the plan writes, one thread at a time calls `run`."""

    def __init__(self, dispatcher: Dispatcher, recorded: Recorded, plan: ReplayPlan) -> None:
        assert plan.compiled.native is not None
        self._dispatcher, self._plan, self._code = dispatcher, plan, plan.compiled.native
        self._forms = [
            (x.layout[:3], at in recorded.written) for at, x in enumerate(recorded.parameters)
        ]
        self._reached = [x._storage for x in recorded.reached.values()]
        self._reached_written = [
            x._storage for at, x in recorded.reached.items() if at in recorded.written
        ]
        self._makers = [
            partial(np.empty, x.shape, x.dtype) if x.is_c_contiguous() else partial(_empty, x)
            for x in plan.layouts
        ]
        self._scalars = [at for at, x in enumerate(plan.layouts) if x.scalar]
        self._outputs_are_results = plan.outputs == [*enumerate(plan.layouts)]

    def run(self, arrays: Sequence[Any]) -> list[Tensor] | None:
        """None, with nothing done, unless each argument is laid out as its example was.

        The caller has waited for what writes the plain arrays.
        """
        plan, compiled, (errstate, modes) = self._plan, self._plan.compiled, current_errstate()
        if plan.modes:
            modes |= plan.modes
        if not plan.can_run_under(modes):
            return None
        written: list[Storage] = []
        if (blocks := self._input_blocks(arrays, written, modes)) is None:
            return None
        results: list[Any] = [make() for make in self._makers]
        scratch = plan.take_scratch()
        addresses = plan.addresses(blocks + results, scratch)
        if not compiled.can_bind(addresses):
            plan.put_back(scratch)
            return None
        for storage in written:
            storage.note_write(HOST, storage.replicas[HOST])
        flags: list[bytes] = []
        try:
            if compiled.needs_one_blas_thread:
                run = partial(self._code.run_serially, addresses, flags)
                pinned(self._dispatcher.scheduler, run)
            else:
                self._code.run_serially(addresses, flags)
        finally:
            plan.put_back(scratch)
            tensors = self._tensors_of(results)
            if flags and (flags[0] or plan.overflows):  # it has run, whatever has happened since
                self._report(flags[0], errstate, written, tensors)
        if self._outputs_are_results:
            return tensors
        return [tensors[at]._view(layout) for at, layout in plan.outputs]

    def _input_blocks(
        self, arrays: Sequence[Any], written: list[Storage], modes: frozenset[str]
    ) -> list[Array] | None:
        """The memory of each input, or None if one is not ready or not laid out as its example.

        It adds the storages that the plan writes to `written`, in the plan's order.
        """
        blocks, storages, writes = [], [], self._plan.written
        for x, (form, is_written) in zip(arrays, self._forms, strict=True):
            if type(x) is np.ndarray:
                if is_written or (x.shape, x.dtype, x.strides) != form:
                    return None
            elif type(x) is not Tensor or x._device is not HOST:
                return None
            elif x._cached_in is LAZY_STORAGE and not writes:  # nothing else has its memory
                x = np.asarray(x._cached)
                if (x.shape, x.dtype, x.strides) != form:
                    return None
            else:
                layout, replica = x._layout, settled_replica(storage := x._storage)
                if replica is None or layout is None or layout[:3] != form:
                    return None
                if is_written and not layout.writeable:
                    return None
                storages.append(storage)
                written += [storage] * is_written
                x = layout.view(replica.buffer) if layout.offset else replica.buffer
            blocks.append(x)
        for storage in self._reached:
            if (replica := settled_replica(storage)) is None:
                return None
            blocks.append(replica.buffer)
        if not writes:
            return blocks
        written += self._reached_written
        for storage in written:
            if not has_no_readers(storage):
                return None
            # A plain argument may lie over that memory, and would not hide a write that failed.
            is_visible = storage.borrowed or storage.exports
            if is_visible and (
                len(storages) < len(arrays) or self._plan.may_fail or may_raise(modes)
            ):
                return None
        storages += self._reached
        return blocks if len({x.history for x in storages}) == len(storages) else None

    def _tensors_of(self, results: list[Any]) -> list[Tensor]:
        for at in self._scalars:
            results[at] = results[at][()]
        return [Tensor._fresh(self._dispatcher, x) for x in results]

    def _report(
        self,
        flags: bytes,
        errstate: Mapping[str, str],
        written: list[Storage],
        results: list[Tensor],
    ) -> None:
        plan = self._plan
        is_plain = not (plan.modes or plan.may_fail or plan.overflows)
        if is_plain and errstate["under"] == "ignore" and not flags.strip(_ONLY_UNDERFLOWS):
            return  # as at most steps of training
        replay_errors, errors = ReplayErrors(plan, errstate), self._code.errors(flags)
        replay_errors.errors += plan.compiled.named(errors)
        replay_errors.raised |= plan.compiled.failures(errors)
        if failures := replay_errors.report():
            poison(self._dispatcher, plan, written + [x._storage for x in results], failures)


def _empty(layout: Layout) -> Array:
    return layout.view(np.empty(layout.nbytes, np.uint8))
