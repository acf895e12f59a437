"""A process that plays rounds: a token on each line of input, a result on each line of output."""

import faulthandler
import gc
import json
import logging
import os
import queue
import sys
import threading
import traceback
from dataclasses import asdict
from typing import Any, TextIO

import runnext
from runnext_stress.stress import dump, memory, rounds, tokens
from runnext_stress.stress.settings import Round
from runnext_stress.stress.task_runs import Record

# A thread that keeps the GIL keeps the dump from being made. Then C prints the stacks alone.
DUMP_SECONDS = 5.0


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that a unreported print cannot pass for an answer
    faulthandler.enable()
    memory.unmap_large_blocks_when_freed()
    gc.freeze()  # which makes each round's collection cheap
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), name="stress-input", daemon=True).start()
    while True:
        _TimedRound(tokens.decode(requests.get()), answers).play()


def _listen(requests: "queue.SimpleQueue[str]") -> None:
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)  # the command has gone, however it ended


class _TimedRound:
    def __init__(self, settings: Round, answers: TextIO) -> None:
        self._plan = settings
        self._answers = answers
        self._state: tuple[runnext.Executor, Record] | None = None
        self._unreported: list[str] = []  # errors that reached no caller
        self._right_to_answer = threading.Lock()  # taken once, by the round or by its timer

    def play(self) -> None:
        threading.excepthook = sys.unraisablehook = self._note_unreported
        logging.getLogger("runnext").filters[:] = [self._note_internal_error]
        timer = threading.Timer(self._plan.timeout, self._give_up)
        timer.name, timer.daemon = "stress-timer", True
        timer.start()
        faulthandler.dump_traceback_later(self._plan.timeout + DUMP_SECONDS, exit=True)
        result = rounds.play(self._plan, self._watch)
        self._state = None
        gc.collect()  # so that a finalizer's error, and resident memory, belong to this round
        self._right_to_answer.acquire()
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
        if self._unreported and not result.problems:
            result.verdict = "wrong"
        result.resident_bytes = memory.resident_bytes()
        self._answer(result)

    def _watch(self, executor: runnext.Executor, record: Record) -> None:
        self._state = executor, record

    def _note_unreported(self, unreported: Any) -> None:
        self._unreported.append(f"an error reached no caller: {unreported.exc_value!r}")
        traceback.print_exception(
            unreported.exc_type, unreported.exc_value, unreported.exc_traceback
        )

    def _note_internal_error(self, record: logging.LogRecord) -> bool:
        """The monitor outlives its errors, and only logs them."""
        if (text := record.getMessage()).startswith("internal error"):
            self._unreported.append(text)
        return True

    def _give_up(self) -> None:
        if self._right_to_answer.acquire(blocking=False):
            state = self._state
            queues = "" if state is None else dump.queues(*state)
            self._answer(hung(self._plan, queues + dump.stacks()))
            os._exit(1)

    def _answer(self, result: rounds.Result) -> None:
        result.problems += self._unreported
        print(json.dumps(asdict(result)), file=self._answers, flush=True)


def hung(settings: Round, details: str = "") -> rounds.Result:
    return rounds.Result("hung", [f"the round did not end within {settings.timeout} s"], details)
