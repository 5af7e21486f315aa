"""`from_pretrained` after `eightfold.integrations.transformers.enable()`."""

import copy
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import modeling_utils

from eightfold import EightfoldError, ops
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import SHARED_MEMORY, absent_device
from eightfold.integrations.transformers import enable
from eightfold.models.families import FAMILIES
from tests.support.prepared import on_kernels, prepared_modules
from tests.support.tiny import FORMATS, FP8, encode_blocks, write_tiny

TOKENS = torch.arange(3, 27)[None]
# An expert's gate ends in the middle of a block, where its up must start a new one.
OLMOE = {"intermediate_size": 136, "num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer)
    enable()


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    """An architecture that the engine lacks. Tests must not change its files."""
    assert not any("olmo" in name.lower() for name in FAMILIES)
    return write_tiny(tmp_path_factory.mktemp("olmoe"), "olmoe", "block", **OLMOE)


def load(folder, dtype=torch.float32, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.float().cpu()


def assert_like_twin(model, tiny):
    torch.testing.assert_close(logits(model), logits(tiny.twin), atol=1e-3, rtol=0)


def fp8_elements(tensors):
    return sum(tensor.numel() for tensor in tensors if tensor.dtype == FP8)


def assert_one_byte_each(model, folder):
    """Every stored FP8 weight is held in FP8, and nothing else of its size is."""
    stored = load_file(folder / "model.safetensors").values()
    held = [*model.parameters(), *model.buffers()]
    assert fp8_elements(held) == fp8_elements(stored)
    assert sum(map(torch.numel, held)) < 1.01 * sum(map(torch.numel, stored))


def real_checkpoints():
    root = os.getenv("EIGHTFOLD_TEST_CHECKPOINTS")
    return [pytest.param(path, id=path.name) for path in sorted(Path(root).glob("*-block"))] if root else []


@pytest.mark.parametrize("folder", real_checkpoints())
def test_checkpoints_of_real_quantizers(folder):
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    model = load(folder)
    assert_one_byte_each(model, folder)
    actual = logits(model, expected["input_ids"].view(1, -1))
    torch.testing.assert_close(actual, expected["logits"].view_as(actual), atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", real_checkpoints())
def test_checkpoints_of_real_quantizers_on_the_gpu(folder, gpu):
    """In float32 no kernel rounds the activations, so the CPU's tolerance holds."""
    expected = load_file(folder.parent / "expected" / f"{folder.name}.safetensors")
    with on_kernels(gpu):
        model = load(folder).to(gpu.torch)
        (plan,) = ops.prepare(model)
    assert plan.failures() == [] and not any(binding.is_last_resort for binding in plan)
    assert_one_byte_each(model, folder)
    actual = logits(model, expected["input_ids"].view(1, -1))
    torch.testing.assert_close(actual, expected["logits"].view_as(actual), atol=1e-3, rtol=0)


def test_an_architecture_that_the_engine_lacks(olmoe):
    model = load(olmoe.folder)
    assert_one_byte_each(model, olmoe.folder)
    assert_like_twin(model, olmoe)
    generated = model.generate(TOKENS, do_sample=False, max_new_tokens=4, min_new_tokens=4)
    assert generated[0, -4:].tolist() == olmoe.greedy(TOKENS[0].tolist(), 4)


@pytest.mark.parametrize(
    ("family", "fmt", "options"),
    [
        ("qwen2", "ct-block", {"shards": 3}),
        ("llama", "modelopt-block", {"keep": ("k_proj",)}),
        ("mixtral", "block", {}),
        ("llama4_text", "block", {}),
        ("qwen3_moe", "block", {"hidden_act": "relu"}),
    ],
    ids=["biases", "an FP8 head", "renamed experts", "Llama 4's experts", "an activation with no kernel"],
)
def test_formats_and_layouts(family, fmt, options, tmp_path):
    tiny = write_tiny(tmp_path, family, fmt, **options)
    if "shards" in options:
        tiny.edit_config("model.safetensors.index.json", metadata={})
    model = load(tmp_path)
    assert_like_twin(model, tiny)
    assert all(parameter.dim() < 3 for parameter in model.parameters())
    weight_only = fmt == "modelopt-block"
    assert {module.quantize_activations for module in prepared_modules(model)} == {not weight_only}


def test_fused_experts_with_biases_and_a_gate_of_their_own(tmp_path):
    tiny = write_tiny(tmp_path, "gpt_oss", intermediate_size=136, num_local_experts=4, num_experts_per_tok=2)
    tiny.edit_config(quantization_config=FORMATS["block"].config)

    def quantize_experts(tensors):
        for name, parameter in tiny.twin.named_parameters():
            if parameter.dim() == 3:
                encoded = [encode_blocks(expert, (128, 128)) for expert in parameter.data]
                stacked = map(torch.stack, zip(*encoded, strict=True))
                tensors[name], tensors[f"{name}_scale_inv"], parameter.data = stacked

    tiny.edit_tensors(quantize_experts)
    model = load(tmp_path)
    assert_one_byte_each(model, tmp_path)
    assert_like_twin(model, tiny)


def test_a_model_without_its_head(olmoe):
    model = transformers.AutoModel.from_pretrained(olmoe.folder, dtype=torch.float32)
    expected = olmoe.twin.model(TOKENS).last_hidden_state
    torch.testing.assert_close(model(TOKENS).last_hidden_state, expected, atol=1e-3, rtol=0)


def test_a_moved_or_copied_model_prepares_itself(olmoe):
    model = copy.deepcopy(load(olmoe.folder))
    model.model(TOKENS)
    assert_like_twin(model, olmoe)
    expected = logits(olmoe.twin)
    assert (logits(model.to(torch.float16)) - expected).norm() < 0.02 * expected.norm()
    assert_one_byte_each(model, olmoe.folder)


def test_a_full_graph_of_an_unprepared_model_names_the_remedy(olmoe):
    model = torch.compile(load(olmoe.folder).to(torch.float16), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=r"Call eightfold\.ops\.prepare\(model\)"):
        model(TOKENS)


def test_autocast(olmoe):
    expected = logits(olmoe.twin)
    with torch.autocast("cpu", torch.float16):
        assert (logits(load(olmoe.folder)) - expected).norm() < 0.02 * expected.norm()


def test_device_maps(olmoe, tmp_path):
    pytest.importorskip("accelerate")
    for device_map in ("cpu", {"model": "cpu", "lm_head": "cpu"}):
        model = load(olmoe.folder, device_map=device_map)
        assert_like_twin(model, olmoe)
        assert_one_byte_each(model, olmoe.folder)
    with pytest.raises(EightfoldError, match="cannot have 'meta'"):
        load(olmoe.folder, device_map="meta")
    with pytest.raises(EightfoldError, match="offloaded"):
        load(olmoe.folder, device_map="auto", max_memory={"cpu": "1MB"}, offload_folder=tmp_path)


def test_a_new_head_and_unused_layers_are_not_damage(olmoe, tmp_path):
    write_tiny(tmp_path, "llama", "block")
    assert prepared_modules(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path))
    assert prepared_modules(transformers.AutoModel.from_pretrained(olmoe.folder, num_hidden_layers=1))


def test_on_kernels(olmoe, device):
    with on_kernels(device):
        model = load(olmoe.folder, torch.float16).to(device.torch)
        (plan,) = ops.prepare(model)
    assert not any(binding.is_last_resort for binding in plan)
    expected = logits(olmoe.twin, TOKENS[:, :4])
    assert (logits(model, TOKENS[:, :4]) - expected).norm() < 0.02 * expected.norm()
    assert_one_byte_each(model, olmoe.folder)


def test_every_gpu_has_kernels_that_read_fp8_weights(olmoe):
    model = load(olmoe.folder)
    for arch in SHARED_MEMORY:
        plan = Plan(absent_device(arch=arch))
        for module in prepared_modules(model.to(torch.bfloat16 if plan.device.has_bf16 else torch.float16)):
            module.bind(plan)
        gemms = [binding for binding in plan if "linear" in binding.op.name]
        assert gemms and all(binding.problem.format.is_fp8 for binding in gemms), arch
        assert not any(binding.is_last_resort for binding in plan), arch
    assert_one_byte_each(model, olmoe.folder)


def test_generate_on_the_gpu(olmoe, gpu):
    """In float32 the kernels are exact enough to pick the same tokens."""
    before = torch.cuda.memory_allocated()
    with on_kernels(gpu):
        model = load(olmoe.folder).to(gpu.torch)
        assert torch.cuda.memory_allocated() - before < 0.5 * olmoe.twin.get_memory_footprint()
        generated = model.generate(TOKENS.to(gpu.torch), do_sample=False, max_new_tokens=8, eos_token_id=None)
    assert generated[0, -8:].tolist() == olmoe.greedy(TOKENS[0].tolist(), 8)


def test_an_fp8_router_is_decoded_with_a_notice(tmp_path, caplog):
    tiny = write_tiny(tmp_path, "olmoe", "block", **OLMOE)
    name = "model.layers.1.mlp.gate.weight"
    router = tiny.twin.get_parameter(name)
    codes, scale, router.data = encode_blocks(router.data, (128, 128))
    tiny.edit_tensors(lambda tensors: tensors.update({name: codes, f"{name}_scale_inv": scale}))
    assert_like_twin(load(tmp_path), tiny)
    assert "1 FP8 weight(s) are decoded at load, such as that of 'model.layers.1.mlp.gate'" in caplog.text


def test_other_checkpoints_are_left_to_transformers(tmp_path, caplog):
    plain = write_tiny(tmp_path / "plain")
    assert_like_twin(load(plain.folder), plain)
    assert "Eightfold" not in caplog.text

    per_row = write_tiny(tmp_path / "per row", fmt="modelopt-channel")
    assert not prepared_modules(transformers.AutoModelForCausalLM.from_pretrained(per_row.folder))
    assert "without Eightfold's kernels. Its weights are not block-FP8." in caplog.text


Q = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


def unquantize_one_expert(tensors):
    tensors[f"{EXPERT}.weight"] = tensors[f"{EXPERT}.weight"].float()
    del tensors[f"{EXPERT}.weight_scale_inv"]


def cast_codes(part):
    def cast(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items() if part in name})

    return cast


def remove_q(tensors):
    del tensors[f"{Q}.weight"], tensors[f"{Q}.weight_scale_inv"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{Q}.weight_scale_inv"), "its scale .* is missing"),
        (lambda tensors: tensors.pop(f"{EXPERT}.weight"), "is missing from the checkpoint"),
        (lambda tensors: tensors[f"{Q}.weight"].view(torch.uint8).fill_(0x7F), "holds NaN"),
        (lambda tensors: tensors.update({f"{Q}.pre_quant_scale": torch.ones(192)}), "does not use"),
        (lambda tensors: tensors.update({f"{Q}.weight": torch.ones(192, 96).char()}), "is I8"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(192).to(FP8)}), "OlmoeRMSNorm"),
        (unquantize_one_expert, "Only some weights of the experts"),
        (cast_codes(Q), "q_proj.weight' is BF16, not FP8, but has the scale"),
        (cast_codes(".experts."), "experts.0.down_proj.weight' is BF16, not FP8"),
        (lambda tensors: tensors.pop(f"{Q}.weight"), "q_proj.weight' is missing, but has the scale"),
        (remove_q, "q_proj.weight' is missing from"),
        (lambda tensors: tensors.pop("model.norm.weight"), "'model.norm.weight' is missing from"),
        (lambda tensors: tensors["model.norm.weight"][3].fill_(torch.nan), "norm.weight' is not finite"),
    ],
)
def test_checkpoints_that_cannot_be_served(damage, message, tmp_path):
    write_tiny(tmp_path, "olmoe", "block", **OLMOE).edit_tensors(damage)
    with pytest.raises(EightfoldError, match=message):
        load(tmp_path)


def test_offloading_and_saving_are_refused(olmoe, tmp_path, caplog):
    config = transformers.AutoConfig.from_pretrained(olmoe.folder)
    with pytest.raises(EightfoldError, match="offloaded"):
        modeling_utils.get_hf_quantizer(config, None, {"model": 0, "lm_head": "cpu"})
    with pytest.raises(ValueError, match="not serializable"):
        load(olmoe.folder).save_pretrained(tmp_path)
    assert "save_pretrained cannot write Eightfold's FP8 modules" in caplog.text


def test_other_versions_of_transformers(monkeypatch, caplog):
    monkeypatch.setattr("transformers.__version__", "5.99.0.dev0")
    enable()
    assert "and this is 5.99.0.dev0" in caplog.text
    monkeypatch.delattr(modeling_utils, "get_hf_quantizer")
    with pytest.raises(EightfoldError, match=r"cannot serve 5\.99\.0\.dev0: .*get_hf_quantizer"):
        enable()
    for version in ("5.0.0", "6.0.0"):
        monkeypatch.setattr("transformers.__version__", version)
        with pytest.raises(EightfoldError, match=f"cannot serve {version}"):
            enable()
