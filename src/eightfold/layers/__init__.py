"""Layers hold weights and call what the plan bound.

Each is set up in three steps: `__init__` declares its tensors, `bind` takes its kernels from a plan, and
`load` reads the tensors. `bucket` is an index into the linear op's token-count buckets. A layer's `first` is
the linear layer that takes its input, and so decides whether the norm before it quantizes. `adapters` is
the step's adapter slot for each row, and `adaptable` lists the layers that an adapter may change.
"""
