"""Elementwise ops, reductions and shifts on a GPU: recorded, and then submitted as one program.

`recorder` adds a thread's ops to its open graph. A `draft` holds them as `calls` on numbered
buffers, `lowering` turns those into a program's nodes, and a back end runs that.
"""
