"""What runs on the cluster's workers.

A *worker function* is called with a payload of bytes and then its inputs. It changes none of them,
since Dask may run it again and other tasks read the same values. An input is either a function's
pickled result or a *block*: the bytes of a tensor's storage, in the order of their addresses.
"""

import pickle
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from runnext.cluster.serialize import PackedError, pack, unpack
from runnext.memory.layout import Array, Layout
from runnext.memory.ndarrays import with_mask
from runnext.ops.spec import check_against
from runnext.tensor.constructors import plain_array
from runnext.tensor.interop.device_calls import lost_write
from runnext.tensor.runtime.launch import view_on

WorkerFunction = Callable[..., Any]

_ALIGNMENT = 16  # the most that any dtype asks for


class InputRef(NamedTuple):
    """Stands in a payload for one of the task's inputs."""

    position: int
    layout: Layout | None = None  # of a tensor within a block
    is_packed: bool = False


def perform(function: WorkerFunction, payload: bytes, *inputs: Any) -> Any:
    """The function that Dask calls. Any error reaches Dask as a `PackedError`."""
    try:
        return function(payload, *inputs)
    except BaseException as error:
        wrapper = PackedError.of(error)
    raise wrapper  # out here it has no context, which Dask would try to pickle


def join(*pieces: bytes) -> bytes:
    return b"".join(pieces)


def to_block(payload: bytes) -> Array:
    return np.frombuffer(payload, np.uint8)


def restore(payload: bytes) -> Any:
    return pickle.loads(payload)


def pick(payload: bytes, values: tuple[Any, ...]) -> Any:
    return values[pickle.loads(payload)]


def launch(payload: bytes, *inputs: Array) -> Any:
    """Runs a tensor op. Returns its new blocks and then the written ones, or the only one."""
    kernel, positions, written, errstate = unpack(payload, "a tensor op")
    blocks = [x.copy() if at in written else _readable(x) for at, x in enumerate(inputs)]
    with np.errstate(**errstate):
        results = kernel(np, *[blocks[at] for at in positions])
    outputs = (*map(_block_of, results), *[blocks[at] for at in written])
    return outputs[0] if len(outputs) == 1 else outputs


def call(payload: bytes, *inputs: Any) -> bytes:
    """Runs a user's function, and fails if that wrote to an array among its arguments."""
    fn, label, args, kwargs, errstate = unpack(payload, "a function and its arguments")
    values: dict[InputRef, Any] = {}  # so that what is given twice arrives as one object

    def value_of(argument: Any) -> Any:
        if type(argument) is not InputRef:
            return argument
        if argument not in values:
            values[argument] = _opened(argument, inputs[argument.position])
        return values[argument]

    args, kwargs = list(map(value_of, args)), {k: value_of(v) for k, v in kwargs.items()}
    # Not made read-only, since much compiled code refuses such arrays even to read them.
    watched = [
        (key, array, _digest(array))
        for key, argument in (*enumerate(args), *kwargs.items())
        for array in _writable_arrays_in(argument)
    ]
    with np.errstate(**errstate):
        result = fn(*args, **kwargs)
    for key, array, before in watched:
        if _digest(array) != before:
            raise lost_write(label, key)
    return pack(result, f"the result of {label!r}")


def to_tensor(payload: bytes, packed: bytes) -> tuple[Array, bytes]:
    """A function's result as a block, and its pickled layout."""
    dtype, spec, order = pickle.loads(payload)
    array = plain_array(unpack(packed, "a task's result"), dtype, True, order)
    check_against(spec, array.shape, array.dtype)
    array = np.asarray(array, spec.dtype)
    return _block_of(array), pickle.dumps(Layout.of(array))


def errstate_to_send() -> dict[str, Any]:
    """The caller's. Its handler for "call" and "log" is of no use in another process."""
    return {kind: "warn" if x in ("call", "log") else x for kind, x in np.geterr().items()}


def _opened(argument: InputRef, value: Any) -> Any:
    if argument.layout is not None:
        return view_on(np, _readable(value), argument.layout)
    return unpack(value, "a task's result") if argument.is_packed else value


def _writable_arrays_in(argument: Any) -> list[Array]:
    """Itself, or those in its tuples, lists and dicts."""
    arrays, seen, stack = [], set(), [argument]
    while stack:
        item = stack.pop()
        if isinstance(item, (np.ndarray, tuple, list, dict)) and id(item) not in seen:
            seen.add(id(item))
            if not isinstance(item, np.ndarray):
                stack += item.values() if isinstance(item, dict) else item
            elif item.flags.writeable:
                arrays.append(item)
    return arrays


def _digest(array: Array) -> list[bytes]:
    return [sha256(np.asarray(part).tobytes("A")).digest() for part in with_mask(array)]


def _block_of(dense: Array) -> Array:
    """Flat, because Dask keeps the memory order only of C and Fortran arrays."""
    return dense.ravel("K").view(np.uint8) if dense.nbytes else np.empty(0, np.uint8)


def _readable(block: Array) -> Array:
    """A block that came over the network may lie anywhere in its message."""
    block = block.copy() if block.ctypes.data % _ALIGNMENT else block.view()
    block.flags.writeable = False
    return block
