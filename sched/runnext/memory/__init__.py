"""Storages, the layouts over them, and the order of their readers and writers. Private.

Two mechanisms order accesses. Tensor ops treat a storage as a unit, and use its `history`. Tasks
that declare `reads` or `writes` are ordered by the exact bytes of their views (`footprint`), in a
`region_tracker`. `ordering` joins the two, and `addresses` finds the history of a plain array.
"""
