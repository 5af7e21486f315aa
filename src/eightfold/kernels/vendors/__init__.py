"""Adapters for optional kernel libraries. `kernels.py` declares them, and imports none of them."""
