"""INT4, AWQ, GPTQ, NVFP4 and MXFP4 checkpoints, from the tests' own writers."""

import json
from copy import deepcopy
from itertools import product

import pytest
import torch

from eightfold import EightfoldError
from eightfold.checkpoint.formats import read_scheme
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.startup.model_spec import read_spec
from tests.support.engines import logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.forking import forked_ranks
from tests.support.internals import model_of
from tests.support.packed import PACKED
from tests.support.previews import H100, of_the_engine, of_the_preview, without_weights
from tests.support.tiny import FORMATS, FOUR_BIT, write_tiny

DOWN = "model.layers.0.mlp.down_proj"
PROMPTS = [{"prompt_token_ids": random_tokens(9)}]
SMALL = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}


def small(folder, fmt, family="llama", **changes):
    return write_tiny(folder, family, fmt, **SMALL | changes)


def assert_right(tiny, **options):
    with on_cpu(tiny.folder, **options) as llm:
        assert logprob_errors(llm, tiny, PROMPTS, 2).abs().max() < 1e-3


@pytest.mark.parametrize("fmt", PACKED)
def test_against_transformers(fmt, tmp_path):
    """A width of 96 ends in a short group. The LM head is quantized, and k is not."""
    assert_right(small(tmp_path, fmt, "qwen2", keep=("k_proj",)))


