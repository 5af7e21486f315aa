"""Describes the GPU, and the versions of its driver and libraries."""
