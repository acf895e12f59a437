"""From ops to a `runnext.graph` program. Nothing here runs an op or waits for one.

An op becomes a `Call` on numbered buffers (`calls`), and a graph collects those in an `OpList`
(`op_list`, `templates`). `rules` turns a call into nodes, `programs` fuses the nodes and caches the
result, and `routes` says beforehand whether an op can take part.
"""
