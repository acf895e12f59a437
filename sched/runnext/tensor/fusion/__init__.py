"""Large elementwise ops and reductions on the host: deferred, then run together in tiles.

`deferral` collects a thread's ops as *entries* of a *batch*. When a value is needed, `lowering`
turns the entries into *steps*, `passes` groups the steps that can share one sweep over memory,
and `sweep` runs each pass tile by tile across the workers.
"""
