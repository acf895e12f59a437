"""A graph on a GPU: one submission, with one event."""

from typing import Any

from runnext.core.lowlevel import Scheduler, Scope
from runnext.memory.history import Work
from runnext.tensor.graphs.pending import NAME, Follower, PendingGraph
from runnext.tensor.lowering.templates import name_of
from runnext.tensor.runtime.device_program import DeviceProgram
from runnext.tensor.runtime.device_work import DeviceOp
from runnext.tensor.runtime.hazards import SMALL_SHARE, Hazards
from runnext.tensor.runtime.op_tasks import LAUNCH_COST
from runnext_devices.streams.device import StreamDevice
from runnext_devices.sync.interrupts import pop_into


class _End(Follower, DeviceOp):
    __slots__ = ()


class DeviceGraph(PendingGraph):
    """This future is done once the device has the program, and `work.done` once it has run."""

    __slots__ = ("_producers",)

    def __init__(self, scheduler: Scheduler, device: StreamDevice, scope: Scope | None) -> None:
        program = DeviceProgram(device)
        super().__init__(scheduler, program.op_list, program.launch, LAUNCH_COST, scope)
        self._is_internal = True
        self._producers: list[Any] | None = []  # for a trace: what the stream will wait for
        self.budget = device._capacity() * SMALL_SHARE
        end = _End(scheduler, NAME)
        end.follow_result(self, 0)
        self.list_as(Work(self, end, device))

    def has_room_for(self, hazards: Hazards) -> bool:
        if (op_list := self.op_list) is None or op_list.nbytes + hazards.nbytes() <= self.budget:
            return True
        op_list.recount()
        return hazards.fit_easily(op_list.nbytes)

    def start(self) -> None:
        """With nothing to wait for it is launched here, as every worker may be busy."""
        owned: list[Any] = []
        launch = self._fn
        try:
            with self.lock:
                self._store_results()
                if self._is_ready_to_seal():
                    pop_into(owned, self._cell)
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

    def _work_for(self, hazards: Hazards, info: Any) -> Work | None:
        work = super()._work_for(hazards, info)
        if work and self._scheduler.tracer is not None and self._producers is not None:
            self._producers += [x for x in hazards.producers() if x not in (self, work.done)]
        return work

    def _announce_start(self) -> None:
        op_list, work, producers, self._producers = self.op_list, self.work, self._producers, None
        if op_list is None or work is None or producers is None:
            return
        assert isinstance(work.done, Follower)
        work.done._name = self._name = name = name_of(op_list.rows)
        if (tracer := self._scheduler.tracer) is not None:
            nbytes = sum(op_list.sizes[number] for number in op_list.live_results())
            tracer.issue(f"{op_list.device} compute", name, nbytes, producers)(work.done)
