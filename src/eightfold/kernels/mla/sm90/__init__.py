"""Hopper's MLA kernel."""
