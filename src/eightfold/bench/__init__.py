"""End-to-end benchmarks, each set against what the hardware allows."""
