"""Turing's GEMM."""
