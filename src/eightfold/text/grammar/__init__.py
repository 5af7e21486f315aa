"""Writes what a request demands of its output as a grammar, in llguidance's Lark dialect, and compiles it."""
