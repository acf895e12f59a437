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
    """The first use of a name inside one function is replaced by a macro."""

    function: str
    name: str
    macro: str  # what follows `#define PLANTED`
    symptom: str
    sanitizer: str = MEMORY


NOTHING = "(...) (void)0"
RELAXED_STORE = "(place, value) atomic_store_explicit(place, value, memory_order_relaxed)"

BUGS = {
    "a queue's tail is published with no order": Bug(
        "queue_put", "atomic_store", RELAXED_STORE, RACE, THREAD
    ),
    "a range is published with no order": Bug(
        "claim_tiles", "atomic_store", RELAXED_STORE, RACE, THREAD
    ),
    "inputs are counted off with no order": Bug(
        "finish_node",
        "atomic_fetch_sub",
        "(place, value) atomic_fetch_sub_explicit(place, value, memory_order_relaxed)",
        RACE,
        THREAD,
    ),
    "a node is ready one input early": Bug(
        "finish_node",
        "atomic_fetch_sub",
        "(place, value) (atomic_fetch_sub(place, value) - 1)",
        "before its input|ran twice",
    ),
    "a thief and its victim both keep the middle tile": Bug(
        "range_steal", "range_pack", "(begin, end) range_pack(begin, (end) + 1)", "ran twice"
    ),
    "a thief leaves the last of its nodes in the queue": Bug(
        "queue_take",
        "atomic_compare_exchange_strong",
        "(head, old, new) atomic_compare_exchange_strong(head, old, (new) - ((new) - *(old) > 1))",
        "ran twice",
    ),
    "overflow drops a node": Bug(
        "put", "global_put", "(job, nodes, count) global_put(job, nodes, (count) - 1)", HANG
    ),
    "the end wakes no caller": Bug("job_end", "wake_callers", NOTHING, HANG),
    "work left in a lane is not offered": Bug("lane_release", "offer", NOTHING, HANG),
    "a helper sleeps without looking again": Bug("helper_wait", "review", NOTHING, HANG),
    "a spinner that finds work wakes nobody": Bug("help", "review", NOTHING, HANG),
    "an unpark does not wake a sleeper": Bug("helper_unpark", "condition_wake_all", NOTHING, HANG),
    "a job is dropped while a helper is inside a tile": Bug(
        "job_leave", "helpers", " helpers < 0", "heap-use-after-free"
    ),
}

# A comment, a string, a name, or any other character that is no space.
TOKEN = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"])*"|\w+|\S""", re.DOTALL)


def uses_in(text, function, name):
    """Where `name` stands in the body of `function`, if this file defines it."""
    depth, heading, previous = 0, None, None
    for token in TOKEN.finditer(text):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0 and token[0] in ";}":
            heading = None
        elif depth == 0 and token[0] == "(" and previous == function:
            heading = function
        elif depth > 0 and heading == function and token[0] == name:
            yield token
        previous = token[0]


def plant(bug, sources):
    texts = {path: path.read_text() for path in sources.glob("*.[ch]")}
    found = [(path, x) for path in texts for x in uses_in(texts[path], bug.function, bug.name)]
    assert found, f"{bug.function} does not use {bug.name}"
    path, token = found[0]
    before, after = texts[path][: token.start()], texts[path][token.end() :]
    path.write_text(f"#define PLANTED{bug.macro}\n{before}PLANTED{after}")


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
    plant(bug, sources)
    # It stops at the first failure, so the many rounds only make a miss unlikely. Some bugs can
    # show in two ways: a node that is queued twice hangs a cancelled job, whose tiles do not run.
    for _ in range(5):
        run = stress(sources, bug.sanitizer, tmp_path, rounds=20 * ROUNDS, patience=2)
        if run.returncode == 0 or re.search(bug.symptom, run.stderr):
            break
    assert re.search(bug.symptom, run.stderr), run.stderr
