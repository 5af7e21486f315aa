"""Hopper's two GEMMs: a tiled one for many tokens, and a weight-streaming one for few."""
