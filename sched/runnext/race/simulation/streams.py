"""Simulated streams as actors, and the check that each waits for the others where it must.

A stream has a clock, which an event carries to those that wait for it. The host has one clock
for all its threads, as it would take more knowledge to tell them apart.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial

from runnext.race.actors import STREAM_AGE, Actor, digest, user_line
from runnext.race.detector.accesses import AccessKind
from runnext.race.detector.reach import is_plain_data
from runnext.race.simulation.schedule import EnabledStep, Simulation
from runnext_devices.cpu import HOST
from runnext_devices.device import Device
from runnext_devices.simulated.device import SimulatedDevice
from runnext_devices.simulated.timeline import MemoryUse, Stream, StreamEvent, Timeline
from runnext_devices.sync.platform import SYSTEM
from runnext_devices.sync.waiting import Parker


def attach_device(simulation: Simulation, device: Device) -> None:
    """A simulated device starts afresh in `simulation`, unless it holds something of the user's."""
    if not isinstance(device, SimulatedDevice) or _is_in_use(simulation, device):
        simulation.expects_unmanaged |= device is not HOST
    elif device._timeline.platform is not simulation:
        timeline = _SteppedTimeline(simulation, device)
        device._build(device.name, timeline, device._pool.capacity)
        simulation.step_sources.append(timeline)
        parts = device._parts
        roles = {
            timeline.default_stream: "default",
            parts.uploader._stream: "send",
            parts.downloader._stream: "receive",
            parts.compute.stream: "compute",
            parts.peers._stream: "peer",
        }
        for stream in timeline.streams:
            stream.actor.title = f"{device.name}'s {roles[stream]} stream"


def _timelines(simulation: Simulation) -> list["_SteppedTimeline"]:
    return [x for x in simulation.step_sources if isinstance(x, _SteppedTimeline)]


def _is_in_use(simulation: Simulation, device: SimulatedDevice) -> bool:
    home = device._timeline.platform
    if isinstance(home, Simulation) and (
        home is simulation or (home.is_explored and home.is_free_running)
    ):
        return False
    if device._pool.used():
        gc.collect()
    return bool(device._pool.used()) or any(stream.steps for stream in device._timeline.streams)


class _SteppedStream(Stream):
    _timeline: "_SteppedTimeline"

    def __init__(self, timeline: "_SteppedTimeline") -> None:
        super().__init__(timeline)
        number = len(timeline.streams)
        title = f"{timeline.device.name}'s stream {number}"
        self.actor = Actor(digest(title), STREAM_AGE + number, title)
        self.is_offered = False

    def run(
        self, action: Callable[[], object], seconds: float = 0.0, touch: MemoryUse | None = None
    ) -> None:
        super().run(action, seconds, touch)
        simulation = self._timeline.simulation
        if touch is None or not simulation.is_callers_turn():
            return
        issuer, line = simulation.running_actor(), user_line(sys._getframe())
        note = f" in {touch.name}"
        if issuer is not None:
            note += f", issued by {issuer}" + (f" at {line}" if line else "")
        self.actor.clock |= self._timeline.host_clock
        for arrays, writes in ((touch.reads, False), (touch.writes, True)):
            for array in filter(is_plain_data, arrays):
                simulation.detector.record(self.actor, array, writes, AccessKind.KERNEL, note)

    def record(self) -> StreamEvent:
        stream_event, timeline = super().record(), self._timeline
        if timeline.simulation.is_callers_turn():
            self.actor.segment = 0
            timeline.simulation.detector.publish(stream_event, self.actor.clock)
        return stream_event

    def wait(self, stream_event: StreamEvent) -> None:
        super().wait(stream_event)
        self.actor.clock |= self._timeline.clock_at(stream_event)


class _SteppedTimeline(Timeline):
    """Kernels and copies run when the simulation chooses them; events and waits, once they can."""

    streams: list[_SteppedStream]  # type: ignore[assignment]

    def __init__(self, simulation: Simulation, device: SimulatedDevice) -> None:
        old = device._timeline
        self.simulation = simulation
        self.device = device
        self.host_clock: int = max((x.host_clock for x in _timelines(simulation)), default=0)
        self._enabled: list[EnabledStep] = []
        self._awaited: list[tuple[StreamEvent, Parker]] = []
        super().__init__(simulation, old.latency, old.bandwidth, None)
        is_rerun = isinstance(old, _SteppedTimeline) and old.simulation.is_explored
        self.planned_fault: int | None = getattr(
            old, "planned_fault" if is_rerun else "_work_before_fault"
        )
        if self.planned_fault is not None:
            self.plan_fault(self.planned_fault)

    def new_stream(self) -> Stream:
        self.streams.append(stream := _SteppedStream(self))
        return stream

    def clock_at(self, stream_event: StreamEvent) -> int:
        return self.simulation.detector.published(stream_event)

    def run_until(self, stream_event: StreamEvent) -> None:
        while not stream_event.reached and self.simulation.is_callers_turn():
            self.check()
            self._awaited.append((stream_event, parker := Parker(self.simulation)))
            parker.park()
        if not stream_event.reached:
            super().run_until(stream_event)
        for timeline in (self, *_timelines(self.simulation)):
            timeline.host_clock |= self.clock_at(stream_event)

    def quiesce(self) -> None:
        with self._lock:
            while any(map(self._run_to_work, self.streams)):
                pass
            self._unpark(lambda stream_event: stream_event.reached or self._fault is not None)

    def enabled_steps(self) -> list[EnabledStep]:
        return self._enabled

    def stalls(self) -> list[str]:
        return [f"{self.device.name} is paused"] if any(x.steps for x in self.streams) else []

    def run_freely(self) -> None:
        self._unpark(lambda stream_event: True)
        if self.simulation.is_aborted and not self.simulation.is_explored:  # its threads are gone
            fresh = Timeline(SYSTEM, self.latency, self.bandwidth, None)
            self.device._build(self.device.name, fresh, self.device._pool.capacity)

    def _run_to_work(self, stream: _SteppedStream) -> bool:
        step = stream.steps[0] if stream.steps else None
        if step is None or stream.is_offered or not (step.after is None or step.after.reached):
            return False
        if step.is_work:
            stream.is_offered = True
            self.simulation.offer(self._enabled, stream.actor, partial(self._work, stream))
        else:
            self._perform(stream.steps.popleft())
        return True

    def _work(self, stream: _SteppedStream) -> None:
        with self._lock:
            stream.is_offered = False
            if stream.steps and stream.steps[0].is_work:  # a fault drops them
                self._perform(stream.steps.popleft())

    def _unpark(self, is_due: Callable[[StreamEvent], bool]) -> None:
        for entry in [entry for entry in self._awaited if is_due(entry[0])]:
            self._awaited.remove(entry)
            entry[1].unpark()
