"""gpt-oss against Transformers, with 16-bit experts and with MXFP4 ones."""

import shutil

import pytest
import torch
import transformers

import eightfold
from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import SHARED_MEMORY, absent_device
from eightfold.dispatch.plan import REFERENCE
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.preflight import find_blockers
from eightfold.errors import Blockers
from tests.support.adapters import write_adapter
from tests.support.engines import generate, greedy, logprob_errors, on_cpu, on_kernels, typical, unwrapped
from tests.support.families import PROMPTS, YARN, FP8Cache, assert_matches, drop_from_config
from tests.support.forking import forked_ranks
from tests.support.internals import preemptions, windows
from tests.support.packed import encode_mxfp4
from tests.support.previews import of_the_engine, of_the_preview, without_weights
from tests.support.stored import plan_on
from tests.support.tiny import KV_SCALES, Tiny, write_tiny

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,  # so two ranks split a block of scales
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "rope_parameters": YARN | {"truncate": False},
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def write_gpt_oss(folder, mxfp4=True, **changes):
    """The experts' weights are MXFP4 values, stored as such or decoded."""
    tiny = write_tiny(folder, "gpt_oss", **SIZES | changes)

    def replace_experts(tensors):
        for name, weight in tiny.twin.named_parameters():
            if weight.dim() < 3:
                continue
            experts, k, n = weight.shape
            # Some gates and ups then pass their limits, and the experts do not drown out attention.
            gain = 2 if "gate_up" in name else 1 / 32
            packed, exponents, decoded = encode_mxfp4(gain * weight.data.mT.flatten(0, 1))
            weight.data.copy_(decoded.view(experts, n, k).mT)
            tensors[name] = weight.data.bfloat16()
            if mxfp4:
                del tensors[name]
                tensors[f"{name}_blocks"] = packed.view(experts, n, -1, 16)
                tensors[f"{name}_scales"] = exponents.view(experts, n, -1)

    tiny.edit_tensors(replace_experts)
    if mxfp4:
        tiny.edit_config(quantization_config=MXFP4)
    return tiny


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss"))


@pytest.fixture(scope="module")
def adapted(gpt_oss, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), gpt_oss, ATTENTION)


@pytest.fixture
def copy(gpt_oss, tmp_path):
    """One that a test may damage."""
    return Tiny(shutil.copytree(gpt_oss.folder, tmp_path / "copy"), gpt_oss.twin)


@pytest.fixture
def config_of_120b(tmp_path):
    """Transformers' defaults are that model's sizes."""
    transformers.GptOssConfig(quantization_config=MXFP4).save_pretrained(tmp_path)
    return tmp_path


def test_with_an_adapter_in_chunks_and_preempted(gpt_oss, adapted, caplog):
    llm = on_cpu(gpt_oss.folder, enable_lora=True, max_num_batched_tokens=24, num_gpu_blocks_override=6)
    assert logprob_errors(llm, [adapted, gpt_oss], PROMPTS, 12).abs().max() < 1e-3
    assert windows(llm) == [20, None] and preemptions(llm) > 0 and "not applied" not in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "attention_bias": False,
            "hidden_act": "gelu",
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ],
    ids=["usual", "other settings"],
)
def test_sixteen_bit_experts(changes, tmp_path):
    assert_matches(write_gpt_oss(tmp_path, mxfp4=False, **changes))