@pytest.mark.parametrize(
    ("family", "fmt", "changes"),
    [
        ("mixtral", "awq", {}),
        ("qwen3_moe", "gptq-v2-act-order", {}),
        ("qwen3_moe", "gptq-own-orders", {}),
        ("qwen3_moe", "nvfp4", {"keep": ("experts.2.up_proj",), "moe_intermediate_size": 48}),
        ("deepseek_v3", "w4a16-act-order", {"num_hidden_layers": 2, "num_attention_heads": 4}),
        ("llama", "gptq", {"tie_word_embeddings": False, "keep": ()}),
    ],
)
def test_experts_and_latents(family, fmt, changes, tmp_path):
    assert_right(small(tmp_path, fmt, family, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama4_text", "gpt_oss"])
def test_modelopts_fused_experts(family, tmp_path):
    """Each is stored as [K, N], and one global scale serves all. Two ranks cut through a group."""
    sizes = {"intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 1}
    tiny = small(tmp_path, None, family, **sizes)

    def pack_experts(tensors):
        for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
            del tensors[name]
        for name, weight in tiny.twin.named_parameters():
            if weight.dim() < 3:
                continue
            experts, k, n = weight.shape
            stored, decoded = PACKED["modelopt-nvfp4"].encode("weight", weight.data.mT.flatten(0, 1))
            weight.data.copy_(decoded.view(experts, n, k).mT)
            tensors[name] = stored["weight"].view(experts, n, -1).mT.contiguous()
            tensors[f"{name}_weight_scale"] = stored["weight_scale"].view(experts, n, -1).mT.contiguous()
            tensors[f"{name}_weight_scale_2"] = stored["weight_scale_2"]
            tensors[f"{name}_input_scale"] = torch.tensor(0.037)

    tiny.edit_tensors(pack_experts)
    tiny.edit_config(quantization_config=PACKED["modelopt-nvfp4"].config)
    assert_right(tiny)
    with forked_ranks():
        assert_right(tiny, tensor_parallel_size=2)


@pytest.mark.slow
def test_gpt_oss_with_experts_stored_apart(tmp_path):
    """llmcompressor gives each expert three linear modules, each with a bias."""
    tiny = small(tmp_path, "w4a16", "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    name = "model.layers.0.mlp.experts"
    parts = {
        "gate_proj": ("gate_up_proj", slice(0, None, 2)),
        "up_proj": ("gate_up_proj", slice(1, None, 2)),
        "down_proj": ("down_proj", slice(None)),
    }

    def split_experts(tensors):
        for fused in [key for key in tensors if key.startswith(name)]:
            del tensors[fused]
        for index, (projection, (fused, rows)) in product(range(4), parts.items()):
            module = f"{name}.{index}.{projection}"
            weight = tiny.twin.get_parameter(f"{name}.{fused}").data[index].T[rows]
            stored, decoded = PACKED["w4a16"].encode(f"{module}.weight", weight)
            weight.copy_(decoded)
            bias = tiny.twin.get_parameter(f"{name}.{fused}_bias").data[index, rows]
            tensors |= stored | {f"{module}.bias": bias.clone()}

    tiny.edit_tensors(split_experts)
    assert_right(tiny)
    with forked_ranks():
        assert_right(tiny, tensor_parallel_size=2)
        assert_right(tiny, tensor_parallel_size=2, enable_expert_parallel=True)


@pytest.mark.parametrize("fmt", ["gptq-v2-act-order", "modelopt-nvfp4"])
def test_weights_stay_in_4_bits_on_the_kernels(fmt, tmp_path, device):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64}
    tiny = small(tmp_path, fmt, "qwen3_moe", keep=("v_proj", "lm_head"), **sizes)
    llm = on_kernels(tiny.folder, device, dtype="float16", max_num_batched_tokens=16)
    assert typical(logprob_errors(llm, tiny, PROMPTS, 2)) < 5e-3
    assert model_of(llm).blocks[0].ffn.down.weight.values.nbytes == 6 * 64 * 64 // 2
    assert not any(binding.kernel.name == "reference" for binding in llm.plan)


def test_one_checkpoint_may_mix_formats(tmp_path, monkeypatch):
    """Nothing but the tensors tells the three 4-bit formats apart here."""
    by_module = {
        "q_proj": "nvfp4",
        "up_proj": "mxfp4",
        "gate_proj": "w4a16",
        "down_proj": "w4a16-zero-points",
    }

    class Mixed:
        side_file, kv_scales = False, ()
        groups = [PACKED[fmt].config["config_groups"]["group_0"] for fmt in by_module.values()]  # noqa: RUF012
        config = FORMATS["ct-block"].config | {
            "format": "mixed-precision",
            "config_groups": dict(enumerate(groups)),
        }

        def encode(self, name, weight):
            return PACKED[by_module.get(name.split(".")[-2], "w4a16")].encode(name, weight)

    monkeypatch.setitem(FOUR_BIT, "mixed", Mixed())
    assert_right(small(tmp_path, "mixed"))


def test_gptqs_dynamic_settings_apply_by_module(tmp_path, monkeypatch):
    dynamic = {"-:.*k_proj": {}, r"+:.*\.mlp\.": {"group_size": 32, "sym": False, "desc_act": True}}

    class Dynamic:
        side_file, kv_scales = False, ()
        config = PACKED["gptq-symmetric"].config | {"dynamic": dynamic}

        def encode(self, name, weight):
            own = type(PACKED["gptq"])("gptq", 32, shuffled_by="input")
            return (own if ".mlp." in name else PACKED["gptq-symmetric"]).encode(name, weight)

    monkeypatch.setitem(FOUR_BIT, "dynamic", Dynamic())
    tiny = small(tmp_path / "model", "dynamic", keep=("k_proj", "lm_head"))
    assert_right(tiny)
    assert of_the_preview(without_weights(tiny.folder, tmp_path / "config")) == of_the_engine(tiny.folder)


@pytest.mark.parametrize(
    ("fmt", "file", "config"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "sym": False}),
    ],
)
def test_older_checkpoints_keep_their_settings_in_a_side_file(fmt, file, config, tmp_path):
    tiny = small(tmp_path, fmt)
    (tmp_path / file).write_text(json.dumps(config))
    assert_right(tiny, hf_overrides={"quantization_config": None}, quantization=f"{fmt}_marlin")


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_the_side_file_supplies_what_config_json_lacks(tmp_path, caplog):
    tiny = small(tmp_path, "gptq-v2-act-order")
    config = PACKED["gptq-v2-act-order"].config
    side_file = tmp_path / "quantize_config.json"
    side_file.write_text(json.dumps(config))
    assert_right(tiny, hf_overrides={"quantization_config": {"quant_method": "gptq", "sym": None}})
    assert "Going by config.json" not in caplog.text

    for key in ("checkpoint_format", "format"):
        caplog.clear()
        side_file.write_text(json.dumps(without(config, "checkpoint_format") | {key: "gptq"}))
        assert_right(tiny)
        assert "checkpoint_format is 'gptq_v2' in config.json, but 'gptq' in" in caplog.text


def test_missing_keys_take_the_writers_defaults():
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "format": "gptq"}
    for whole, keys in [
        (awq, ("bits", "group_size", "zero_point", "version")),
        (gptq, ("bits", "sym", "format")),
    ]:
        configs = whole, without(whole, *keys), whole | dict.fromkeys(keys)
        assert len({read_scheme({"quantization_config": each}, None).quantizations for each in configs}) == 1


