"""Tensors and code that runnext does not schedule: CuPy's arrays, and users' functions on devices.

A tensor leaves for such code as a copy. A shared array could be written on a stream that runnext
cannot see.
"""
