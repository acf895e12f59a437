"""Tokens and saved failures, as people copy them."""

import json
import shlex
import zlib
from dataclasses import replace

import pytest

from runnext_stress.stress import channel_graphs, fused_graphs, saved, tensor_graphs, tokens
from runnext_stress.stress.rounds import Result, play
from runnext_stress.stress.settings import Fault, Mode, Round, parse_faults

PLAN = Round(7, 100, 3, "sim:1", Mode.RACE, frozenset({Fault.ERRORS, Fault.MEMORY}), 9)
TOKEN = tokens.encode(PLAN)


@pytest.mark.parametrize(
    "plan", [PLAN, Round(0), Round(0, version=1), replace(PLAN, faults=frozenset(Fault))]
)
def test_a_token_holds_every_setting(plan):
    token = tokens.encode(plan)
    assert saved.round_to_replay(f" \t{token.upper()}\r\n") == plan
    assert shlex.quote(token) == token


def test_a_token_of_version_1_plays_the_round_that_it_was_stored_for(monkeypatch):
    token = "s1-11-100-2-sim:0-race-ecdm-120-7539904a"
    plan, programs, generate = tokens.decode(token), [], tensor_graphs.generate
    faults = parse_faults("errors,cancellations,device,memory")
    assert plan == Round(11, 100, 2, "sim:0", Mode.RACE, faults, 120, version=1)
    assert saved.describe(plan, Result())["command"].endswith(token)

    def noting(rng, length):
        programs.append(generate(rng, length))
        return programs[-1]

    monkeypatch.setattr(tensor_graphs, "generate", noting)
    monkeypatch.delattr(fused_graphs, "generate")
    monkeypatch.delattr(channel_graphs, "generate")
    assert play(plan).problems == play(replace(plan, mode=Mode.THREADS)).problems == []
    # The task graph is drawn first, so any change to it would show here too.
    program, choices = programs[0], (*tensor_graphs.STEPS, None)
    steps = [(choices.index(step), *rest) for step, *rest in program.steps]
    assert (program.side, program.seed, zlib.crc32(repr(steps).encode())) == (
        3,
        2082028860,
        2948926031,
    )


def test_a_failure_that_was_saved_with_a_token_of_version_1_opens(tmp_path):
    failure = {"version": 1, "token": "s1-7-200000-2-cpu-threads-0-1-8b73f3cd", "verdict": "hung"}
    (path := tmp_path / "failure.json").write_text(json.dumps(failure))
    assert saved.round_to_replay(str(path)) == Round(7, 200_000, timeout=1, version=1)


def test_no_slip_in_copying_goes_unnoticed():
    for index in range(len(TOKEN)):
        before, after = TOKEN[:index], TOKEN[index + 1 :]
        other = "2" if TOKEN[index] == "1" else "1"
        for damaged in (before, before + after, before + other + after):
            with pytest.raises(ValueError, match=r"damaged|version|neither"):
                saved.round_to_replay(damaged)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_failure_gives_its_round(tmp_path, encoding):
    path = saved.save(
        PLAN.seed, saved.describe(PLAN, Result("wrong", ["é"])), tmp_path / "new folder"
    )
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert saved.round_to_replay(str(path)) == PLAN


def test_a_second_failure_does_not_overwrite_the_first(tmp_path):
    paths = [
        saved.save(PLAN.seed, saved.describe(PLAN, Result("wrong", [problem])), tmp_path)
        for problem in "ab"
    ]
    assert [json.loads(path.read_text())["problems"] for path in paths] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "which is JSON"),
        ("[]", "has a 'version' and a 'token'"),
        ('{"version": 1, "token": 5}', "has a 'version' and a 'token'"),
        (json.dumps({"version": 2, "token": TOKEN}), "format version 2"),
        (json.dumps({"version": 1, "token": TOKEN[:-1]}), "damaged"),
        (json.dumps({"version": 1, "token": "s5" + TOKEN[2:]}), "has version 5"),
    ],
)
def test_a_file_that_is_no_saved_failure(tmp_path, content, message):
    (path := tmp_path / "failure.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        saved.round_to_replay(str(path))
