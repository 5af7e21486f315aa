"""Sampling a token from each row of logits, under that row's own settings."""
