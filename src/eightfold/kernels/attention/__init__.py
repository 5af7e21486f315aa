"""Grouped-query attention (GQA) over the paged KV cache."""
