"""Recording a function twice, and refusing it unless both calls do the same.

The second call runs under an `np.errstate` that nobody else sets. So any other setting that an op
sees there is the function's own, and is kept for the replays.
"""

from collections.abc import Callable
from contextvars import copy_context
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from runnext.core.lowlevel import label_of, printable
from runnext.tensor.autograd_hooks import OPEN_HERE
from runnext.tensor.capture.recording import UNSET, UNSET_LOG, Recording
from runnext.tensor.capture.signature import Signature
from runnext.tensor.capture.steps import Output, Recorded
from runnext.tensor.capture.structure import (
    Mismatch,
    fixed_values,
    match,
    put_together,
    take_apart,
)
from runnext.tensor.capture_hooks import HERE, RECORDINGS, CaptureError
from runnext.tensor.dispatch import Dispatcher

# What a result may hold besides arrays: none of it can hide a tensor, or change.
_PLAIN_VALUES = (type(None), Number, np.generic, str, bytes, Enum, type, np.dtype, range)


def record(dispatcher: Dispatcher, fn: Callable[..., Any], signature: Signature) -> Recorded:
    label = printable(label_of(fn))
    first = Recording(dispatcher, label, None)
    before = copy_context().run(_call, first, fn, signature)
    second = Recording(dispatcher, label, first)
    recorded = copy_context().run(_call, second, fn, signature, is_second=True)
    if len(second.steps) < len(first.steps):
        step = first.steps[len(second.steps)]
        second.refuse(
            f"calls {step.call.op.name!r} in its first call, and not in its second", step.site
        )
    if not second.steps:
        second.refuse(
            "issues no op on a tensor, so a replay would do nothing; "
            "keep its state in tensors, or pass that as arguments"
        )
    earlier: list[Output] = []
    outputs: list[Output] = []
    match(before.result, put_together(before.result, before.outputs), earlier)
    try:
        match(before.result, put_together(recorded.result, recorded.outputs), outputs)
    except Mismatch as error:
        path, found, expected = error.args
        second.refuse(f"returns {expected} as result{path} in one call, and {found} in the next")
    if outputs != earlier:
        second.refuse("returns other tensors in its second call than in its first")
    signature.forget_what_has_changed()
    return recorded


def _call(
    recording: Recording, fn: Callable[..., Any], signature: Signature, *, is_second: bool = False
) -> Recorded:
    """Make one recording. It sets context variables, so it needs a context of its own."""
    if is_second:
        np.seterr(all=UNSET)  # type: ignore[arg-type]
        np.seterrcall(UNSET_LOG)
    OPEN_HERE.set((recording,))  # so no tape outside records ops that do not run
    HERE.set(recording)
    tensors = [recording.new_tensor(x.layout, x.device) for x in signature.parameters]
    args, kwargs = put_together(signature.structure, tensors)
    outputs: list[Output] = []
    numbers: dict[int, int] = {}  # by the id of a returned array

    def on_array(path: str, value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(outputs)
            outputs.append(recording.output_of(value))
        return numbers[id(value)]

    try:
        RECORDINGS[recording] = None
        returned = fn(*args, **kwargs)
        result = take_apart(returned, "result", on_array)
    except Exception as error:
        if recording.refusal is None or isinstance(error, CaptureError):
            raise
        raise CaptureError(recording.refusal) from error
    finally:
        RECORDINGS.pop(recording, None)
        recording.close()
    if recording.refusal is not None:
        raise CaptureError(recording.refusal)
    for value in fixed_values(result):
        if not isinstance(value, _PLAIN_VALUES):
            recording.refuse(
                f"returns a {type(value).__name__}; return tensors and plain values, "
                "in tuples, lists, dicts or dataclasses"
            )
    if (name := signature.first_change(args, kwargs, tensors)) is not None:
        recording.refuse(
            f"replaces or changes its argument {name}, which a replay would not do; "
            "return the new value, or write to the array in place"
        )
    return Recorded(
        recording.steps,
        recording.sizes,
        signature.parameters,
        recording.reached,
        recording.constants,
        frozenset(recording.written - recording.made),
        outputs,
        result,
        recording.is_on_host,
    )
