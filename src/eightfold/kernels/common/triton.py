"""Triton helpers that several kernels share: launching, FP8 conversion, stores, and synchronization."""

from collections import defaultdict
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.common import fp8

GROUP = tl.constexpr(fp8.GROUP)
FP8_MAX = tl.constexpr(fp8.FP8_MAX)
SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)


def _decode_ptx(kind: str, shift: int, mask: int, factor: int) -> tl.constexpr:
    """PTX that converts four e4m3 codes to two pairs of 16-bit floats, in eight instructions.

    `prmt` widens each byte with copies of its sign. A shift and a mask then put sign, exponent and
    mantissa in the wider type's places, and a multiplication makes up the difference in exponent bias.
    """
    pairs = "".join(
        f"prmt.b32 v, $2, 0, {selector:#x}; shl.b32 v, v, {shift}; and.b32 v, v, {mask * 0x10001:#x};"
        f"fma.rn.{kind}x2 ${output}, v, factor, zero;"
        for output, selector in enumerate((0x9180, 0xB3A2))
    )
    constants = f"mov.b32 factor, {factor * 0x10001:#x}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 v, factor, zero; {constants} {pairs} }}")


_TO_FP16 = _decode_ptx("f16", shift=7, mask=0xBF80, factor=0x5C00)  # times 2^8
_TO_BF16 = _decode_ptx("bf16", shift=4, mask=0x87F0, factor=0x7B80)  # times 2^120


def overlapping(device: Device) -> dict[str, object]:
    """The launch options of a kernel that calls `pdl_wait`."""
    if device.overlaps_launches:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False, **device.triton_options}


def for_any_tensor_size(kernel: triton.KernelInterface) -> triton.KernelInterface:
    """Goes above `@triton.jit` on every kernel that is launched.

    Triton's AMD backend compiles one binary for a tensor whose storage is under 2 GiB, and another for a
    larger one. A trial's tensors are small, while a KV cache or a layer's experts may not be. With this, the
    kernel always gets the binary for large tensors, so the binary that serves is the one that was tried.

    `do_not_specialize` would also drop a pointer's alignment, and `AMDGCN_USE_BUFFER_OPS=0` would change
    every kernel in the process. This changes only the kernel's own backend object, and only on AMD.
    """
    if not isinstance(kernel, triton.JITFunction):  # the interpreter compiles nothing
        return kernel

    def create_binder() -> object:
        from triton.backends.compiler import BaseBackend

        device_cache = kernel.create_binder()
        for part in device_cache:
            if isinstance(part, BaseBackend) and part.target.backend == "hip":
                # The base class specializes a tensor on its alignment alone.
                part.get_tensor_specialization = BaseBackend.get_tensor_specialization
        return device_cache

    kernel.device_caches = defaultdict(create_binder)
    return kernel


def castable(tensor: Tensor, device: Device, *, writing: bool) -> Tensor:
    """Views e4m3 as bytes, which kernels convert in software, where Triton's cast is missing or wrong.

    The interpreter's cast is wrong in both directions. On sm_89 the cast to e4m3 rounds twice, via float16.
    """
    rounds_twice = writing and device.capability == 89
    has_cast = device.fp8 == "e4m3" and device.is_gpu and not rounds_twice
    if tensor.dtype == fp8.FP8 and not has_cast:
        return tensor.view(torch.uint8)
    return tensor


def cache_arguments(cache: KVCache, device: Device, *, writing: bool) -> tuple[Tensor | None, ...]:
    """A kernel's `Keys`, `Values` and `Scales` arguments."""
    keys = castable(cache.keys, device, writing=writing)
    values = castable(cache.values, device, writing=writing)
    return keys, values, cache.scales


