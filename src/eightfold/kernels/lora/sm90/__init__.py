"""Hopper's LoRA kernels for few tokens."""
