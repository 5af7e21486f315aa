"""Eightfold's kernels inside other libraries."""
