"""PEFT LoRA adapters. Their tensors say which modules they adapt, as `target_modules` may be a regex."""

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
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.errors import EightfoldError

_WEIGHTS = "adapter_model.safetensors"
_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
# With or without it, an adapter fits both the multimodal model and its language model alone.
_LANGUAGE_MODEL = re.compile(r"^language_model\.")
_LACKING = {
    r"lora_magnitude_vector": "DoRA",
    r"\.experts\.": "LoRA on routed experts",
    r"\.(gate|router)\.": "LoRA on a router",
    r"embed_tokens|lm_head": "Adapting the embedding or the head",
}


class Factors(NamedTuple):
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank], times the module's scale


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes  # of all that decides its results
    modules: dict[str, Factors]


class Targets(NamedTuple):
    """What an adapter must fit."""

    shapes: Mapping[str, tuple[int, int]]  # each module's N and K, by `plain_name`
    most_rank: int
    dtype: torch.dtype
    skipped: Callable[[str], bool]  # tensors that text never meets


def plain_name(module: str) -> str:
    return _LANGUAGE_MODEL.sub("", module)


class AdapterFiles(ModelFiles):
    def __init__(self, path: str) -> None:
        if Path(path).name in (CONFIG, _WEIGHTS):
            raise EightfoldError(f"{path!r} is a file. Give the folder that holds it.")
        super().__init__(path)

    def _download(self, patterns: list[str]) -> Path:
        return super()._download([CONFIG, _WEIGHTS])

    def stamp(self) -> tuple[int, ...] | None:
        """It changes when the files are written again. None if they are not there."""
        with suppress(OSError):
            found = [(self.folder / name).stat() for name in (CONFIG, _WEIGHTS)]
            return tuple(n for s in found for n in (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
        return None


def read_adapter(files: AdapterFiles, targets: Targets, pinned: bool) -> Adapter:
    if (values := files.json(CONFIG)) is None:
        raise EightfoldError(f"{files.name!r} has no {CONFIG}, so it is not a PEFT adapter.")
    config = AdapterConfig(values)
    if not (files.folder / _WEIGHTS).exists():
        raise EightfoldError(
            f"{files.name!r} has no {_WEIGHTS}. Pickled weights (.bin) are not read; save it as safetensors."
        )
    tensors = TensorFiles([files.folder / _WEIGHTS])
    digest, modules = hashlib.sha256(), {}
    for name, stem in sorted(_adapted_modules(tensors, targets).items()):
        factors = _read_factors(tensors, stem, targets.shapes[name], config, targets)
        digest.update(f"{name} {len(factors.a)};".encode())
        for factor in factors:
            digest.update(factor.view(torch.uint8).numpy().data)
        modules[name] = Factors(*(factor.pin_memory() for factor in factors)) if pinned else factors
    return Adapter(digest.digest(), modules)


def _adapted_modules(tensors: TensorFiles, targets: Targets) -> dict[str, str]:
    """Maps the model's name for each to the file's. Refuses every tensor that would go unused."""
    stems: dict[str, str] = {}
    for name in tensors.headers:
        if targets.skipped(name.removeprefix(_WRAPPER)):
            continue
        stem = match["module"] if (match := _FACTOR.fullmatch(name)) else ""
        module = plain_name(stem.removeprefix(_WRAPPER))
        if module in targets.shapes and stems.setdefault(module, stem) == stem:
            continue
        for pattern, feature in _LACKING.items():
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
    module, (n, k) = stem.removeprefix(_WRAPPER), shape
    rank, names = config.rank(module), [f"{stem}.lora_{side}.weight" for side in "AB"]
    for name, expected in zip(names, [(rank, k), (n, rank)], strict=True):
        if (header := tensors.headers.get(name)) is None:
            raise EightfoldError(f"Tensor {name!r} is missing.")
        if header.dtype not in ("BF16", "F16", "F32"):
            raise EightfoldError(f"Tensor {name!r} is {header.dtype}; supported are BF16, F16, F32.")
        if header.shape != expected or not rank:
            raise EightfoldError(
                f"Tensor {name!r} has shape {[*header.shape]}, but this model and a rank of {rank} imply "
                f"{[*expected]}. The adapter may be for another model."
            )
    if rank > targets.most_rank:
        raise EightfoldError(
            f"{module} has rank {rank}, and max_lora_rank is {targets.most_rank}. Raise --max-lora-rank."
        )
    a, b = map(tensors.read, names)
    # Always copies: a view of the mapped file would change if the file were overwritten.
    factors = Factors(a.to(targets.dtype, copy=True), (b.float() * config.scale(module)).to(targets.dtype))
    # Kernels multiply other requests' rows by zero, which would not keep NaN out of them.
    for name, factor in zip(names, factors, strict=True):
        if not factor.isfinite().all():
            raise EightfoldError(f"Tensor {name!r} is not finite in {targets.dtype}. It may be damaged.")
    return factors