def test_zero_points_that_the_config_does_not_declare_name_its_key(tmp_path):
    gptq = without(PACKED["gptq"].config, "sym")
    compressed = deepcopy(PACKED["w4a16-zero-points"].config)
    del compressed["config_groups"]["group_0"]["weights"]["symmetric"]
    for fmt, config, key in [("gptq", gptq, "sym"), ("w4a16-zero-points", compressed, "symmetric")]:
        with pytest.raises(EightfoldError, match=f"config's {key} is true or missing"):
            on_cpu(small(tmp_path / fmt, fmt).folder, hf_overrides={"quantization_config": config})


@pytest.mark.parametrize("fmt", ["awq", "nvfp4", "modelopt-nvfp4"])
def test_a_lost_quantization_config_is_named(fmt, tmp_path):
    with pytest.raises(EightfoldError, match=r"holds packed codes.* has no quantization config"):
        on_cpu(small(tmp_path, fmt).folder, hf_overrides={"quantization_config": None})


def test_a_shuffled_group_index_counts_whatever_the_config_says(tmp_path):
    tiny = small(tmp_path, "gptq-v2-act-order")
    config = PACKED["gptq-v2-act-order"].config | {"desc_act": False}
    assert_right(tiny, hf_overrides={"quantization_config": config})


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_autogptqs_biases_of_zeros_are_ignored(family, tmp_path):
    """Qwen2 has real biases for q, k and v beside them."""

    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith("_proj.scales")]:
            tensors.setdefault(name.replace(".scales", ".bias"), torch.zeros_like(tensors[name][0]))

    tiny = small(tmp_path, "gptq", family)
    tiny.edit_tensors(add_biases)
    assert_right(tiny)


@pytest.mark.parametrize(("fmt", "bits"), [("nvfp4", 4.5), ("mxfp4", 4.25), ("gptq", 4 + 24 / 128)])
def test_scales_keep_their_own_size(fmt, bits, real_configs):
    options = EngineOptions(
        model=real_configs / "qwen3-8b", hf_overrides={"quantization_config": PACKED[fmt].config}
    )
    size = read_spec(options, H100).with_dummy_weights().size
    projections = 36 * 4096 * (3 * 12288 + 10_240)
    assert 8 * (size - 2 * 2 * 151_936 * 4096) / projections == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize("fmt", ["w4a16", "gptq-v2-act-order", "nvfp4", "mxfp4"])
def test_dummy_weights_keep_the_size_of_activations(fmt, tmp_path):
    tiny = small(tmp_path, fmt)
    weight = model_of(on_cpu(tiny.folder, load_format="dummy")).blocks[0].ffn.down.weights[0].values
    assert 0.7 < weight.std() * 96**0.5 < 1.5
    assert weight.mean().abs() < 0.05 * weight.std()


def filled(suffix, value):
    return lambda tensors: tensors[f"{DOWN}.{suffix}"].view(-1)[-1:].fill_(value)


def dropped(suffix):
    return lambda tensors: tensors.pop(f"{DOWN}.{suffix}")


def shortened(suffix):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": tensors[f"{DOWN}.{suffix}"][1:].clone()})


def pack_embedding(tensors):
    name = "model.embed_tokens.weight"
    stored, _ = PACKED["w4a16"].encode(name, tensors.pop(name).float())
    tensors.update(stored)


def added(suffix, tensor):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": tensor})


