"""What runs a program: the native engine and its JIT, CUDA kernels, or NumPy's own calls.

On a device, `run(xp, program, name, blocks, scalars)` queues the kernels on the current stream, and
returns how many launches that took. If it raises `MemoryError`, it has queued none.
"""
