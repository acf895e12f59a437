"""A thread's open graph: ops that are recorded now, and run later as one program.

`recorder` adds each op to the graph, with `fast_path` for the common case. `pending` is the graph
as a task, which `on_host` and `on_device` complete. A graph starts when someone needs one of its
results, when it is full, or when an op comes that cannot join it.
"""
