"""Running ops on the CPU, once their operands are there. Nothing here orders accesses.

`single_op` runs one op, with `products` and `parallel_for` to split it over the workers.
`execution` runs the ops of a graph as one program, which `jobs` hands to the engine.
"""
