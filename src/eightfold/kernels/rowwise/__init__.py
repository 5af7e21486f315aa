"""Ops on one token's row at a time."""