@pytest.mark.parametrize(
    ("fmt", "edit", "message"),
    [
        ("awq", dropped("qweight"), "down_proj.qweight' is missing"),
        ("awq", dropped("qzeros"), "down_proj.qzeros' is missing"),
        ("awq", dropped("scales"), "down_proj.scales' is missing"),
        ("awq", shortened("scales"), r"scales' has shape \[1, 128\], but the config implies \[2, 128\]"),
        ("awq", filled("scales", torch.inf), "down_proj.scales' is not finite"),
        ("gptq-symmetric", filled("qzeros", 0), "qzeros' holds zero points other than 8"),
        (
            "gptq",
            added("bias", torch.ones(128)),
            "down_proj.bias' is not zero. The config gives its module no",
        ),
        ("gptq", filled("g_idx", 1), "g_idx' should hold groups from 0 to 0"),
        ("awq", lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight' is missing"),
        ("w4a16", pack_embedding, "embed_tokens.weight_packed' is quantized. An embedding in 4 bits"),
        ("gptq-v2-act-order", added("g_idx", torch.zeros(96).int()), "g_idx' gives a group more than 32"),
        ("modelopt-nvfp4", filled("weight_scale_2", -1), "weight_scale_2' is -1.0"),
        ("w4a16-act-order", dropped("weight_g_idx"), "weight_g_idx' is missing"),
        ("w4a16-zero-points", dropped("weight_zero_point"), "weight_zero_point' is missing"),
        ("w4a16", shortened("weight_packed"), r"weight_packed' has shape \[127, 12\]"),
        ("w4a8", filled("weight", 8), "down_proj.weight' holds values that do not fit"),
        ("w4a8", filled("weight", -9), "down_proj.weight' holds values that do not fit"),
        ("nvfp4", filled("weight_global_scale", 0), "weight_global_scale' is 0.0"),
        ("nvfp4", filled("weight_scale", torch.nan), "down_proj.weight_scale' is not finite"),
        (
            "nvfp4",
            added("input_global_scale", torch.tensor([torch.nan])),
            "input_global_scale' is not finite",
        ),
        ("mxfp4", filled("weight_scale", 255), "down_proj.weight_scale' is not finite"),
        ("modelopt-nvfp4", filled("weight_scale_2", 0), "weight_scale_2' is 0.0"),
        ("modelopt-nvfp4", dropped("weight_scale_2"), "weight_scale_2' is missing"),
        ("modelopt-nvfp4", added("weight_scale_2", torch.ones(2)), "should be a single scale"),
        ("modelopt-nvfp4", added("pre_quant_scale", torch.ones(96)), "does not use: .*pre_quant_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(fmt, edit, message, tmp_path):
    tiny = small(tmp_path, fmt)
    tiny.edit_tensors(edit)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tiny.folder)


@pytest.mark.parametrize(
    ("fmt", "changes", "message"),
    [
        ("awq", {"version": "gemv_fast"}, "version 'gemv_fast'"),
        ("awq", {"group_size": 0}, "group_size"),
        ("awq", {"version": "gemm", "format": "gemv"}, "version 'gemm' and format 'gemv', which contradict"),
        ("awq", {"bits": 8}, "uses INT8"),
        ("gptq", {"bits": 8}, r"uses INT8 \(bits 8\)"),
        ("gptq", {"format": "gptq_v2"}, "checkpoint_format 'gptq' and format 'gptq_v2', which contradict"),
        ("gptq", {"group_size": None}, "has no group_size"),
        ("gptq", {"sym": "false"}, "sym 'false'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"dynamic": {".*o_proj": {"bits": 3}}}, "bits 3"),
        ("gptq", {"dynamic": ["o_proj"]}, "malformed"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size 32"),
        ("w4a16", {"format": "marlin-24"}, "format 'marlin-24'"),
    ],
)
def test_variants_that_are_lacking_are_refused_by_name(fmt, changes, message, tiny):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tiny.folder, hf_overrides={"quantization_config": deepcopy(PACKED[fmt].config) | changes})


@pytest.mark.parametrize(
    ("asked", "method"), [("auto_awq", "awq"), ("auto_gptq", "gptq"), ("gpt_oss_mxfp4", "mxfp4")]
)
def test_vllms_names_are_taken_for_their_own_format(asked, method, tiny):
    overrides = {"quantization_config": {"quant_method": method, "group_size": 64}}
    spec = read_spec(EngineOptions(model=tiny.folder, quantization=asked, hf_overrides=overrides), H100)
    assert (spec.scheme.method, spec.quantize_at_load) == (method, False)
    with pytest.raises(EightfoldError, match="the checkpoint is fp8"):
        read_spec(EngineOptions(model=tiny.folder, quantization=asked), H100)


@pytest.mark.parametrize(
    ("asked", "message"), [("fp8", "checkpoint is 4-bit awq"), ("gptq_marlin", "checkpoint is awq")]
)
def test_the_quantization_option_must_fit(asked, message, tmp_path):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(small(tmp_path, "awq").folder, quantization=asked)
