"""Loads the FP8 modules of a Transformers model with the engine's own checkpoint readers.

Transformers loads every other tensor. In place of an FP8 module's weights it sees one parameter of as many
bytes, which is in no file. So it plans its device map for the true sizes, and its choice of device shows.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.stored import StoredWeights
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.checkpoint.weight import LazyWeight
from eightfold.console import notice
from eightfold.dispatch.hardware.device import CPU
from eightfold.errors import EightfoldError
from eightfold.integrations.transformers import damage
from eightfold.integrations.transformers.experts import ExpertsLayout
from eightfold.ops import FP8Linear

_EXPERT_WEIGHT = re.compile(r"(.+?)\.(\d+\.\w+\.weight|gate_up_proj|down_proj)")
# Beside an FP8 weight, these need no reader: Transformers loads the biases, and its KV cache has no scales.
_NOT_OURS = re.compile(r".+(bias|\.[qkv]_scale|\.output_scale)")
_OTHER_CODES = ("I8", "U8", "F8_E5M2", "F4")
_STACKING_OPS = ("MergeModulelist", "Concatenate", "Transpose")


class _FP8Weights(StoredWeights):
    """Unlike the engine's, they stay FP8 on a CPU, from where the model may move to a GPU."""

    destination = torch.device("cpu")

    def _as_served(
        self, declare: Callable[[Shard], LazyWeight], shard: Shard, quantizable: bool
    ) -> LazyWeight:
        return declare(shard)

    def _on_device(self, stored: Tensor) -> Tensor:
        return stored.to(self.destination, copy=True, memory_format=torch.contiguous_format)


class _Target(NamedTuple):
    """Where Transformers would load a stored tensor."""

    module: str
    parameter: str
    conversions: list[str]  # the operations that it would apply on the way

    @property
    def key(self) -> str:
        """In the model's state dict."""
        return f"{self.module}.{self.parameter}".removeprefix(".")


