"""Programs: graphs of array ops that hold no data, with their fusion and their memory plan.

`builder` makes the nodes that `ir` defines. `fuse` groups them into kernels, `memory_plan` gives
each buffer a block of memory, and `program` holds the result. The native engine, generated CUDA and
NumPy's own calls all run the same programs; see `runnext.backends`.
"""
