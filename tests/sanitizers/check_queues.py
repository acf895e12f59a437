"""The C stress under gcc's sanitizers: the queues pass it, and each planted bug fails it.

`make sanitize` runs the files here. Their names keep them out of the other suites.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "sched/runnext/core/native"
THREAD, MEMORY = "thread", "address,undefined"
SEED = os.environ.get("RUNNEXT_TEST_SEED", "1")
ROUNDS = 500
RACE, HANG = "ThreadSanitizer: data race", "a round hangs"


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    symptom: str
    sanitizer: str = MEMORY


BUGS = {
    "a queue's tail is published with no order": Bug(
        "run_queue.c",
        "atomic_store(&queue->tail, tail + 1)",
        "atomic_store_explicit(&queue->tail, tail + 1, memory_order_relaxed)",
        RACE,
        THREAD,
    ),
    "a range is published with no order": Bug(
        "lane.c",
        "atomic_store(&lane->range, range_pack(begin + 1, end))",
        "atomic_store_explicit(&lane->range, range_pack(begin + 1, end), memory_order_relaxed)",
        RACE,
        THREAD,
    ),
    "inputs are counted off with no order": Bug(
        "lane.c",
        "atomic_fetch_sub(&job->nodes[next].inputs_left, 1)",
        "atomic_fetch_sub_explicit(&job->nodes[next].inputs_left, 1, memory_order_relaxed)",
        RACE,
        THREAD,
    ),
    "a node is ready one input early": Bug(
        "lane.c", "inputs_left, 1) > 1", "inputs_left, 1) > 2", "before its input|ran twice"
    ),
    "a thief and its victim both keep the middle tile": Bug(
        "range.h",
        "range_pack(range_begin(word), middle)",
        "range_pack(range_begin(word), middle + 1)",
        "ran twice",
    ),
    "a thief leaves the last of its nodes in the queue": Bug(
        "run_queue.c", "&head, head + count)", "&head, head + count - (count > 1))", "ran twice"
    ),
    "overflow drops a node": Bug("lane.c", "batch[count++] = node;", "", HANG),
    "the end wakes no caller": Bug("job.c", "wake_callers(job);", "", HANG),
    "work left in a lane is not offered": Bug("lane.c", "offer(job, 1);", "{}", HANG),
    "a helper sleeps without looking again": Bug(
        "helper.c", "review(engine); /* it may", "/* it may", HANG
    ),
    "a spinner that finds work wakes nobody": Bug(
        "helper.c", "review(engine); /* several", "/* several", HANG
    ),
    "an unpark does not wake a sleeper": Bug(
        "helper.c", "condition_wake_all(&helper->condition);", "{}", HANG
    ),
    "a job is dropped while a helper is inside a tile": Bug(
        "caller.c",
        "keeps_reference = !job->has_ended &&",
        "keeps_reference = job->has_ended &&",
        "heap-use-after-free",
    ),
}


def stress(sources, sanitizer, folder, *, rounds, patience):
    files = [x for x in sources.glob("*.c") if '"module.h"' not in x.read_text()]
    flags = ["-std=c11", "-O1", "-g", "-pthread", "-Wall", "-Wextra", "-Werror"]
    flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    flags += ["-DQUEUE_SIZE=4", "-DSPIN_NANOSECONDS=20000"]  # to reach overflow and sleep often
    program = folder / "stress"
    subprocess.run(
        ["gcc", *flags, "-I", sources, *files, HERE / "stress.c", "-o", program], check=True
    )
    return subprocess.run(
        [program, SEED, str(rounds), str(patience)],
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("sanitizer", [THREAD, MEMORY])
def test_the_queues_pass(sanitizer, tmp_path):
    run = stress(NATIVE, sanitizer, tmp_path, rounds=ROUNDS, patience=60)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(bug, tmp_path):
    sources = shutil.copytree(NATIVE, tmp_path / "native")
    text = (sources / bug.file).read_text()
    assert text.count(bug.right) == 1
    (sources / bug.file).write_text(text.replace(bug.right, bug.wrong))
    # It stops at the first failure, so the many rounds only make a miss unlikely.
    run = stress(sources, bug.sanitizer, tmp_path, rounds=20 * ROUNDS, patience=2)
    assert re.search(bug.symptom, run.stderr), run.stderr