class FP8Loader:
    """Make it before Transformers loads the weights, and call `load` after. Making it checks the headers."""

    def __init__(self, model: Any, paths: list[Path], scheme: Scheme, dtype: torch.dtype) -> None:
        self._model = model
        self._files = TensorFiles(paths)
        self._source = _FP8Weights(self._files, scheme, CPU, dtype, quantize_at_load=False)
        self._parameters = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._builders: dict[str, Callable[[], nn.Module]] = {}  # by the name of the module to replace
        self._decoded: dict[str, LazyWeight] = {}  # by the name of the module that keeps its class
        self._stored_modules: set[str] = set()  # the names of both kinds in the files

        for name, header in self._files.headers.items():
            if header.dtype == "F8_E4M3" and name in self._files.unclaimed:
                self._declare(name)
            elif header.dtype in _OTHER_CODES and name.endswith(".weight"):
                raise EightfoldError(f"Tensor {name!r} is {header.dtype}, in a block-FP8 checkpoint.")
        self._source.finish(skipped=lambda name: not self._is_ours(name))
        self._silence_load_report()
        unclaimed = sorted(self._files.unclaimed)
        # The tensors that Transformers loads, and their keys in the state dict.
        self._others = {name: target.key for name in unclaimed if (target := self._target_of(name))}
        self._check_completeness()

    def load(self) -> None:
        damage.refuse_not_finite(self._model, self._files, self._others)
        # All reserved bytes go back first, so that the weights fit wherever those did.
        devices = {name: _release(self._model.get_submodule(name)) for name in self._builders}
        for name, build in self._builders.items():
            self._source.destination = devices[name]
            self._model.set_submodule(name, build().eval())
        for name, weight in self._decoded.items():
            parameter = self._model.get_submodule(name).weight
            self._source.destination = parameter.device
            parameter.data.copy_(weight.read().decode())  # Transformers has put the bare codes there
        if self._decoded:
            example = next(iter(self._decoded))
            notice(
                f"{len(self._decoded)} FP8 weight(s) are decoded at load, such as that of {example!r}. "
                "Their modules are tied, need float32, or are not plain linear layers."
            )

    def _declare(self, name: str) -> None:
        if experts := self._experts_of(name):
            self._declare_experts(name, *experts)
            return
        target = self._target_of(name)
        if target is None:
            return  # the model has no use for it, as with a layer for multi-token prediction
        shape = self._parameters[target.key].shape
        if target.conversions or target.parameter != "weight" or len(shape) != 2:
            raise self._unserved(name, target)
        stored = name.removesuffix(".weight")
        self._stored_modules.add(stored)
        weight = self._source.linear(stored, *shape)
        module = self._model.get_submodule(target.module)
        dtype = self._source.dtype
        if self._needs_float_weight(target.module):
            self._decoded[target.module] = weight
        else:
            _reserve(module, ["weight"], weight.size(dtype))
            self._builders[target.module] = partial(_build_linear, module, weight, dtype)

    def _declare_experts(self, name: str, stored: str, module_name: str) -> None:
        """`name` is one of the tensors under `stored`."""
        target = self._target_of(name)
        is_stacked = target is None or set(target.conversions) <= set(_STACKING_OPS)
        if not is_stacked or module_name in self._builders:
            raise self._unserved(name, target or _Target(module_name, "", []))
        self._stored_modules.add(stored)
        layout = ExpertsLayout(self._model, module_name)
        gate_up, down = layout.declare(self._source, self._files, stored)
        dtype = self._source.dtype
        _reserve(layout.module, layout.parameters, gate_up.size(dtype) + down.size(dtype))
        self._builders[module_name] = partial(layout.build, gate_up, down, dtype)

    def _check_completeness(self) -> None:
        damage.refuse_stray_scales(
            self._files, self._others, lambda name: bool(self._target_of(name) or self._experts_of(name))
        )
        loaded = {*self._others.values(), *(f"{module}.weight" for module in self._decoded)}
        # Where Transformers splits a tensor, `_others` has only the first part.
        later_parts = [pattern for each in self._converters for pattern in each.target_patterns[1:]]
        damage.refuse_missing(self._model, loaded, excused=later_parts)

    def _experts_of(self, name: str) -> tuple[str, str] | None:
        """For a weight of an experts module, that module's names in the files and in the model."""
        if expert := _EXPERT_WEIGHT.fullmatch(name):
            fused = self._target_of(f"{expert[1]}.down_proj")
            if fused and self._parameters[fused.key].dim() == 3:
                return expert[1], fused.module
        return None

    def _target_of(self, name: str) -> _Target | None:
        prefix = self._model.base_model_prefix
        renamed, pattern = rename_source_key(
            name, self._renamings, self._converters, prefix, self._parameters
        )
        if renamed not in self._parameters:
            renamed, pattern = rename_source_key(name, [], [], prefix, self._parameters)
        if renamed not in self._parameters:
            return None
        matched = [each for each in self._converters if pattern in each.source_patterns]
        conversions = [type(operation).__name__ for each in matched for operation in each.operations]
        module, _, parameter = renamed.rpartition(".")
        return _Target(module, parameter, conversions)

    def _needs_float_weight(self, name: str) -> bool:
        """A module that is kept in float32 has its input cast to its weight's type by the model's code."""
        model = self._model
        if type(model.get_submodule(name)) is not nn.Linear:
            return True
        tied = model.all_tied_weights_keys
        if f"{name}.weight" in (*tied, *tied.values()):
            return True
        kept = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
        return any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in kept)

    def _is_ours(self, name: str) -> bool:
        """Whether a tensor lies under an FP8 module, where it would be wrong to overlook it."""
        parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return not self._stored_modules.isdisjoint(parents) and not _NOT_OURS.fullmatch(name)

    def _silence_load_report(self) -> None:
        """Transformers would report our tensors as unexpected, and the reserved bytes as missing."""
        prefix = f"{self._model.base_model_prefix}."
        modules = {*self._builders, *self._decoded, *self._stored_modules}
        names = [re.escape(name.removeprefix(prefix)) for name in modules]
        for kind, patterns in (
            ("unexpected", [rf"(^|\.){name}\." for name in names]),
            ("missing", [r"\.fp8_bytes$"]),
        ):
            attribute = f"_keys_to_ignore_on_load_{kind}"
            known = getattr(self._model, attribute)
            container = set if isinstance(known, set) else list  # it depends on the release
            setattr(self._model, attribute, container([*(known or ()), *patterns]))

    def _unserved(self, name: str, target: _Target) -> EightfoldError:
        kind = type(self._model.get_submodule(target.module)).__name__
        steps = f" through {' and '.join(target.conversions)}" if target.conversions else ""
        return EightfoldError(
            f"Transformers loads the FP8 tensor {name!r} into a {kind}{steps}, which Eightfold cannot serve. "
            "Load this checkpoint without calling enable()."
        )


def _build_linear(module: nn.Linear, declared: LazyWeight, dtype: torch.dtype) -> FP8Linear:
    format, values, scale, *_ = declared.read()
    assert scale is not None
    return FP8Linear(
        values, scale, format.block, module.bias, dtype=dtype, quantize_activations=not declared.weight_only
    )


def _reserve(module: nn.Module, parameters: list[str], size: int) -> None:
    """The `parameters` stay as plain meta tensors, because a model's initialization may look for them."""
    for name in parameters:
        empty = getattr(module, name).detach()
        delattr(module, name)
        setattr(module, name, empty)
    module.fp8_bytes = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)


def _release(module: nn.Module) -> torch.device:
    """Frees what `_reserve` asked for, and returns the device where Transformers put it."""
    device = module.get_parameter("fp8_bytes").device
    del module.fp8_bytes
    return device
