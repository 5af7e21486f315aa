"""Reads checkpoints. Every quantized format becomes codes (e4m3 or 4-bit) and a float32 grid of scales."""
