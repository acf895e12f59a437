"""How `parallel` works: a function's syntax tree is rewritten so that its regions run as programs.

A region is a straight run of statements. It looks at its operands without changing anything, and
then either does all the work of its first so many statements, or none. Whatever it leaves is done
by the original statements, so other code only ever sees real arrays with nothing pending.
"""
