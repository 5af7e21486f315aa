"""The MoE router."""
