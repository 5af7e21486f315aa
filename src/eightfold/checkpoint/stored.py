"""Weights from safetensors files. A module's tensors, not ignore lists, decide whether it is quantized."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eightfold.checkpoint.cache_scales import CacheScales
from eightfold.checkpoint.formats import Scheme, bitsandbytes, mxfp4
from eightfold.checkpoint.formats.scheme import Quantization
from eightfold.checkpoint.fp8_blocks import block_of, fused_expert_blocks
from eightfold.checkpoint.packed import (
    FusedExpertTensors,
    ModuleTensors,
    PackedModule,
    checked_scales,
    scale_dtypes,
)
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import AttentionModules, Role, WeightSource
from eightfold.checkpoint.tensors import FLOATS, TensorFiles
from eightfold.checkpoint.weight import LazyWeight, fp8_shard, unquantized
from eightfold.dispatch import Device
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import cdiv, grid_shape
from eightfold.kernels.gemm.weight import scales_as_float
from eightfold.parallel import ALONE, Group

_EXPONENTS = ("F8_E8M0", "U8")  # a scale of 2 ** (byte - 127)
# Codes are multiplied by each of these scales, even by those called "inv".
SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale")

# Scales for FP8 attention and FP8 KV caches. Those that the model does not use are still validated.
_ATTENTION_SCALE = re.compile(
    r"(?P<attention>.+?)\."
    r"((q|k|v|kv|prob_output)_scale|\w+\.output_scale"
    r"|(?P<of>[qkv])_proj\.(?P=of)_(scale|bias)|(?P<zero>[qkv]_zero_point))"
)
_RECOMPUTED = re.compile(r".+\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")
_ASYMMETRIC_FP8 = "Asymmetric FP8 is not supported."


class StoredWeights(WeightSource):
    def __init__(
        self,
        files: TensorFiles,
        scheme: Scheme,
        device: Device,
        dtype: torch.dtype,
        quantize_at_load: bool,
        group: Group = ALONE,
    ) -> None:
        super().__init__(scheme, device, dtype, quantize_at_load, group)
        self._files = files
        self._attention_names: set[str] = set()
        self._four_bit_biases: set[str] = set()  # their names, whether or not they are stored or declared

    def has(self, name: str, usually: bool = False) -> bool:
        return name in self._files.headers

    def integers(self, name: str, count: int) -> Tensor:
        self._files.claim(name, ("I64", "I32"), (count,))
        return self._files.read(name).to(torch.int64, copy=True)

    def cache_scales(self, modules: AttentionModules, kv_heads: int) -> Callable[[], Tensor | None]:
        self._attention_names.add(modules.attention)
        return partial(CacheScales(self._files, self._read_scale).read, modules, kv_heads)

    def finish(self, skipped: Callable[[str], bool]) -> None:
        unused = []
        for name in sorted(name for name in self._files.unclaimed if not skipped(name)):
            match = _ATTENTION_SCALE.fullmatch(name)
            if match and match["attention"] in self._attention_names:
                if match["zero"]:
                    self._require_zero(name, _ASYMMETRIC_FP8)
                else:
                    self._check_unused_scale(name)
            elif name in self._four_bit_biases:
                # Older releases of AutoGPTQ give every module a bias, of zeros if the model has none.
                self._require_zero(name, "The config gives its module no bias.")
            elif not _RECOMPUTED.fullmatch(name) and not self._belongs_to_empty_module(name):
                unused.append(name)
        if unused:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise EightfoldError(
                f"The checkpoint has tensors that the model does not use: {', '.join(map(repr, unused[:3]))}"
                f"{more}. Its config.json may describe another model, or another format."
            )

    def _belongs_to_empty_module(self, name: str) -> bool:
        """A model with no shared experts is saved with a shared expert of width 0."""
        module = name.rpartition(".")[0]
        weight = self._files.headers.get(f"{module}.weight")
        return weight is not None and 0 in weight.shape

    def _tensor(
        self, name: str, shape: tuple[int, ...], shard: Shard, dtype: torch.dtype, role: Role = "other"
    ) -> Callable[[], Tensor]:
        if role == "embedding":
            self._refuse_packed(name, "is quantized. An embedding in 4 bits is not supported.")
        self._files.claim(name, FLOATS, shape)

        def read() -> Tensor:
            values = shard.cut(self._files.read(name).view(shard.n, shard.k))
            if len(shape) <= 1:
                values = values.flatten()
            values = self._on_device(values)
            # A damaged row of the embedding fails only the requests that have its token.
            return (values if role == "embedding" else require_finite(name, values)).to(dtype)

        return read

    def _linear(self, module: str, shard: Shard) -> LazyWeight:
        name = f"{module}.weight"
        n = shard.n
        k = shard.k
        if bitsandbytes.has_tensors(self._files, name):
            return bitsandbytes.Tensors(self._files, name, n, k).lazy(shard, self.device.torch)
        if quantization := self._four_bit_quantization(module, n, k):
            return self._four_bit(ModuleTensors(self._files, module), shard, quantization)
        self._refuse_undescribed(name)
        if self._files.claim(name, (*FLOATS, "F8_E4M3"), (n, k)).dtype in FLOATS:
            return unquantized(*shard.shape, self._tensor(name, (n, k), shard, self.dtype))

        scale_name = self._find_scale(name, f"{module}.")
        scale_shape = self._files.claim(scale_name, FLOATS + _EXPONENTS).shape
        block = block_of(self.scheme, scale_name, scale_shape, n, k)
        self._check_activation_tensors(f"{module}.", k)

        def read() -> tuple[Tensor, Tensor]:
            codes = self._checked_codes(name, shard.cut(self._files.read(name)))
            grid = self._read_scale(scale_name).reshape(grid_shape(n, k, block))
            return codes, shard.scales(grid, block).to(codes.device)

        return fp8_shard(shard, block, read, self.scheme.weight_only)

    def _refuse_undescribed(self, weight: str) -> None:
        """Call it for a weight that has none of the config's 4-bit formats."""
        cause = f"the checkpoint's {self.scheme.method} quantization config does not describe it."
        if self.scheme.method is None:
            cause = (
                "the checkpoint has no quantization config for its weights. "
                "Restore quantization_config in config.json from the original checkpoint."
            )
        header = self._files.headers.get(weight)
        if header and header.dtype == "I8":
            raise EightfoldError(f"Tensor {weight!r} is I8. INT8 weights are not supported, and {cause}")
        self._refuse_packed(weight, f"holds packed codes, as a 4-bit weight does, but {cause}")

    def _refuse_packed(self, weight: str, reason: str) -> None:
        """Otherwise the error would only say that `weight` is missing, or has the wrong dtype."""
        if header := self._files.headers.get(weight):
            codes = [weight] if header.dtype == "U8" else []
        else:
            module = weight.removesuffix(".weight")
            codes = list(filter(self.has, (f"{module}.weight_packed", f"{module}.qweight")))
        if codes:
            raise EightfoldError(f"Tensor {codes[0]!r} {reason}")

    def _four_bit_quantization(self, module: str, n: int, k: int) -> Quantization | None:
        """Which of the config's 4-bit formats the module has, or None if it is not 4-bit."""
        weight = self._files.headers.get(f"{module}.weight")
        if weight and weight.dtype not in ("U8", "I8"):  # ModelOpt and W4A8 call their codes "weight"
            return None
        offered = [each for each in self.scheme.quantizations_for(n, k) if each.packing]
        fitting = [each for each in offered if self._has_scales_of(each, module, n, k)]
        if len(fitting) == 1:
            return fitting[0]
        # The config's rules settle what the tensors leave open. If none fits, the error will name a tensor.
        by_rule = self.scheme.quantization_of(module, n, k)
        if by_rule and by_rule in (fitting or offered) and self._has_any_tensor_of(by_rule, module):
            return by_rule
        return fitting[0] if fitting else None

    def _has_any_tensor_of(self, quantization: Quantization, module: str) -> bool:
        packing = quantization.packing
        assert packing is not None
        return any(self.has(f"{module}.{suffix}") for suffix in (packing.codes.name, packing.scales))

    def _has_scales_of(self, quantization: Quantization, module: str, n: int, k: int) -> bool:
        format, packing, _ = quantization
        assert packing is not None
        header = self._files.headers.get(f"{module}.{packing.scales}")
        shape = packing.scale_shape(n, cdiv(k, format.group))
        return header is not None and header.dtype in scale_dtypes(format) and header.shape == shape

    def _four_bit(self, tensors: ModuleTensors, shard: Shard, quantization: Quantization) -> LazyWeight:
        format, packing, reordered = quantization
        assert packing is not None
        if packing.zero_points is None and tensors.has("weight_zero_point"):
            cause = "4-bit floats have none."
            if format.is_integer:
                cause = (
                    "the quantization config's symmetric is true or missing. "
                    "Set it to false if the weights are asymmetric."
                )
            raise EightfoldError(
                f"Tensor {tensors.name('weight_zero_point')!r} holds zero points, but {cause}"
            )
        size = shard.n, shard.k
        packed = PackedModule(tensors, size, packing, format, reordered, self.device.torch)
        self._four_bit_biases.add(tensors.name("bias"))
        for suffix in filter(tensors.has, ("input_scale", "input_global_scale")):
            self._check_unused_scale(tensors.name(suffix))  # activations stay unquantized
        return packed.lazy(shard)

    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        return self.has(f"{name}.gate_up_proj") or mxfp4.has_experts(self._files, f"{name}.gate_up_proj")

    def _fused_four_bit_quantization(
        self, name: str, n: int, k: int, input_major: bool
    ) -> Quantization | None:
        """Only ModelOpt packs fused experts under the projection's own name."""
        codes = self._files.headers.get(name)
        if self.scheme.method != "modelopt" or codes is None or codes.dtype != "U8":
            return None
        for quantization in self.scheme.quantizations_for(n, k):
            if packing := quantization.packing:
                oriented = packing._replace(codes=packing.codes._replace(input_major=input_major))
                return quantization._replace(packing=oriented)
        return None

    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        n = shard.n
        k = shard.k
        if mxfp4.has_experts(self._files, name):
            return mxfp4.Expert(self._files, name, count, index, (n, k), self.device.torch).lazy(shard)
        if quantization := self._fused_four_bit_quantization(name, n, k, input_major):
            return self._four_bit(FusedExpertTensors(self._files, name, count, index), shard, quantization)
        self._refuse_undescribed(name)
        shape = (count, k, n) if input_major else (count, n, k)

        def transposed(matrix: Tensor) -> Tensor:
            return matrix.T if input_major else matrix

        def stored() -> Tensor:
            """The shard in its stored orientation. It is transposed on the device, which is much faster."""
            return transposed(shard.cut(transposed(self._files.read(name)[index])))

        def read_floats() -> Tensor:
            values = transposed(require_finite(name, self._on_device(stored())))
            return values.to(self.dtype).contiguous()

        if self._files.claim(name, (*FLOATS, "F8_E4M3"), shape).dtype in FLOATS:
            return unquantized(*shard.shape, read_floats)

        scale_name = self._find_scale(name, f"{name}_")
        scale_shape = self._files.claim(scale_name, FLOATS).shape
        block = fused_expert_blocks(self.scheme, name, count, n, k, input_major).get(scale_shape)
        if block is None:
            raise EightfoldError(
                f"Tensor {scale_name!r} has shape {[*scale_shape]}, which does not fit {[*shape]}."
            )
        self._check_activation_tensors(f"{name}_", count)

        def read() -> tuple[Tensor, Tensor]:
            rows, columns = grid_shape(n, k, block)
            sizes = (columns, rows) if input_major else (rows, columns)
            grids = self._read_scale(scale_name).view(-1, *sizes).expand(count, -1, -1)
            grid = transposed(grids[index])
            codes = self._checked_codes(name, stored())
            return transposed(codes).contiguous(), shard.scales(grid, block).to(codes.device)

        return fp8_shard(shard, block, read, self.scheme.weight_only)

    def _on_device(self, stored: Tensor) -> Tensor:
        # Always a copy: a view of the mapped file would change, or fault, if the file were overwritten.
        return stored.to(self.device.torch, copy=True, memory_format=torch.contiguous_format)

    def _find_scale(self, name: str, stem: str) -> str:
        for suffix in SCALE_NAMES:
            if self.has(stem + suffix):
                return stem + suffix
        raise EightfoldError(f"{name!r} is FP8, but its scale {stem + self.scheme.scale_name!r} is missing.")

    def _checked_codes(self, name: str, codes: Tensor) -> Tensor:
        codes = self._on_device(codes)
        # Kernels that decode by hand would read the NaN codes as 480, and hide the damage.
        if (codes.view(torch.uint8) | 0x80).max() == 0xFF:
            raise EightfoldError(f"Tensor {name!r} holds NaN. The checkpoint is damaged.")
        return codes

    def _check_activation_tensors(self, stem: str, channels: int) -> None:
        """Activations are scaled at run time, so static scales are unused. A damaged one still raises."""
        name = f"{stem}activation_scale"  # Transformers' name for it
        if not self.has(name):
            name = f"{stem}input_scale"
        if self.scheme.static_inputs or self.has(name):
            shape = self._files.claim(name, FLOATS).shape
            if math.prod(shape) not in (1, channels):
                raise EightfoldError(f"Tensor {name!r} has shape {[*shape]}, but should be a single scale.")
            self._read_scale(name)
        for name in (f"{stem}weight_zero_point", f"{stem}input_zero_point"):
            if self.has(name):
                self._require_zero(name, _ASYMMETRIC_FP8)

    def _check_unused_scale(self, name: str) -> None:
        """A damaged scale raises, even though the model has no use for it."""
        self._files.claim(name, FLOATS)
        self._read_scale(name)

    def _require_zero(self, name: str, reason: str) -> None:
        self._files.unclaimed.discard(name)
        if self._files.read(name).float().any():
            raise EightfoldError(f"Tensor {name!r} is not zero. {reason}")

    def _read_scale(self, name: str) -> Tensor:
        return scales_as_float(checked_scales(name, self._files.read(name), torch.device("cpu")))


class StoredLayout(StoredWeights):
    """A checkpoint's sizes and formats, for a model that is planned but never loaded.

    It reads only the headers, and skips the checks that read scales. bitsandbytes' block size and table
    are in no header, so those few bytes are read. So are GPTQ's group index and a draft's map of tokens.
    """

    def _require_zero(self, name: str, reason: str) -> None:
        self._files.unclaimed.discard(name)

    def _read_scale(self, name: str) -> Tensor:
        return torch.ones(self._files.headers[name].shape)


def require_finite(name: str, values: Tensor) -> Tensor:
    # The extremes show NaN and infinity alike, and need no temporary memory.
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        raise EightfoldError(f"Tensor {name!r} is not finite. The checkpoint is damaged.")
    return values
