"""Ordering and launching work on tensors.

`hazards` finds what an op has to wait for, `transfers` brings its operands to its device, and
`launch` starts it there once that is done.
"""
