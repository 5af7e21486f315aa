"""The ops. In each folder, `op.py` declares them (problem, reference, trial inputs), beside their kernels."""
