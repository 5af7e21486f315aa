"""The kernels of DeepGEMM and FlashInfer, and which problems they take."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from eightfold.dispatch import Device, Kernel, build_from
from eightfold.dispatch.libraries import location
from eightfold.kernels.common.fp8 import GROUP
from eightfold.kernels.gemm.objections import w8a8_objections
from eightfold.kernels.vendors.row_counts import RowCount, dense_row_counts, grouped_row_counts

if TYPE_CHECKING:
    from eightfold.kernels.attention.op import AttentionProblem
    from eightfold.kernels.gemm.op import LinearProblem

LIBRARIES = {"deepgemm": "deep_gemm", "flashinfer": "flashinfer"}  # kernel name -> package
_FLASHINFER_GENERATIONS = (9, 10, 12)
_XQA_MAX_QUERIES_PER_KV = 16


def _gemm_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if objections := w8a8_objections(problem, device):
        return objections
    if problem.block != (GROUP, GROUP) or problem.scale_dtype != torch.float32:
        objections.append(f"needs a float32 scale for each {GROUP}x{GROUP} block")
    if problem.n % 64 or problem.k % GROUP:
        objections.append(f"needs a weight of whole 64x{GROUP} pieces")
    if problem.bias or problem.dtype != torch.bfloat16:
        objections.append("writes bfloat16 results with no bias only")
    return objections


def _deepgemm_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if device.capability >= 100:
        return ["on Blackwell it would need the scales rounded to powers of two"]
    if device.capability != 90:
        return ["for sm_90 only"]
    return _gemm_objections(problem, device)


def _flashinfer_gemm_objections(problem: "LinearProblem", device: Device) -> list[str]:
    if device.capability // 10 not in _FLASHINFER_GENERATIONS:
        return ["for Hopper and Blackwell only"]
    objections = _gemm_objections(problem, device)
    if not objections and device.capability >= 100 and problem.n % GROUP:
        return [f"on Blackwell it needs a weight of whole {GROUP}x{GROUP} blocks"]
    return objections


def _attention_objections(problem: "AttentionProblem", device: Device) -> list[str]:
    if device.capability // 10 not in _FLASHINFER_GENERATIONS:
        return ["for Hopper and Blackwell only"]
    objections = []
    if not problem.decode_only:
        objections.append("its prefill plans each step on the host, which a CUDA graph cannot replay")
    if problem.chunk or problem.window or problem.sinks:
        objections.append("for full attention without sinks only")
    if problem.dtype.itemsize != 2:
        objections.append("for 16-bit activations only")
    if problem.head_size not in (64, 128, 256):
        objections.append("for heads of 64, 128 or 256 only")
    if problem.heads > _XQA_MAX_QUERIES_PER_KV * problem.kv_heads:
        objections.append(f"at most {_XQA_MAX_QUERIES_PER_KV} heads may share a KV head")
    return objections


def _kernel(
    name: str,
    builder: str,
    own_objections: Callable[[Any, Device], list[str]],
    row_counts: Callable[[Any, Device], list[RowCount]] | None = None,
) -> Kernel:
    """Only the GEMMs have `row_counts`, and they all take FP8."""
    library = LIBRARIES[name]

    def objections(problem: Any, device: Device) -> list[str]:
        if not location(library):
            return [f"{library} is not installed"]
        if device.absent or device.host_arch:
            return ["compiles only for a GPU that is here, on its own code path"]
        return own_objections(problem, device)

    build = build_from(f"eightfold.kernels.vendors.{name}", builder)
    return Kernel(
        name, objections, build, takes_fp8=bool(row_counts), library=library, served_tilings=row_counts
    )


DEEPGEMM_LINEAR = _kernel("deepgemm", "build_linear", _deepgemm_objections, dense_row_counts)
DEEPGEMM_GROUPED = _kernel("deepgemm", "build_grouped", _deepgemm_objections, grouped_row_counts)
FLASHINFER_LINEAR = _kernel("flashinfer", "build_linear", _flashinfer_gemm_objections, dense_row_counts)
FLASHINFER_ATTENTION = _kernel("flashinfer", "build_attention", _attention_objections)
