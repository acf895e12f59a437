"""The gradient tape.

It follows storages and not tensors, so views need no record: a use of one is a layout, and
`tally` adds its gradient at that place. A write makes a new node for the storage.
"""
