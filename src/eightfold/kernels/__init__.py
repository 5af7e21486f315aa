"""The operations. Each folder holds a contract (problem, reference, inputs, candidates) and its kernels."""
