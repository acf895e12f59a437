"""Running a pipeline, and recording the history of each channel.

A channel is closed once all its senders or all its receivers have ended, however they did. So no
fault leaves a stage waiting for ever.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import runnext
from runnext_stress.stress import channel_model
from runnext_stress.stress.channel_graphs import TASKS, Pipeline, Stage
from runnext_stress.stress.channel_model import Operation
from runnext_stress.stress.settings import Fault
from runnext_stress.stress.task_runs import InjectedError
from runnext_stress.stress.trial import DELAYS, Payload, Status, Trial, without_awaiting


class PipelineTrial(Trial):
    kind = "pipeline"

    def __init__(self, executor: runnext.Executor, pipeline: Pipeline) -> None:
        super().__init__(executor)
        self._pipeline = pipeline
        self._channels = [runnext.Channel[Payload](x) for x in pipeline.capacities]
        self._histories: list[list[Operation]] = [[] for _ in self._channels]
        self._ended: set[int] = set()  # numbers of stages
        self._statuses: dict[int, str] = {}
        self._group: Any = None
        self._cancels: list[int] = []  # when each `cancel()` of the group returned
        self._may_stop: set[int] = set()  # stages that were cancelled alone

    def play(self) -> None:
        stages, futures = self._pipeline.stages, {}
        threads = [
            threading.Thread(target=self._outside, args=(x,), name="stress-stage", daemon=True)
            for x in stages
            if x.host not in TASKS
        ]
        for thread in threads:  # outside the block, whose context they might inherit
            thread.start()
        with self.group(self._pipeline.grouped) as self._group:
            for stage in (x for x in stages if x.host in TASKS):
                body = self._work if stage.host == "async" else self._block
                future = self._group.options(timeout=stage.timeout).submit(body, stage)
                future.add_done_callback(partial(self._retire, stage))
                futures[stage.number] = future
        concurrent.futures.wait(futures.values())
        with runnext.blocking():
            for thread in threads:
                thread.join()
        self._statuses |= {number: Status.of_task(x) for number, x in futures.items()}
        if self._pipeline.grouped:
            self.expect_errors_of(futures.values())
        for number in range(len(self._channels)):
            self._close(number)
            self._block(Stage(-1, inputs=[number]))  # drains it

    def check(self) -> Iterator[str]:
        yield from super().check()
        for number, capacity in enumerate(self._pipeline.capacities):
            for line in channel_model.check(self._histories[number], capacity):
                yield f"channel {number}: {line}"
        members = [x for x in self._pipeline.stages if self._is_member(x)]
        has_failed = any(
            self._statuses.get(x.number) in (Status.FAILED, Status.TIMED_OUT) for x in members
        )
        for stage in self._pipeline.stages:
            is_told = stage in members and (has_failed or bool(self._cancels))
            is_allowed: dict[str, bool] = {
                Status.DONE: True,
                Status.FAILED: stage.fault is Fault.ERRORS,
                Status.TIMED_OUT: stage.timeout is not None,
                Status.CANCELLED: is_told or stage.number in self._may_stop,
            }
            if not is_allowed.get(status := self._statuses.get(stage.number, "nothing")):
                yield f"stage {stage.number} ended with {status} for no reason"

    def _is_member(self, stage: Stage) -> bool:
        return self._pipeline.grouped and stage.host in TASKS and stage.number >= 0

    def _outside(self, stage: Stage) -> None:
        try:
            (asyncio.run if stage.host == "asyncio" else without_awaiting)(self._work(stage))
            self._statuses[stage.number] = Status.DONE
        except BaseException as error:
            self._statuses[stage.number] = Status.of(error)
        self._retire(stage)

    def _block(self, stage: Stage) -> None:
        without_awaiting(self._work(stage))

    async def _work(self, stage: Stage) -> None:
        inputs, outputs, held = [*stage.inputs], [*stage.outputs], stage.values
        extras, step, timeout = self._extras(stage), 0, stage.patience
        while (outputs or not stage.outputs) and (inputs or held):
            if stage.fault is not None and step == stage.fault_at:
                self._inject(stage)
            step += 1
            # Each case offers a value of its own, so a second case that fires shows.
            offers = [(x, self.payload(self.tick())) for x in outputs if held]
            offers_and_takes = [*offers, *[(x, None) for x in inputs if held < stage.window]]
            began = self.tick()
            try:
                index, value = await self._operate(stage, offers_and_takes, extras, timeout)
            except TimeoutError:
                if timeout is None:
                    raise
                self.events.append(Fault.TIMEOUTS)
                timeout = None
                continue
            except runnext.ChannelClosed as error:
                number = self._channels.index(error.channel)  # type: ignore[arg-type]
                kind, ends = ("send", outputs) if number in outputs else ("receive", inputs)
                self._histories[number].append(Operation(kind, None, began, self.tick()))
                ends.remove(number)
                continue
            timeout = stage.patience
            if self._is_member(stage) and began > min(self._cancels, default=inf):
                self.problems.append(f"stage {stage.number} went on in a cancelled group")
            if index >= len(offers_and_takes):
                self._check_extra(stage, extras.pop(), value)
                continue
            number, offer = offers_and_takes[index]
            kind, moved = ("receive", value) if offer is None else ("send", offer)
            self._histories[number].append(Operation(kind, moved.number, began, self.tick()))
            if offer is not None:
                self.events.append("sends")
                held -= 1
            elif stage.outputs:
                held += 1

    async def _operate(
        self, stage: Stage, ends: list[tuple[int, Any]], extras: list[Any], timeout: float | None
    ) -> tuple[int, Any]:
        """An end with no value to offer is one to receive from."""
        awaits = stage.host in ("async", "asyncio")
        pairs = [(self._channels[number], offer) for number, offer in ends]
        if len(pairs) > 1 or extras:
            self.events.append("selects")
            cases = [*[x if offer is None else x.sending(offer) for x, offer in pairs], *extras]
            if awaits:
                return await runnext.aselect(*cases, timeout=timeout)
            return runnext.select(*cases, timeout=timeout)
        [(channel, offer)] = pairs
        if offer is None:
            return 0, await channel.areceive(timeout) if awaits else channel.receive(timeout)
        if awaits:
            await channel.asend(offer, timeout)
        else:
            channel.send(offer, timeout)
        return 0, None

    def _extras(self, stage: Stage) -> list[Any]:
        if stage.extra == "timer":
            return [self.timer(DELAYS[stage.number % len(DELAYS)])]
        if stage.extra == "task":
            return [self.executor.submit(abs, -stage.number)]
        return [self.silent] if stage.extra == "silent" else []

    def _check_extra(self, stage: Stage, case: Any, value: object) -> None:
        due = stage.number if stage.extra == "task" else None
        if case is self.silent or not case.done() or value != due:
            self.problems.append(
                f"a select of stage {stage.number} chose a case that was not ready"
            )

    def _inject(self, stage: Stage) -> None:
        if stage.fault is Fault.ERRORS:
            self.events.append(Fault.ERRORS)
            raise InjectedError(stage.number)
        if stage.fault is Fault.CLOSES:
            self.events.append(Fault.CLOSES)
            self._close(stage.victim)
        elif stage.host == "asyncio" and (task := asyncio.current_task()):
            self.events.append(Fault.CANCELLATIONS)
            self._may_stop.add(stage.number)
            task.get_loop().call_later(DELAYS[stage.fault_at % 2], task.cancel)
        elif self._pipeline.grouped and self._group is not None:
            self.events.append(Fault.CANCELLATIONS)
            self._group.cancel()
            self._cancels.append(self.tick())

    def _retire(self, stage: Stage, future: object = None) -> None:
        """It adds itself and then looks at the others, so the last to end sees them all."""
        self._ended.add(stage.number)
        left = [x for x in self._pipeline.stages if x.number not in self._ended]
        for number in stage.outputs:
            if not any(number in x.outputs for x in left):
                self._close(number)
        for number in stage.inputs:
            if not any(number in x.inputs for x in left):
                self._close(number)

    def _close(self, number: int) -> None:
        began = self.tick()
        self._channels[number].close()
        self._histories[number].append(Operation("close", None, began, self.tick()))
