"""A step's first op, and the tables by slot that it keeps on the device."""
