"""The scales of an FP8 KV cache, under the names that each quantization tool gives them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.source import AttentionModules
from eightfold.checkpoint.tensors import FLOATS, TensorFiles
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8_MAX

# The names of K's and V's cache scales, relative to the attention module. Quark's `output_scale` comes last,
# as a checkpoint may have it left over beside another of these names.
_NAMES = (
    ("k_scale", "v_scale"),
    ("kv_scale", "kv_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
)


class CacheScales:
    def __init__(self, files: TensorFiles, read_scale: Callable[[str], Tensor]) -> None:
        """`read_scale` returns the named tensor in float32, and raises if it is not finite."""
        self._files = files
        self._read_scale = read_scale

    def read(self, modules: AttentionModules, kv_heads: int) -> Tensor | None:
        """K's and V's scales as [2, KV heads], or None if the checkpoint has none."""
        attention = modules.attention
        output_scales = (f"{modules.k}.output_scale", f"{modules.v}.output_scale")
        for pair in (*_NAMES, output_scales):
            names = [f"{attention}.{name}" for name in pair]
            found = [name for name in names if name in self._files.headers]
            if not found:
                continue
            # ModelOpt's affine scales assume that the mean is subtracted. We cache the values as they are,
            # so the scale must also cover the mean.
            means = [self._max_abs(f"{attention}.{part}_proj.{part}_bias") / FP8_MAX for part in "kv"]
            if modules.latent_norm:
                norm = f"{attention}.{modules.latent_norm}.weight"
                return torch.full((2, 1), self._mla_scale(norm, found) + max(means))
            missing = [name for name in names if name not in found]
            if missing:
                raise EightfoldError(
                    f"An FP8 KV cache needs {missing[0]!r}, as the checkpoint has {found[0]!r}."
                )
            scales = torch.stack([self._by_head(name, kv_heads) for name in names])
            return scales + torch.tensor(means)[:, None]
        return None

    def _mla_scale(self, norm: str, names: list[str]) -> float:
        """MLA caches the latent and the rotary key under one scale, which no quantization tool calibrates.

        Some tools measure the expanded keys, and others store the rotary key's scale as V's. So this is the
        largest of the stored scales and of the bound that the latent's RMSNorm implies. FP8 is a
        floating-point format, so a scale that is too large costs little precision.
        """
        stored = (self._by_head(name, math.prod(self._files.headers[name].shape)) for name in names)
        bound = self._max_abs(norm) * math.sqrt(self._files.headers[norm].shape[0]) / FP8_MAX
        return max(bound, *(float(scale.max()) for scale in stored))

    def _max_abs(self, name: str) -> float:
        return float(self._read_scale(name).abs().max()) if name in self._files.headers else 0.0

    def _by_head(self, name: str, kv_heads: int) -> Tensor:
        shape = self._files.claim(name, FLOATS).shape
        if math.prod(shape) not in (1, kv_heads):
            raise EightfoldError(
                f"Tensor {name!r} has shape {[*shape]}, but should be one scale, or one for each KV head."
            )
        scale = self._read_scale(name).flatten().expand(kv_heads)
        if not (scale > 0).all():
            raise EightfoldError(f"Scale {name!r} is not positive. The checkpoint is damaged.")
        return scale
