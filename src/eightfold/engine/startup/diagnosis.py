"""What `eightfold doctor` reports: the machine, and what would become of a model on it."""

import os
import platform
import subprocess
from collections.abc import Iterator
from copy import copy
from importlib import metadata
from typing import Any, NamedTuple

import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Device, Plan
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.hardware.versions import library_versions
from eightfold.dispatch.libraries import describe_version
from eightfold.dispatch.store import cache_folder
from eightfold.engine.distributed.launch import local_devices
from eightfold.engine.runner.limits import resolve_limits
from eightfold.engine.startup.model_spec import preview_ranks, read_spec
from eightfold.engine.startup.preflight import Fit, estimate_fit, new_budget
from eightfold.engine.startup.start import new_plan, settle_plan, with_lora
from eightfold.errors import EightfoldError, one_line
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.vendors.kernels import LIBRARIES
from eightfold.models.decoder import Decoder

_PACKAGES = (
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface-hub",
    "numpy",
    "cuda-bindings",
)
# By name, never by prefix: the environment also holds tokens and keys.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
    "TRITON_OVERRIDE_ARCH",
    "EIGHTFOLD_TRIAL_TIMEOUT",
    "NCCL_P2P_DISABLE",
    "NCCL_SOCKET_IFNAME",
)


def environment() -> dict[str, Any]:
    gpus = []
    gpu_error = None
    try:
        count = torch.cuda.device_count()  # the driver's count, which includes GPUs that will not start
        if count:
            torch.cuda.init()
            gpus = [find_device(f"cuda:{index}") for index in range(count)]
    except (RuntimeError, AssertionError, EightfoldError) as error:
        gpu_error = one_line(error)
    packages = {name: wheel.version for name in _PACKAGES for wheel in metadata.distributions(name=name)}
    packages |= {name: describe_version(package) for name, package in LIBRARIES.items()}
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "versions": dict(library_versions("amd" if torch.version.hip else "nvidia")) | packages,
        "gpus": [describe_device(gpu) | {"peers": list(_peers(gpu, gpus))} for gpu in gpus],
        "gpu_error": gpu_error,
        "topology": _topology() if len(gpus) > 1 else None,
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "cache": str(cache_folder()),
    }


def describe_device(device: Device) -> dict[str, Any]:
    return {
        name: getattr(device, name)
        for name in ("index", "name", "arch", "sm_count", "shared_memory", "memory")
    }


def _peers(gpu: Device, gpus: list[Device]) -> Iterator[int | None]:
    """The GPUs whose memory it can reach directly."""
    for other in gpus:
        if other is not gpu and torch.cuda.can_device_access_peer(gpu.torch, other.torch):
            yield other.index


def _topology() -> str | None:
    command = ["rocm-smi", "--showtopo"] if torch.version.hip else ["nvidia-smi", "topo", "-m"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


class RankReport(NamedTuple):
    """What one rank's share of a model would run, and whether it fits."""

    shapes: list[str]  # of its weights and heads
    plan: Plan
    fit: Fit
    speculation: str | None  # a line that describes it, if it is on


def examine(options: EngineOptions, device: Device) -> list[RankReport]:
    """Reads no weights. On a GPU that is here the trials are real, and the engine will reuse them."""
    plan = new_plan(options, device, tuned=options.nnodes == 1)
    spec = read_spec(options, device)
    limits = resolve_limits(options, spec.config, device, spec.draft_lengths)
    size = options.tensor_parallel_size
    budget = new_budget(options, device)
    models = [with_lora(model, options) for model in preview_ranks(spec, options, range(size))]
    plans = [copy(plan) for _ in models]  # they share their verdicts
    planned = budget.shrink_steps(max(models, key=lambda model: model.size), limits)
    for rank_plan, model in zip(plans, models, strict=True):
        settle_plan(rank_plan, model, planned)
    budget.count_free()

    def fit(model: Decoder) -> Fit:
        estimate = estimate_fit(model, spec, options, limits, budget)
        try:
            if not device.absent:
                local_devices(options, device)  # raises if there are too few GPUs
        except EightfoldError as error:
            return estimate._replace(fits=False, problem=str(error))
        return estimate

    # Ranks with equal weights fit alike, so each size is estimated once.
    one_of_each_size = {model.size: model for model in models}
    fits = {weight_bytes: fit(model) for weight_bytes, model in one_of_each_size.items()}
    return [
        RankReport(_shapes(rank_plan), rank_plan, fits[model.size], spec.describe_speculation())
        for rank_plan, model in zip(plans, models, strict=True)
    ]


def _shapes(plan: Plan) -> list[str]:
    problems = (binding.problem for binding in plan)
    shapes = (
        problem.describe() for problem in problems if isinstance(problem, LinearProblem | AttentionProblem)
    )
    return list(dict.fromkeys(shapes))