def test_keys_that_are_left_out_have_transformers_defaults(tmp_path):
    tiny = write_gpt_oss(tmp_path, head_dim=64, num_experts_per_tok=4)
    drop_from_config(tiny, "architectures", "attention_bias", "head_dim", "num_experts_per_tok")
    drop_from_config(tiny, "layer_types", "rms_norm_eps")
    assert_matches(tiny)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 10.0}, "swiglu_limit 10.0 .* Eightfold has 7.0"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
        ({"rope_parameters": None}, "neither rope_parameters nor rope_scaling"),
        ({"layer_types": ["full_attention", "conv"]}, "layer_types has 'conv'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_cannot_be_served(changes, message, copy):
    copy.edit_config(**changes)
    with pytest.raises(EightfoldError, match=message):
        on_cpu(copy.folder)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("self_attn.sinks", None),
        ("mlp.router.bias", None),
        ("mlp.experts.down_proj_bias", lambda bias: bias[:-1]),
        ("mlp.experts.gate_up_proj_blocks", lambda blocks: blocks.flatten(2)[..., :-1].contiguous()),
        ("mlp.experts.down_proj_scales", None),
        ("mlp.experts.down_proj_scales", lambda scales: scales.fill_(255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "damaged" if value else "missing",
)
def test_a_bad_tensor_is_named(name, damage, copy):
    name = f"model.layers.1.{name}"
    copy.edit_tensors(
        lambda tensors: tensors.update({name: damage(tensors[name])}) if damage else tensors.pop(name)
    )
    with pytest.raises(EightfoldError, match=name):
        on_cpu(copy.folder)


def test_the_fp8_cache(tmp_path):
    tiny = write_gpt_oss(tmp_path, num_hidden_layers=1, layer_types=["full_attention"])
    names = [f"model.layers.0.self_attn.{part}_scale" for part in "kv"]
    tiny.edit_tensors(lambda tensors: tensors.update(zip(names, map(torch.tensor, KV_SCALES), strict=True)))
    tiny.twin.register_forward_pre_hook(
        lambda _, arguments, options: (arguments, options | {"past_key_values": FP8Cache()}), with_kwargs=True
    )
    # Not the maximum, since a value that lies between two codes may round either way.
    assert typical(logprob_errors(on_cpu(tmp_path, kv_cache_dtype="fp8"), tiny, PROMPTS, 2)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["sliced experts", "whole experts"])
def test_on_two_ranks(expert_parallel, gpt_oss, adapted):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel, "enable_lora": True}
    with forked_ranks(), on_cpu(gpt_oss.folder, **options) as llm:
        assert logprob_errors(llm, [adapted, gpt_oss], PROMPTS, 3).abs().max() < 1e-3


@pytest.mark.slow
def test_on_the_kernels(device, tmp_path):
    tiny = write_gpt_oss(tmp_path, num_hidden_layers=1, sliding_window=8)
    llm = on_kernels(tmp_path, device, dtype="float32", max_num_batched_tokens=16)
    assert REFERENCE not in {binding.kernel.name for binding in llm.plan}, llm.plan
    assert logprob_errors(llm, tiny, [PROMPTS[0][:18]], 2).abs().max() < 1e-3


def test_fusions_are_given_the_sinks_and_the_routers_bias(gpt_oss):
    fusions = {"rope_attention", "norm_route"}
    llm = on_cpu(gpt_oss.folder, kernel=dict.fromkeys(fusions, "reference"))
    assert fusions <= {binding.op.name for binding in llm.plan}
    assert logprob_errors(llm, gpt_oss, PROMPTS, 4).abs().max() < 1e-3


def test_dummy_weights_and_doctor_go_by_the_config(gpt_oss, tmp_path):
    config_alone = without_weights(gpt_oss.folder, tmp_path / "config")
    assert of_the_preview(config_alone) == of_the_engine(gpt_oss.folder)
    assert len(generate(on_cpu(config_alone, load_format="dummy"), PROMPTS, greedy(2))[0]) == 2


def test_a_registered_kernel_is_not_offered_what_it_cannot_know(own_kernels, gpt_oss):
    for op in ("attention", "rope_attention", "route", "norm_route", "silu_mul"):
        eightfold.register_kernel(op, "mine", eightfold.reference(op))
    # On Hopper the activation is always fused, so only the other card's plan lists it.
    features = ("attention sinks", "a bias on the router's logits")
    for card, listed in (("h100", features), ("a100", (*features, "clamped_swiglu"))):
        plan = plan_on(card, gpt_oss.folder)
        assert "mine" not in {row.kernel for row in plan.rows()}
        for feature in listed:
            assert f"mine: only built-in kernels are offered {feature}" in unwrapped(plan)


def test_the_120b_fits_an_h100(config_of_120b):
    blockers = Blockers()
    options = EngineOptions(model=config_of_120b, skip_tokenizer_init=True)
    fit = find_blockers(options, absent_device("h100"), blockers).fit
    blockers.raise_if_any()
    assert fit.fits and fit.context == 131_072


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_no_op_of_the_120b_is_left_to_its_reference(arch, config_of_120b):
    device = absent_device(arch=arch)
    plan = Plan(device, tuned=False)
    options = EngineOptions(model=config_of_120b, hf_overrides={"num_hidden_layers": 2})
    read_spec(options, device).with_dummy_weights().bind(plan, 8192, 256)
    assert [binding.set_aside for binding in plan if binding.kernel.name == REFERENCE] == []
    attention = {binding.kernel.name for binding in plan if "attention" in binding.op.name}
    assert attention == {"cuda_sm90" if arch == "sm_90" else "triton"}
