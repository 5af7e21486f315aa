"""Hopper's fused DeltaNet step."""
