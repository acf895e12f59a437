"""Race mode: the real scheduler, run one step at a time. This package is private.

- An *actor* is something that runs: the submitting code, a task, a thread or a simulated stream.
- A *step* takes an actor from one switch point to the next.
- A *schedule* is an order of steps, and a *run* is one execution of a program under one schedule.
- A *managed* thread runs only when the schedule says so. Any other thread is *unmanaged*.
- The *plain* schedule is the first one tried, with which the others are compared.

`search/` chooses schedules and calls `simulation/`, which runs one and reports each access to
`detector/`. Imports go only that way. The modules beside this one are what all three share.
"""
