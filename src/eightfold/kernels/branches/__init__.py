"""The norms around an FFN of two branches: a dense MLP, and MoE beside it."""
