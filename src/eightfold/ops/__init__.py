"""Eightfold's FP8 kernels, for use in other people's models.

The functions choose a kernel on a shape's first call. The modules choose all of theirs at load, in `prepare`.
"""

from eightfold.ops.functions import fp8_linear, quantize_fp8, scaled_mm
from eightfold.ops.modules import FP8Experts, FP8Linear
from eightfold.ops.startup import prepare

__all__ = ["FP8Experts", "FP8Linear", "fp8_linear", "prepare", "quantize_fp8", "scaled_mm"]
