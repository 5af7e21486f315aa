"""Writers of the packed 4-bit formats, for tiny models. They use none of the engine's code.

Each has a `config`, and `encode(name, weight)`, which gives the module's tensors and the decoded weight.
"""

import zlib
from dataclasses import dataclass

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(values, order=range(8)):
    """Packs the last axis into int32. Nibble i of a word holds its value `order[i]`."""
    eights = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * nibble for nibble, source in enumerate(order)).int()


def compressed_config(file_format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "format": file_format, "config_groups": {"group_0": group}}


@dataclass
class Int4:
    tool: str  # "compressed-tensors", "w4a8", "awq", "gptq" or "gptq_v2"
    group: int = 64  # -1 for whole rows
    symmetric: bool = False
    shuffled_by: str | None = None  # activation order: "input" as tools write it, or one for each "module"
    side_file, kv_scales = False, ()

    @property
    def config(self):
        if self.tool == "awq":
            return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "GEMM"}
        if self.tool == "w4a8":
            config = compressed_config("int-quantized", type="int", strategy="group", group_size=self.group)
            config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "type": "int"}
            return config
        if self.tool == "compressed-tensors":
            size = (
                {"strategy": "group", "group_size": self.group} if self.group > 0 else {"strategy": "channel"}
            )
            order = "group" if self.shuffled_by else None
            return compressed_config(
                "pack-quantized", type="int", symmetric=self.symmetric, actorder=order, **size
            )
        settings = {"group_size": self.group, "sym": self.symmetric, "desc_act": bool(self.shuffled_by)}
        return {"quant_method": "gptq", "bits": 4, "checkpoint_format": self.tool, **settings}

    def group_index(self, module, k):
        index = torch.arange(k) // (self.group if self.group > 0 else k)
        if not self.shuffled_by:
            return index
        is_shared = self.shuffled_by == "input" and not module.endswith(("o_proj", "down_proj"))
        seed = zlib.crc32((module.rpartition(".")[0] if is_shared else module).encode())
        return index[torch.randperm(k, generator=torch.Generator().manual_seed(seed))]

    def encode(self, name, weight):
        module = name.removesuffix(".weight")
        index = self.group_index(module, weight.shape[1])
        largest = torch.stack([weight[:, index == group].abs().amax(1) for group in index.unique()], dim=1)
        scales = (largest / 7).to(torch.bfloat16 if self.tool == "compressed-tensors" else torch.float16)
        # Every zero point occurs, so that 0, which GPTQ stores by borrowing, does too.
        zeros = torch.arange(scales.numel()).view_as(scales) * 7 % 16
        if self.symmetric:
            zeros = torch.full_like(zeros, 8)
        codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, 15)
        decoded = (codes - zeros[:, index]) * scales[:, index].float()

        if self.tool == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
        elif self.tool == "w4a8":
            parts = {"weight": (codes - 8).char(), "weight_scale": scales}
        elif self.tool == "compressed-tensors":
            parts = {"weight_packed": words(codes), "weight_scale": scales}
            parts["weight_shape"] = torch.tensor(weight.shape)
            if not self.symmetric:
                parts["weight_zero_point"] = words(zeros.T).T
            if self.shuffled_by:
                parts["weight_g_idx"] = index.int()
        else:
            stored_zeros = words(zeros.T) - (0x11111111 if self.tool == "gptq" else 0)
            parts = {
                "qweight": words(codes).T,
                "qzeros": stored_zeros,
                "scales": scales.T,
                "g_idx": index.int(),
            }
        return {f"{module}.{key}": part.contiguous() for key, part in parts.items()}, decoded


def encode_fp4(weight, scales):
    """(bytes with the low nibble first, decoded values), given each group's float32 scale."""
    each = scales.repeat_interleave(weight.shape[1] // scales.shape[1], dim=1)
    codes = ((weight / each)[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes] * each


def encode_mxfp4(weight):
    """(bytes, exponents, decoded values)."""
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    packed, decoded = encode_fp4(weight, 2**exponents)
    return packed, (exponents + 127).byte(), decoded


@dataclass
class Fp4:
    tool: str  # "modelopt" or "compressed-tensors" for NVFP4, and "modelopt-mxfp4" or "mxfp4" for MXFP4
    side_file, kv_scales = False, ()

    @property
    def config(self):
        if self.tool == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        if self.tool == "modelopt-mxfp4":
            return {"quant_method": "modelopt", "quant_algo": "MXFP4", "group_size": 32}
        if self.tool == "mxfp4":
            return compressed_config("mxfp4-pack-quantized", type="float", strategy="group", group_size=32)
        return compressed_config("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)

    def encode(self, name, weight):
        if self.tool.endswith("mxfp4"):
            packed, exponents, decoded = encode_mxfp4(weight)
            codes = f"{name}_packed" if self.tool == "mxfp4" else name
            return {codes: packed, f"{name}_scale": exponents}, decoded
        whole = weight.abs().max() / (6 * 448)
        scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / whole).clamp(max=448)
        scales = scales.to(torch.float8_e4m3fn)
        packed, decoded = encode_fp4(weight, scales.float() * whole)
        if self.tool == "modelopt":
            return {name: packed, f"{name}_scale": scales, f"{name}_scale_2": whole}, decoded
        return {
            f"{name}_packed": packed,
            f"{name}_scale": scales,
            f"{name}_global_scale": 1 / whole[None],
        }, decoded


PACKED = {
    "w4a16": Int4("compressed-tensors", 32, symmetric=True),
    "w4a16-zero-points": Int4("compressed-tensors"),
    "w4a16-channel": Int4("compressed-tensors", -1, symmetric=True),
    "w4a16-act-order": Int4("compressed-tensors", symmetric=True, shuffled_by="input"),
    "w4a8": Int4("w4a8", symmetric=True),
    "awq": Int4("awq"),
    "gptq": Int4("gptq", 128),
    "gptq-symmetric": Int4("gptq", symmetric=True),
    "gptq-v2-act-order": Int4("gptq_v2", 32, shuffled_by="input"),
    "gptq-own-orders": Int4("gptq", shuffled_by="module"),
    "modelopt-nvfp4": Fp4("modelopt"),
    "modelopt-mxfp4": Fp4("modelopt-mxfp4"),
    "nvfp4": Fp4("compressed-tensors"),
    "mxfp4": Fp4("mxfp4"),
}
