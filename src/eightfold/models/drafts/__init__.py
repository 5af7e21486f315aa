"""Whatever proposes tokens for speculative decoding. `proposer.py` is the interface."""
