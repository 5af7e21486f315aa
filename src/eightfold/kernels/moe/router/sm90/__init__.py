"""Hopper's fused norm and router."""
