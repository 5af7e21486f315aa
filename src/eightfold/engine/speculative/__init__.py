"""Speculative decoding: how many tokens to draft, drafting them, and verifying them."""
