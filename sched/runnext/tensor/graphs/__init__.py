"""Ops that are recorded now, and run later as one program.

`recorder` adds a thread's ops to its open graph, if `routes` allows. The graph's `draft` holds them
as `calls` on numbered buffers, `lowering` turns those into nodes, and `programs` caches the result.
"""
