"""Runs one scheduled step on the device: its inputs, CUDA graphs and sampling."""
