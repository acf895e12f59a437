"""Reverse-mode gradients: `Tape` and `custom_gradient`.

A tape marks the storages that it holds, and `tensor/autograd_hooks.py` shows it each op on a
marked one. The `recorder` keeps a *node* for each state of a storage. Nodes belong to storages and
not to tensors, because a view is only a layout, and a write through one view changes the others.
So a view needs no record, and a write makes a new node for its storage.

`backward` walks the nodes from the target to the sources, and issues the ops that the `rules` give.
An `accumulator` adds the gradient of each view at that view's place in the storage.
"""
