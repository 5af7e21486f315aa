"""PEFT LoRA adapters. The tensor names say which modules are adapted, as `target_modules` may be a regex."""

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.adapter_config import CONFIG, AdapterConfig
from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.source import MULTIMODAL_PREFIX, NESTED_PREFIX
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.errors import EightfoldError

_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
_UNSUPPORTED = {
    r"lora_magnitude_vector": "DoRA",
    r"\.experts\.": "LoRA on routed experts",
    r"\.(gate|router|shared_expert_gate)\.": "LoRA on a router",
    r"embed_tokens|lm_head": "Adapting the embedding or the head",
}


class Factors(NamedTuple):
    a: Tensor  # [LoRA rank, K]
    b: Tensor  # [N, LoRA rank], already multiplied by the module's scale


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes  # a hash of everything that affects the adapter's output
    modules: dict[str, Factors]


class Targets(NamedTuple):
    """The model's modules and limits, which an adapter must fit."""

    shapes: Mapping[str, tuple[int, int]]  # each module's N and K, by `plain_name`
    max_lora_rank: int
    dtype: torch.dtype
    skipped: Callable[[str], bool]  # true for tensors that text inference does not use, such as vision's


def plain_name(module: str) -> str:
    # Without the prefix, an adapter fits both a multimodal model and its language model alone.
    if module.startswith(NESTED_PREFIX):
        return "model." + module.removeprefix(NESTED_PREFIX)
    return module.removeprefix(MULTIMODAL_PREFIX)


class AdapterFiles(ModelFiles):
    def __init__(self, path: str) -> None:
        if Path(path).name in (CONFIG, _WEIGHTS):
            raise EightfoldError(f"{path!r} is a file. Give the folder that holds it.")
        super().__init__(path)

    def _download(self, patterns: list[str]) -> Path:
        return super()._download([CONFIG, _WEIGHTS])

    def stamp(self) -> tuple[int, ...] | None:
        """A value that changes whenever the files are rewritten. None if they do not exist."""
        with suppress(OSError):
            stamp: list[int] = []
            for name in (CONFIG, _WEIGHTS):
                stat = (self.folder / name).stat()
                stamp += [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            return tuple(stamp)
        return None


class AdapterConfigFiles(ModelFiles):
    """Of an adapter on the hub, only the config is downloaded."""

    def _download(self, patterns: list[str]) -> Path:
        return super()._download([CONFIG])


def read_adapter_config(files: ModelFiles) -> AdapterConfig:
    values = files.json(CONFIG)
    if values is None:
        raise EightfoldError(f"{files.name!r} has no {CONFIG}, so it is not a PEFT adapter.")
    return AdapterConfig(values)


def read_adapter(files: AdapterFiles, targets: Targets, pinned: bool) -> Adapter:
    config = read_adapter_config(files)
    if not (files.folder / _WEIGHTS).exists():
        raise EightfoldError(
            f"{files.name!r} has no {_WEIGHTS}. Pickled weights (.bin) are not read; save it as safetensors."
        )
    tensors = TensorFiles([files.folder / _WEIGHTS])
    digest = hashlib.sha256()
    modules = {}
    for name, stem in sorted(_adapted_modules(tensors, targets).items()):
        factors = _read_factors(tensors, stem, targets.shapes[name], config, targets)
        digest.update(f"{name} {len(factors.a)};".encode())
        for factor in factors:
            digest.update(factor.view(torch.uint8).numpy().data)
        if pinned:
            factors = Factors(factors.a.pin_memory(), factors.b.pin_memory())
        modules[name] = factors
    return Adapter(digest.digest(), modules)


def _adapted_modules(tensors: TensorFiles, targets: Targets) -> dict[str, str]:
    """Maps each adapted module's name in the model to its name in the file. Raises on any unused tensor."""
    stems: dict[str, str] = {}
    for name in tensors.headers:
        if targets.skipped(name.removeprefix(_PEFT_PREFIX)):
            continue
        match = _FACTOR.fullmatch(name)
        stem = match["module"] if match else ""
        module = plain_name(stem.removeprefix(_PEFT_PREFIX))
        if module in targets.shapes:
            stems.setdefault(module, stem)
            if stems[module] == stem:  # otherwise the file has the same module under two names
                continue
        for pattern, feature in _UNSUPPORTED.items():
            if re.search(pattern, name):
                raise EightfoldError(
                    f"{feature} (tensor {name!r}) is not supported. Merge the adapter into its model."
                )
        raise EightfoldError(
            f"Tensor {name!r} is not the lora_A or lora_B of a projection in this model. "
            "The adapter may be for another model."
        )
    if not stems:
        raise EightfoldError(f"{_WEIGHTS} has no tensors for the language model.")
    return stems


def _read_factors(
    tensors: TensorFiles, stem: str, shape: tuple[int, int], config: AdapterConfig, targets: Targets
) -> Factors:
    module = stem.removeprefix(_PEFT_PREFIX)
    n, k = shape
    rank = config.rank(module)
    names = [f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"]
    for name, expected in zip(names, [(rank, k), (n, rank)], strict=True):
        header = tensors.headers.get(name)
        if header is None:
            raise EightfoldError(f"Tensor {name!r} is missing.")
        if header.dtype not in ("BF16", "F16", "F32"):
            raise EightfoldError(f"Tensor {name!r} is {header.dtype}; supported are BF16, F16, F32.")
        if header.shape != expected or not rank:
            raise EightfoldError(
                f"Tensor {name!r} has shape {[*header.shape]}, but this model and a rank of {rank} imply "
                f"{[*expected]}. The adapter may be for another model."
            )
    if rank > targets.max_lora_rank:
        raise EightfoldError(
            f"{module} has rank {rank}, and max_lora_rank is {targets.max_lora_rank}. Raise --max-lora-rank."
        )
    a, b = map(tensors.read, names)
    # Always copies: a view of the mapped file would change if the file were overwritten.
    a = a.to(targets.dtype, copy=True)
    b = (b.float() * config.scale(module)).to(targets.dtype)
    factors = Factors(a, b)
    # Kernels mask other requests' rows by multiplying by zero, so a NaN here would spread to those rows.
    for name, factor in zip(names, factors, strict=True):
        if not factor.isfinite().all():
            raise EightfoldError(f"Tensor {name!r} is not finite in {targets.dtype}. It may be damaged.")
    return factors
