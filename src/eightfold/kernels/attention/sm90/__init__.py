"""Hopper's attention kernels."""
