"""Layers hold weights, and list the ops that they compute.

A layer's `__init__` declares its tensors and `load` reads them. In between, `nodes` gives its part of the
model's chain for one kind of step; see `dispatch/chain.py`. No layer picks a kernel or names a fusion.

Layers pass values to each other under these names:

    "step"      the `Step`
    "hidden"    what the last mixer or FFN adds to the residual stream
    "residual"  the residual stream, without "hidden"
    "normed"    the norm of their sum, which the next mixer or FFN reads
"""
