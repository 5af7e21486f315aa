"""The logprobs of a row's own token and of its likeliest tokens."""
