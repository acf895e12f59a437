"""Run queues, workers, parking and futures. Private; knows nothing of arrays.

A *worker* is a permit to run tasks, with its own queue. A *runner* is a thread,
and holds at most one worker. A *ticket* is a list of one item, and whoever pops
the item owns it. Queues hold tickets, so a task that was cancelled or run by
its waiter leaves only an empty list behind, and queueing it twice is harmless.

The hot path takes no lock. It relies on two things that CPython gives with and
without the GIL: a single `list`, `deque`, `dict` or `set` method is atomic, and
a thread's write to one of those or to an attribute is visible before its next read.
Iteration is not one method. `[*x]` copies a dict or a set at once, but a deque
needs `x.copy()`, and `tuple(x)` is safe for none of them.
"""
