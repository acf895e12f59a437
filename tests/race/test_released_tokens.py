"""Tokens that a release has printed, which must go on raising the same failures."""

import threading

import numpy as np
import pytest

import runnext


def undeclared_write(ex):
    x = np.zeros(10)
    ex.options(name="left").submit(np.copyto, runnext.writes(x[:6]), 1)
    ex.options(name="right").submit(lambda: np.copyto(x[4:], 2))
    return x


def borrowed_array_changed(ex):
    x = np.ones(8)
    total = (np.tanh(ex.tensor(x, copy=False)) * 2).sum()
    x[:] = 5
    return float(total)


def order_behind_a_lock(ex):
    lock, log = threading.Lock(), []

    def note(n):
        with lock:
            log.append(n)

    with ex.group() as group:
        for n in range(3):
            group.submit(note, n)
    assert log[0] != 2


@pytest.mark.parametrize(
    ("program", "token", "heading"),
    [
        (
            undeclared_write,
            "rn1-aaaabcnggt3jgiqaadf7kky",
            "data race on x[4:6] (float64, shape (10,))",
        ),
        (
            borrowed_array_changed,
            "rn1-aaaabx66lgfzulaaac6mwwy",
            "data race on [0:8] of an array (float64, shape (8,))",
        ),
        (
            order_behind_a_lock,
            "rn1-aaaabd6njku624yda2j4v77zbl36jtgtanhrkoy",
            "the program raised AssertionError",
        ),
    ],
)
def test_a_token_of_version_1_replays(program, token, heading):
    with pytest.raises(runnext.RaceError) as caught:
        runnext.replay(program, token)
    assert str(caught.value).startswith(heading)
    assert caught.value.token == token