class RowOutput(NamedTuple):
    """Output tensors for `store_row`. The op returns `result`; the kernel takes `values` and `scale`."""

    result: Tensor | fp8.Quantized
    values: Tensor
    scale: Tensor | None

    @staticmethod
    def like(x: Tensor, width: int, quantized: bool, device: Device) -> "RowOutput":
        rows = x.shape[0]
        if not quantized:
            out = x.new_empty(rows, width)
            return RowOutput(out, out, None)
        codes = x.new_empty(rows, width, dtype=fp8.FP8)
        scale = x.new_empty(rows, fp8.cdiv(width, fp8.GROUP), dtype=torch.float32)
        return RowOutput(fp8.Quantized(codes, scale), castable(codes, device, writing=True), scale)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """e4m3 bytes to `dtype`, exactly, on any GPU. The two NaN codes are not recognized."""
    if PTX and dtype == tl.float16:
        values = tl.inline_asm_elementwise(_TO_FP16, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)
    elif PTX and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
    else:
        wide = codes.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = (half.to(tl.float32) * 256.0).to(dtype)
    return values


@triton.jit
def as_fnuz(codes: tl.tensor) -> tl.tensor:
    """e4m3fn bytes to the fnuz bytes of exactly half their value, which is what gfx942 multiplies.

    The exponent bias differs by one, so the bits stay the same, with two exceptions: e4m3fn's minus zero is
    fnuz's NaN, and e4m3fn's NaN is a number in fnuz.
    """
    return tl.where((codes & 0x7F) == 0x7F, 0x80, tl.where(codes == 0x80, 0, codes)).to(tl.uint8)


@triton.jit
def encode(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to e4m3, saturating and rounding to nearest even; in software if `dtype` is uint8."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(values), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # One unit in the last place of 2^14 is the subnormal step, so this sum does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        codes = (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    else:
        codes = tl.clamp(values, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL).to(dtype)
    return codes


@triton.jit
def quantize_groups(values: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Quantizes `values` [groups, 128]. Returns the codes, and a scale for each group."""
    values = values.to(tl.float32)
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), axis=1), FP8_MAX), SMALLEST_SCALE)
    if dtype == tl.uint8:  # this includes the interpreter, whose fma rounds twice
        quotients = tl.div_rn(values, scale[:, None])
    else:
        # Multiplying by the reciprocal and correcting once gives the correctly rounded quotient (Markstein)
        # in a third of the instructions. The negations are placed so that minus zero keeps its sign.
        inverse = tl.div_rn(1.0, scale)[:, None]
        near = values * inverse
        excess = tl.fma(near, tl.minimum(scale, 3e38)[:, None], values * -1.0)
        quotients = tl.fma(excess, inverse * -1.0, near)
    return encode(quotients, dtype), scale


@triton.jit
def store_cached(Target: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Stores keys or values in the KV cache. `scale` is None for a cache in the model's dtype."""
    if scale is not None:
        values = encode(values.to(tl.float32) / scale, Target.dtype.element_ty)
    tl.store(Target, values, mask=mask)


@triton.jit
def store_row(
    Out: tl.tensor, Scale: tl.tensor, row: tl.tensor, group: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Stores `values` [groups, 128] in one row of `Out`, quantized unless `Scale` is None.

    `group` holds each group's index in the row. Values past WIDTH must be zero.
    """
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if Scale is not None:
        GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        values, scale = quantize_groups(values, Out.dtype.element_ty)
        tl.store(Scale + row * GROUPS + group, scale, mask=group < GROUPS)
    tl.store(Out + row * WIDTH + column, values, mask=column < WIDTH)


@triton.jit
def arrived_last(Counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True in the last of `expected` programs to get here, which may then read what the others stored."""
    tl.debug_barrier()  # one thread does the atomic add, so all threads must have stored first
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == expected - 1
    tl.store(Counter, 0, mask=last)
    return last


@triton.jit
def pdl_wait(OVERLAP: tl.constexpr) -> None:
    """Programmatic dependent launch: lets the next kernel start, and waits for the previous one to finish.

    Every program must call this. Until then it may only read what was written before the step's embedding:
    the weights, data copied from the host, and the results of `prepare_step`.
    """
    if OVERLAP:
        # Inline PTX, because some Triton versions lack these intrinsics and cannot parse a call to them.
        PTX: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0"
        tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, is_pure=False, pack=1)
