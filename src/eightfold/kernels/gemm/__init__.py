"""Linear layers' GEMMs, for FP8, 16-bit and 4-bit weights."""
