"""The QK-norm that spans all heads."""
