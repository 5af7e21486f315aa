"""Eightfold's kernels beside other libraries', on the same inputs in the same run."""
