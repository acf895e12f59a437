"""A graph on a GPU: one submission, with one event."""

from itertools import chain
from typing import Any

import numpy as np

from runnext.backends import reference
from runnext.backends.cuda import launching
from runnext.core.lowlevel import Cost, Scheduler, Scope
from runnext.memory.history import Work
from runnext.tensor.bound_op import note_origin
from runnext.tensor.call_site import CallSite, user_frame
from runnext.tensor.graphs.draft import Draft
from runnext.tensor.graphs.entries import name_of, program_of
from runnext.tensor.graphs.pending import NAME, Follower, PendingGraph
from runnext.tensor.runtime.device_work import DeviceOp
from runnext.tensor.runtime.hazards import SMALL_SHARE, Hazards
from runnext_devices.cuda.cards import CudaDevice
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.event import Event
from runnext_devices.sync.interrupts import pop_into

_COST = Cost(0.0, may_use_blas=False)


class _End(Follower, DeviceOp):
    __slots__ = ()


class DeviceGraph(PendingGraph):
    """Done once the device has it. Its work's `done` is, once the device has run it."""

    __slots__ = ("_producers",)

    def __init__(self, scheduler: Scheduler, device: StreamDevice, scope: Scope | None) -> None:
        submission = Submission(device)
        super().__init__(scheduler, submission.draft, submission.launch, _COST, scope)
        self._is_internal = True
        self._producers: list[Any] | None = []  # for a trace: what the stream will wait for
        self.budget = device._capacity() * SMALL_SHARE
        end = _End(scheduler, NAME)
        end.follow_result(self, 0)
        self.list_as(Work(self, end, device))

    def has_room_for(self, hazards: Hazards) -> bool:
        if (draft := self.draft) is None or draft.nbytes + hazards.nbytes() <= self.budget:
            return True
        draft.recount()
        return hazards.fit_easily(draft.nbytes)

    def start(self) -> None:
        """With nothing to wait for it is launched here, as every worker may be busy."""
        owned: list[Any] = []
        launch = self._fn
        try:
            with self.lock:
                self._store_results()
                if self._is_ready_to_seal():
                    pop_into(owned, self._ticket)
                self._announce_start()
                if owned:
                    self._close()
            if owned:
                self._settle_unstarted(None, launch(), even_if_running=True)
        except BaseException:
            if owned:
                self._settle_unstarted(None, launch(), even_if_running=True)
            raise
        if not owned:
            super().start()

    def _work_for(self, hazards: Hazards, note: Any) -> Work | None:
        work = super()._work_for(hazards, note)
        if work and self._scheduler.tracer is not None and self._producers is not None:
            self._producers += [x for x in hazards.producers() if x not in (self, work.done)]
        return work

    def _announce_start(self) -> None:
        draft, work, producers, self._producers = self.draft, self.work, self._producers, None
        if draft is None or work is None or producers is None:
            return
        assert isinstance(work.done, Follower)
        work.done._name = self._name = name = name_of(draft.rows)
        if (tracer := self._scheduler.tracer) is not None:
            nbytes = sum(draft.sizes[number] for number in draft.live_results())
            tracer.issue(f"{draft.device} compute", name, nbytes, producers)(work.done)


class Submission:
    def __init__(self, device: StreamDevice) -> None:
        self.draft = Draft(device)
        self._device = device
        self._site = CallSite(user_frame(2))  # of its first op
        self._launch: Any = None

    def launch(self) -> tuple[Event]:
        """Once its inputs have been launched. It may be repeated after Ctrl-C."""
        if self._launch is None:
            draft = self.draft.frozen or self.draft
            written, results = draft.written_inputs(), draft.live_results()
            inputs = sorted(draft.inputs, key=written.__contains__)
            launch = self._device._prepare(
                _Kernel(draft, tuple(inputs), tuple(results), self._site),
                [draft.inputs[number].buffer for number in inputs],
                [draft.sizes[number] for number in results],
                len(written),
            )
            for replica, buffer in zip(results.values(), launch.outputs, strict=True):
                replica.buffer = buffer
            self._launch = launch
        self._device._submit(self._launch)
        return (self._launch.event,)


class _Kernel:
    """What the device calls, on its own thread. So planning and compiling hold up no caller."""

    def __init__(
        self, draft: Draft, inputs: tuple[int, ...], results: tuple[int, ...], site: CallSite
    ) -> None:
        self.__name__ = name_of(draft.rows)
        self.launches = 0
        self._rows = draft.rows
        self._sizes = tuple(draft.sizes)
        self._inputs = inputs
        self._results = results
        self._site = site
        self._run = launching.run if isinstance(draft.device, CudaDevice) else reference.run

    def __call__(self, xp: Any, *blocks: Any) -> list[Any]:
        try:
            forms, buffers, given, _ = zip(*self._rows, strict=True) if self._rows else [()] * 4
            program = program_of(forms, buffers, self._sizes, self._inputs, self._results, False)
            sizes = [self._sizes[number] for number in self._results]
            # All memory is taken first, so that an attempt that lacks it has had no effect.
            new = [xp.empty(size, np.uint8) for size in (*sizes, *program.scratch)]
            scalars = [*chain(*given, program.constants)]
            self.launches = self._run(xp, program, self.__name__, [*blocks, *new], scalars)
        except Exception as error:
            note_origin(error, self.__name__, self._site.place)
            raise
        return new[: len(sizes)]
