"""Mixture of experts (MoE): the router and the experts' grouped GEMM."""
