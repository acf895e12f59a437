"""What runs a program. Each back end has `run(xp, program, name, blocks, scalars)`.

It queues the kernels on the current stream, and returns how many launches that took. If it raises
`MemoryError`, it has queued none.
"""
