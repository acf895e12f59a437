"""Tensors, and everything between a NumPy call on one and its result. Private.

A tensor is a layout (shape, dtype, strides and offset) over a storage, which `runnext.memory`
defines. A handler turns a NumPy call into a `BoundOp`, and the dispatcher decides how that runs.
Each of these imports only from those that are listed after it:

- `capture/` records a whole function, and replays it.
- `dispatch` chooses an op's path, with `inline` and `readiness`. `constructors` makes tensors.
- `tensor` is the public class, and `small_ops` is its fast path.
- `interop/` exchanges data with users' own code on a GPU. `declared` has `reads` and `writes`.
- `handlers/` turns a NumPy call into an op, a view, or a call of NumPy itself.
- `devices/` chooses an op's device, and `graphs/` collects a thread's ops for fusion.
- `access` waits for a tensor's value.
- `runtime/` finds what an op depends on, moves its operands, and launches it.
- `host/` runs ops and programs on the CPU.
- `meta` caches what follows from an op's signature, and `lowering/` turns ops into programs.
- `impl`, `bound_op` and the other modules here are the data and the hooks that all of those share.
"""
