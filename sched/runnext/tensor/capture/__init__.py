"""`Executor.capture`: a function's ops, recorded once and replayed without its Python.

`recording` turns the function into `steps`. On the CPU, a `plan` makes one program of them, and a
`replay` runs that, or `serial` if it is short. Where something has to see each op, they are issued
again `stepwise`.
"""
