"""QK-norm, rope and the KV cache write."""
