"""Gated DeltaNet: its convolution, and the gated delta rule."""
