"""Measuring speed: end-to-end benchmarks with their roofline, kernel timing, and the tuner's search."""
