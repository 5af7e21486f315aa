"""What several ops share: the FP8 form, objections and tolerances, and Triton and CUDA helpers."""
