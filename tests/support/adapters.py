"""Adapters in PEFT's layout for tiny models, each with a twin that has it merged in."""

import json
from copy import deepcopy
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from eightfold import LoRARequest
from tests.support.tiny import Tiny

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
DELTA_NET = (*(f"in_proj_{parts}" for parts in ("qkv", "z", "b", "a", "qkvz", "ba")), "out_proj")
INDEXER = ("wq_b", "wk", "weights_proj")
EVERYTHING = (*PROJECTIONS, *DELTA_NET, *INDEXER, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


@dataclass
class TinyAdapter(Tiny):
    @property
    def request(self):
        """All have one name and id, which must not matter."""
        return LoRARequest("adapter", 1, self.folder)


def write_adapter(
    folder, tiny, targets=EVERYTHING, *, seed=0, sizes=lambda module: (4, 1.75), edit=None, **config
):
    """`sizes` gives the rank and the scale that `config` is meant to give a module."""
    twin, generator, tensors = deepcopy(tiny.twin), torch.Generator().manual_seed(seed), {}
    for name, module in twin.named_modules():
        if name.endswith(targets):
            (n, k), (rank, scale) = module.weight.shape, sizes(name)
            a = torch.randn(rank, k, generator=generator) * k**-0.5
            b = torch.randn(n, rank, generator=generator) * 0.1
            module.weight.data += scale * b @ a
            tensors |= {f"base_model.model.{name}.lora_{side}.weight": t for side, t in (("A", a), ("B", b))}
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    values = {"peft_type": "LORA", "r": 4, "lora_alpha": 7, "bias": "none", "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(values | config))
    return TinyAdapter(folder, twin)
