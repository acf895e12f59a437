"""Tokens and saved failures, as people copy them."""

import json
import shlex
from dataclasses import replace

import pytest

from runnext_stress.stress import saved, tokens
from runnext_stress.stress.plan import Fault, Mode, Round
from runnext_stress.stress.rounds import Result

PLAN = Round(7, 100, 3, "sim:1", Mode.RACE, frozenset({Fault.ERRORS, Fault.MEMORY}), 9)
TOKEN = tokens.encode(PLAN)


@pytest.mark.parametrize("plan", [PLAN, Round(0), replace(PLAN, faults=frozenset(Fault))])
def test_a_token_holds_every_setting(plan):
    token = tokens.encode(plan)
    assert saved.round_to_replay(f" \t{token.upper()}\r\n") == plan
    assert shlex.quote(token) == token


def test_no_slip_in_copying_goes_unnoticed():
    for index in range(len(TOKEN)):
        before, after = TOKEN[:index], TOKEN[index + 1 :]
        other = "2" if TOKEN[index] == "1" else "1"
        for damaged in (before, before + after, before + other + after):
            with pytest.raises(ValueError, match=r"damaged|version|neither"):
                saved.round_to_replay(damaged)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_failure_gives_its_round(tmp_path, encoding):
    path = saved.save(PLAN, Result("wrong", ["é"]), tmp_path / "new folder")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert saved.round_to_replay(str(path)) == PLAN


def test_a_second_failure_does_not_overwrite_the_first(tmp_path):
    paths = [saved.save(PLAN, Result("wrong", [problem]), tmp_path) for problem in "ab"]
    assert [json.loads(path.read_text())["problems"] for path in paths] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "which is JSON"),
        ("[]", "has a 'version' and a 'token'"),
        ('{"version": 1, "token": 5}', "has a 'version' and a 'token'"),
        (json.dumps({"version": 2, "token": TOKEN}), "format version 2"),
        (json.dumps({"version": 1, "token": TOKEN[:-1]}), "damaged"),
        (json.dumps({"version": 1, "token": "s2" + TOKEN[2:]}), "has version 2"),
    ],
)
def test_a_file_that_is_no_saved_failure(tmp_path, content, message):
    (path := tmp_path / "failure.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        saved.round_to_replay(str(path))
