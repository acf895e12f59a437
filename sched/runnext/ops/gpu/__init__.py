"""Kernels for a GPU that give NumPy's answer by way of the array library's own functions.

They take the namespace first, allocate everything before they write, and return fresh arrays.
A call has been tried on dummies by then, so its parameters are valid.
"""
