"""What the tests of `Tape` share."""

import numpy as np

from runnext import Tape

VALUES = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])


def gradient_of(fn, source, **options):
    with Tape() as tape:
        tape.watch(source)
        target = fn(source)
    return tape.gradient(target, source, **options)
