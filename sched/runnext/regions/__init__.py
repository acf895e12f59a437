"""How `parallel` works: it compiles a second form of the function, whose regions run as programs.

A region is a straight run of statements that work on arrays. The rewritten function tries each
region before its statements. A try changes nothing until it is sure to succeed. It then does all
the work of its first so many statements, and hands each one's value to the function, which makes
the stores to names and attributes itself. Whatever is in doubt is left to the original statement,
so other code only ever sees real arrays with nothing pending.

The work has four stages, and each is cached:

1. Once for each function, `functions` has `source` find its syntax tree, `syntax` classify its
   calls, `lifting` split its statements and `liveness` find the dead locals. `rewriting` emits it.
2. Once for each set of operand types, `region` has `specializing` read the statements as `steps`,
   and write the `guards` that find and check the operands.
3. Once for each set of dtypes, layouts and overlaps, `plans` has `recording` do those steps on
   tensors that have no data (`tensor_steps`), and lowers the recorded calls to a program.
4. At each try, `launching` binds that program and runs it.

With `device=`, the `device_` modules take over the emitting and the launching.
"""
