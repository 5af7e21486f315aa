"""From Transformers' experts modules, which hold all experts in 3-D parameters, to `FP8Experts`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from eightfold.checkpoint.shard import ExpertsShard
from eightfold.checkpoint.source import WeightSource
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.checkpoint.weight import LazyWeight, alike, fuse
from eightfold.errors import EightfoldError
from eightfold.kernels.rowwise.op import Activation
from eightfold.ops import FP8Experts

# By the class of a module's `act_fn`. Kernels compute these; any other runs as the model's own code.
_ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


class ExpertsLayout:
    """What one experts module holds and computes."""

    def __init__(self, model: Any, name: str) -> None:
        self._name = name
        self.module = module = model.get_submodule(name)
        self._is_llama4 = type(module).__name__ == "Llama4TextExperts"
        # Transformers sets `is_transposed` on the modules that follow its common interface for experts.
        if not self._is_llama4 and not hasattr(module, "is_transposed"):
            raise EightfoldError(
                f"The FP8 experts {name!r} are a {type(module).__name__}, which Eightfold cannot serve. "
                "Load this checkpoint without calling enable()."
            )
        self._has_gate = getattr(module, "has_gate", True)
        self.parameters = ["gate_up_proj" if self._has_gate else "up_proj", "down_proj"]
        is_transposed = self._is_llama4 or module.is_transposed
        down = module.down_proj.mT if is_transposed else module.down_proj
        count, hidden, width = down.shape
        self._shard = ExpertsShard(count, hidden, width, experts=range(count), channels=range(width))
        self._top_k = 1 if self._is_llama4 else self._find_top_k(model)

    def _find_top_k(self, model: Any) -> int:
        """It is an attribute of the router or of the block, or else in the config."""
        block = model.get_submodule(self._name.rpartition(".")[0])
        found = [getattr(module, "top_k", None) for module in (block, *block.children())]
        found += [getattr(self.module.config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
        for top_k in found:
            if isinstance(top_k, int):
                return top_k
        raise EightfoldError(f"Cannot tell to how many of the experts {self._name!r} a token goes.")

    def declare(self, source: WeightSource, files: TensorFiles, stored: str) -> list[LazyWeight]:
        """Both projections, from the tensors whose names start with `stored`."""
        count = self._shard.total
        hidden = self._shard.hidden
        width = self._shard.width
        if self._has_gate:
            like_mixtral = source.has(f"{stored}.0.w1.weight")
            names = ("w1", "w3", "w2") if like_mixtral else ("gate_proj", "up_proj", "down_proj")
            # Both shapes are compared, because a square one cannot show the layout.
            fused = [files.headers.get(f"{stored}.{name}") for name in self.parameters]
            shapes = [header and header.shape for header in fused]
            input_major = shapes == [(count, hidden, 2 * width), (count, width, hidden)]
            weights = source.experts(stored, self._shard, input_major=input_major, projections=names)
            parts = [[weight] for weight in weights]
        else:
            parts = [
                [source.linear(f"{stored}.{index}.{name}", *shape) for index in range(count)]
                for name, shape in zip(self.parameters, [(width, hidden), (hidden, width)], strict=True)
            ]
        if not all(alike(own) and own[0].format.is_fp8 for own in parts):
            raise EightfoldError(f"Only some weights of the experts {stored!r} are FP8, and all must be.")
        return [fuse(own) for own in parts]

    def build(self, gate_up: LazyWeight, down: LazyWeight, dtype: torch.dtype) -> nn.Module:
        first = gate_up.read().by_expert(self._shard.total)
        second = down.read().by_expert(self._shard.total)
        assert first.scale is not None and second.scale is not None and first.format.block
        experts = FP8Experts(
            first.values,
            first.scale,
            second.values,
            second.scale,
            top_k=self._top_k,
            block=first.format.block,
            down_block=second.format.block,
            gate_up_bias=getattr(self.module, f"{self.parameters[0]}_bias", None),
            down_bias=getattr(self.module, "down_proj_bias", None),
            activation=self._activation(),
            dtype=dtype,
            quantize_activations=not gate_up.weight_only,
        )
        return Llama4Experts(experts) if self._is_llama4 else experts

    def _activation(self) -> Activation | Callable[[Tensor], Tensor]:
        module = self.module
        if not self._has_gate:
            return partial(module.act_fn)  # wrapped, so that it is not registered as a submodule
        apply_gate = getattr(type(module), "_apply_gate", _default_apply_gate)
        if apply_gate is _default_apply_gate and type(module.act_fn).__name__ in _ACTIVATIONS:
            return _ACTIVATIONS[type(module.act_fn).__name__]
        return partial(apply_gate, module)


class Llama4Experts(nn.Module):
    """Llama 4's block routes by itself. It passes the same number of rows for each expert, in order."""

    def __init__(self, experts: FP8Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        count = self.experts.num_experts
        chosen = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)[:, None]
        out: Tensor = self.experts(x, chosen, torch.ones_like(chosen, dtype=torch.float32))
        return out
