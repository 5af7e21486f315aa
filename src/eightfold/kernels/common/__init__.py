"""What several ops share: the FP8 format, objections and tolerances, and Triton and CUDA helpers."""
