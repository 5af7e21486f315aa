"""Models with 128-aligned shapes, on which Hopper's kernels and fusions serve."""

import re

import pytest

import eightfold
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import new_plan
from eightfold.kernels.catalog import OPS
from eightfold.layers.step import Phase
from tests.support.engines import fp8_noise, logprob_errors, on_cpu, on_kernels, random_tokens, typical
from tests.support.internals import graph_count
from tests.support.tiny import write_tiny

# Those that hold a GEMM, rope or the router. The others only end with a quantize, an activation or a norm.
FUSIONS = {name for name in OPS if re.match(r"norm_(?!twice)|rope_attention|.*gated_linear", name)}
SIZES = {"hidden_size": 256, "intermediate_size": 8448, "head_dim": 128}
MODELS = {
    "qwen3": SIZES,
    "qwen3_moe": SIZES | {"moe_intermediate_size": 128, "mlp_only_layers": [0]},
}
DENSE = {
    *((op, "stream_w8a16") for op in ("linear", "norm_linear", "norm_gated_linear")),
    ("linear", "stream_w8a8"),
    *(
        (op, "cuda_sm90")
        for op in ("linear", "gated_linear_quantize", "attention_quantize", "rope_attention")
    ),
}
EXPERTS = {
    *((op, "stream_w8a16") for op in ("grouped_linear", "grouped_gated_linear")),
    *((op, "cuda_sm90") for op in ("grouped_linear", "grouped_gated_linear_quantize", "norm_route")),
}


def served(plan):
    return {(binding.op.name, binding.kernel.name) for binding in plan}


@pytest.mark.parametrize("family", MODELS)
def test_an_h100_binds_its_own_kernels(family, tmp_path):
    """Needs no GPU, so an objection that grows too wide shows on any machine."""
    write_tiny(tmp_path, family, "block", **MODELS[family])
    options, device = EngineOptions(model=tmp_path), absent_device("h100")
    plan = new_plan(options, device)
    read_spec(options, device).with_stored_weights().bind(plan, 1024, 32)
    assert served(plan) >= DENSE | (EXPERTS if family == "qwen3_moe" else set())


@pytest.mark.parametrize("family", MODELS)
def test_hopper_matches_the_cpu_in_prefill_and_token_by_token(family, gpu, tmp_path, caplog):
    if gpu.capability != 90:
        pytest.skip("for sm_90 only")
    tiny = write_tiny(tmp_path, family, "block", **MODELS[family])
    options = {"max_num_batched_tokens": 1024, "max_num_seqs": 32, "enable_prefix_caching": False}
    llm = on_kernels(tmp_path, gpu, **options)
    assert served(llm.plan) >= DENSE | (EXPERTS if family == "qwen3_moe" else set())
    assert "aside" not in caplog.text and graph_count(llm) > 0

    # Up to 16 rows nothing is quantized, so the yardstick is the CPU in the same 16 bits.
    cpu = on_cpu(tmp_path, dtype="bfloat16")
    for count in (1, 3, 13):
        prompts = [random_tokens(1, seed) for seed in range(count)]
        ours, theirs = (typical(logprob_errors(engine, tiny, prompts, 40)) for engine in (llm, cpu))
        assert ours < 1.3 * theirs
    for prompts, count in (
        ([random_tokens(300), random_tokens(290, 1)], 1),
        ([random_tokens(2, seed) for seed in range(24)], 8),
    ):
        assert typical(logprob_errors(llm, tiny, prompts, count)) < 1.3 * fp8_noise(tiny, prompts, count)


@pytest.mark.parametrize(
    "fusions",
    [
        ["norm_linear", "norm_gated_linear", "grouped_gated_linear", "rope_attention", "norm_route"],
        ["gated_linear"],
    ],
    ids=["with the norms", "without"],
)
def test_layers_wire_each_fusion_to_mean_its_parts(fusions, tmp_path):
    tiny = write_tiny(tmp_path, "qwen3_moe", "block", mlp_only_layers=[0], attention_bias=True)
    llm = on_cpu(tmp_path, kernel=dict.fromkeys(fusions, "reference"))
    assert {op for op, _ in served(llm.plan)} & FUSIONS == set(fusions)
    assert logprob_errors(llm, tiny, [random_tokens(19), random_tokens(3, 1)], 4).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "qwen3_5_text"])
def test_rope_attention_is_wired_for_windows_normed_values_and_partial_rope(family, tmp_path):
    tiny = write_tiny(tmp_path, family, "block")
    llm = on_cpu(tmp_path, kernel={"rope_attention": "reference"})
    assert any(
        binding.op.name == "rope_attention" and binding.problem.private_features() for binding in llm.plan
    )
    assert logprob_errors(llm, tiny, [random_tokens(45), random_tokens(3, 1)], 4).abs().max() < 1e-3


def test_delta_step_is_wired_to_mean_its_parts(tmp_path):
    tiny = write_tiny(tmp_path, "qwen3_5_text", "block")
    llm = on_cpu(tmp_path, kernel={"delta_step": "reference"})
    assert ("delta_step", "reference") in served(llm.plan)
    assert logprob_errors(llm, tiny, [random_tokens(45), random_tokens(3, 1)], 4).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("model", "launches"), [("gemma-4-26b-a4b", 11), ("qwen3.5-27b", 7), ("qwen3.5-35b-a3b", 10)]
)
def test_the_ops_of_a_layers_decode_on_an_h100(model, launches, real_configs):
    """A fusion that stops matching costs only speed, which no other test would notice."""

    def ops(layers):
        options = EngineOptions(model=real_configs / model, hf_overrides={"num_hidden_layers": layers})
        decoder = read_spec(options, absent_device("h100")).with_dummy_weights()
        decoder.bind(new_plan(options, decoder.device), 4, 4)
        return sum(link.binding is not None for link in decoder.links(1, Phase.DECODE))

    assert ops(3) - ops(2) == launches


@pytest.fixture
def fused_on_an_h100(real_configs):
    def fused(**keywords):
        options, device = EngineOptions(model=real_configs / "qwen3-8b", **keywords), absent_device("h100")
        plan = new_plan(options, device)
        read_spec(options, device).with_dummy_weights().bind(plan, 8192, 16)
        return {op for op, kernel in served(plan) if op in FUSIONS and kernel != "unfused"}

    return fused


def test_a_fusion_gives_way_to_a_choice_about_any_part(fused_on_an_h100, own_kernels):
    assert fused_on_an_h100() == {
        "norm_linear",
        "norm_gated_linear",
        "gated_linear_quantize",
        "rope_attention",
    }
    assert fused_on_an_h100(kernel="linear=triton_w8a16") == {"rope_attention"}
    assert "gated_linear_quantize" not in fused_on_an_h100(compilation_config={"fuse_act_quant": False})
    eightfold.register_kernel("linear", "shy", eightfold.reference("linear"), lambda *_: ["for AMD only"])
    assert "norm_linear" in fused_on_an_h100()
    eightfold.register_kernel("linear", "shy", eightfold.reference("linear"))
    assert fused_on_an_h100() == {"rope_attention"}
    eightfold.register_kernel("linear", "shy", eightfold.reference("linear"), lambda *_: ["for AMD only"])
    eightfold.register_kernel("add_norm", "mine", eightfold.reference("add_norm"))
    assert fused_on_an_h100() == {"gated_linear", "gated_linear_quantize", "rope_attention"}
