"""Race mode: the real scheduler, run one step at a time. Private.

An *actor* is the submitting code, a task or a simulated stream. A *step* takes an actor to
its next submit, wait or end. A *world* is everything that takes part in one schedule.
"""
