"""`Executor.capture`: a function's ops, recorded once and replayed without its Python.

`graph` is the public class. `record` calls the function twice, each time under a `recording`, which
leaves a list of `steps`. A replay matches its `arguments` to the `signature`, and then takes one of
two ways:

- On the CPU, a `plan` makes one program of all the steps. `issuing` orders it as a single op, and
  `replay` runs it, or `serial` if it is short.
- On a GPU, or where something has to see each op, `stepwise` issues the ops again. `device_runs`
  makes a program of each run of fused ops there.
"""
