"""Race mode finds the bugs of plain threaded programs, and leaves their corrected twins alone."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import runnext
from race.programs import EFFORT
from race.threaded import atomicity, check_then_act, deadlock, libraries, lost_wakeup, order
from support import PATIENCE

BUGS = {
    name: program
    for module in (atomicity, order, deadlock, lost_wakeup, check_then_act, libraries)
    for name, program in vars(module).items()
    if hasattr(program, "symptoms")
}

REPLAY_ALL = """
import json, sys
from race.test_threaded import replayed
print(json.dumps({name: replayed(name, token) for name, token in json.load(sys.stdin).items()}))
"""

each_bug = pytest.mark.parametrize("name", BUGS)


def ignoring_the_executor(program):
    return lambda ex: program()


@cache
def found(name):
    try:
        runnext.explore(ignoring_the_executor(BUGS[name]))
    except runnext.RaceError as error:
        return error
    return None


def replayed(name, token):
    try:
        runnext.replay(ignoring_the_executor(BUGS[name]), token)
    except runnext.RaceError as error:
        return str(error)
    return "passed"


def shows(error, symptom):
    if isinstance(symptom, str):
        return str(error).startswith(symptom)
    return type(error.__cause__) is symptom and "nondeterministic" not in str(error)


@each_bug
def test_a_bug_is_found_within_the_default_runs(name):
    error = found(name)
    assert error is not None
    assert any(shows(error, symptom) for symptom in BUGS[name].symptoms), str(error)


def test_every_token_gives_the_same_report_in_another_process():
    errors = {name: error for name in BUGS if (error := found(name)) is not None}
    child = subprocess.run(
        [sys.executable, "-c", REPLAY_ALL],
        input=json.dumps({name: error.token for name, error in errors.items()}),
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (child.returncode, child.stderr) == (0, "")
    assert json.loads(child.stdout) == {name: str(errors.get(name)) for name in BUGS}


@pytest.mark.slow
@each_bug
def test_the_corrected_twin_is_silent(name):
    twin = BUGS[name].__globals__[f"{name}_fixed"]
    runnext.explore(ignoring_the_executor(twin), runs=100 * EFFORT)
