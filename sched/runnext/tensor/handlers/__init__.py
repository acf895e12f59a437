"""Handlers turn a NumPy call on tensors into an op or a view. `table` lists them.

A call that no handler takes goes to `fallback`, which waits for the operands and calls NumPy.
"""
