"""LoRA's shrink and expand."""
