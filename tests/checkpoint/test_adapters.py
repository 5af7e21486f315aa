"""Reading PEFT adapters: each is served exactly, or refused by name."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eightfold import EightfoldError, LoRARequest
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, prompt_table, random_tokens

LAYER = "base_model.model.model.layers.1"
Q_A, Q_B = (f"{LAYER}.self_attn.q_proj.lora_{side}.weight" for side in "AB")


@pytest.fixture(scope="module")
def llm(tiny):
    return on_cpu(tiny.folder, enable_lora=True, max_lora_rank=20)


def test_rslora_and_patterns_set_each_modules_scale(llm, tiny, tmp_path):
    def sizes(module):
        rank = 20 if module.endswith("1.self_attn.v_proj") else 2 if module.endswith("v_proj") else 4
        return rank, (3 if module.endswith("down_proj") else 7) / rank**0.5

    # "proj" is no whole dotted tail, and the first pattern that is wins.
    ranks = {"proj": 9, r"layers\.1\..*v_proj": 20, "v_proj": 2}
    adapter = write_adapter(
        tmp_path, tiny, sizes=sizes, use_rslora=True, rank_pattern=ranks, alpha_pattern={"down_proj": 3}
    )
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text() + "\r\n", encoding="utf-8-sig")
    assert logprob_errors(llm, [adapter], [random_tokens(9)], 2).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_tomorrows_variant": True}, "use_tomorrows_variant"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 5}, "rank of 5"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"r": 21, "sizes": lambda _: (21, 1)}, "rank 21, and max_lora_rank is 20"),
        ({"edit": lambda t: t.pop(Q_B)}, "lora_B.weight' is missing"),
        ({"edit": lambda t: t.clear()}, "no tensors"),
        ({"edit": lambda t: t[Q_B].fill_(torch.inf)}, "not finite"),
        ({"edit": lambda t: t.update({Q_A: torch.ones(4, 100)})}, r"has shape \[4, 100\]"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, named, llm, tiny, tmp_path):
    with pytest.raises(EightfoldError, match=named):
        generate(llm, [[1]], greedy(1), write_adapter(tmp_path, tiny, **config).request)


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (f"{LAYER}.self_attn.q_proj.lora_magnitude_vector", "DoRA"),
        (f"{LAYER}.self_attn.q_proj.lora_B.bias", "lora_B.bias"),
        (f"{LAYER}.mlp.experts.base_layer.lora_A.weight", "routed experts"),
        (f"{LAYER}.mlp.gate.lora_A.weight", "router"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", "embedding"),
        ("base_model.model.lm_head.weight", "the head"),
        ("base_model.model.model.layers.2.mlp.up_proj.lora_A.weight", "another model"),
    ],
)
def test_no_tensor_is_dropped(tensor, named, llm, tiny, tmp_path):
    adapter = write_adapter(tmp_path, tiny, edit=lambda tensors: tensors.update({tensor: torch.ones(4, 192)}))
    with pytest.raises(EightfoldError, match=named):
        generate(llm, [[1]], greedy(1), adapter.request)


def test_files_that_are_missing_pickled_or_cut_short(llm, tiny, tmp_path):
    request, weights = write_adapter(tmp_path, tiny).request, tmp_path / "adapter_model.safetensors"
    for damage, named in (
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "truncated"),
        (lambda: weights.rename(weights.with_suffix(".bin")), "Pickled weights"),
        ((tmp_path / "adapter_config.json").unlink, "not a PEFT adapter"),
        (lambda: tmp_path.rename(f"{tmp_path}-moved"), "no folder"),
    ):
        damage()
        with pytest.raises(EightfoldError, match=named):
            generate(llm, [[1]], greedy(1), request)


def adapters_written_by_peft():
    """They lie among the checkpoints of `test_real_writers.py`, beside the model that each names."""
    root = os.environ.get("EIGHTFOLD_TEST_CHECKPOINTS")
    return [path.parent for path in sorted(Path(root).glob("*/adapter_config.json"))] if root else []


@pytest.mark.parametrize("folder", adapters_written_by_peft(), ids=lambda folder: folder.name)
def test_real_adapters(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    llm = on_cpu(folder.parent / config["base_model_name_or_path"], enable_lora=True)
    arguments = llm, expected["input_ids"].flatten().tolist(), LoRARequest(folder.name, 1, folder)
    if lacking := [key for key in ("use_dora", "modules_to_save") if config[key]]:
        with pytest.raises(EightfoldError, match=lacking[0]):
            prompt_table(*arguments)
    else:
        table = prompt_table(*arguments)
        assert (table - expected["logits"].view(table.shape).log_softmax(-1)).abs().max() < 1e-3
