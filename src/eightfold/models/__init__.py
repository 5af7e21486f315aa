"""One decoder of blocks, and the families that fill it."""
