"""`doctor`, `tune` and dummy weights have the engine's sizes and problems where some modules stay 16-bit."""

import json
from copy import deepcopy
from unittest import mock

import pytest
from typer.testing import CliRunner

from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.formats import read_scheme
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.cli import app
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.trial.judge import Trials
from eightfold.dispatch.tuned import Outcome, TunedTable
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.gemm.op import LINEAR
from tests.support.engines import on_cpu, prompt_table, random_tokens
from tests.support.previews import H100, of_the_engine, of_the_preview, without_weights
from tests.support.tiny import FORMATS, FOUR_BIT, write_tiny

FIRST_MLP = [f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")]
KEPT = ("lm_head", "k_proj", *FIRST_MLP)
FULL_NAMES = ["lm_head", *FIRST_MLP, "model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.k_proj"]


def write_config(tiny, fmt, **lists):
    form = (FORMATS | FOUR_BIT)[fmt]
    if form.side_file:
        tiny.edit_config("hf_quant_config.json", quantization=form.config["quantization"] | lists)
    else:
        tiny.edit_config(quantization_config=form.config | lists)


def assert_the_config_alone_suffices(tiny, tmp_path, **options):
    config_only = without_weights(tiny.folder, tmp_path / "config")
    assert of_the_preview(config_only, **options) == of_the_engine(tiny.folder, **options)


@pytest.mark.parametrize(
    ("fmt", "key", "entries"),
    [
        ("block", "modules_to_not_convert", [*FULL_NAMES, "model.layers.1.mlp.gate"]),
        ("block", "modules_to_not_convert", ["model.layers.0.mlp", "model.layers.*.self_attn.k_proj"]),
        ("block", "extra_config", {r".*layers\.0\.mlp.*": {"bits": 16}, ".*k_proj": {"bits": 16}}),
        ("autofp8", "ignored_layers", FULL_NAMES),
        ("fbgemm", "modules_to_not_convert", FULL_NAMES),
        ("ct-tensor", "ignore", FULL_NAMES),
        ("ct-block", "ignore", ["re:.*k_proj$", r"re:model\.layers\.0\.mlp", "re:mlp", "re:.*mlp.gate$"]),
        ("modelopt-side-file", "exclude_modules", ["model.layers.0.mlp*", "*k_proj"]),
        ("modelopt-block", "ignore", FULL_NAMES),
        ("quark-channel", "exclude", ["*.layers.0.mlp.*", "re:.*k_proj"]),
        ("quark-tensor", "layer_quant_config", {"*.0.mlp.*": {"weight": None}, "*k_proj": {}}),
        ("nf4", "llm_int8_skip_modules", ["lm_head", "model.layers.0.mlp", "k_proj"]),
    ],
)
def test_every_formats_ignore_list(fmt, key, entries, tmp_path):
    tiny = write_tiny(tmp_path / "model", fmt=fmt, keep=KEPT)
    write_config(tiny, fmt, **{key: entries})
    assert_the_config_alone_suffices(tiny, tmp_path)


@pytest.mark.parametrize("fmt", ["nf4", "fp4-single"])
def test_a_4_bit_checkpoint_finds_what_was_tuned_from_its_config(fmt, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(FOUR_BIT[fmt], "blocksize", 64)
    tiny = write_tiny(tmp_path / "model", fmt=fmt)
    spec = read_spec(EngineOptions(model=tiny.folder), H100)

    def first_problem(model):
        plan = Plan(H100)
        model.bind(plan, 1, 1)
        return next(binding.problem for binding in plan if binding.op_name == "linear_4bit")

    by_config, stored = first_problem(spec.with_dummy_weights()), first_problem(spec.with_stored_weights())
    assert by_config.table != stored.table
    table, outcome = TunedTable(), Outcome("cuda_w4a16", "triton_w4a16", 2.0, 1.0, "")
    table.write(H100, LINEAR, by_config, outcome)
    assert table.read(H100, LINEAR, stored) == outcome


def test_targets_leave_other_modules_in_16_bits(tmp_path):
    tiny = write_tiny(tmp_path / "model", fmt="ct-block", keep=KEPT)
    groups = deepcopy(FORMATS["ct-block"].config["config_groups"])
    groups["group_0"]["targets"] = ["re:.*[qvo]_proj", "re:model.layers.1.mlp"]
    write_config(tiny, "ct-block", config_groups=groups)
    assert_the_config_alone_suffices(tiny, tmp_path)


def test_each_group_has_its_own_granularity():
    by_class = FORMATS["ct-tensor"].config["config_groups"]["group_0"]
    by_name = FORMATS["ct-block"].config["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]}
    config = FORMATS["ct-block"].config | {"config_groups": {"first": by_class, "second": by_name}}
    scheme = read_scheme({"quantization_config": config}, None)
    assert [scheme.quantization_of(name, 256, 512).format.block for name in FIRST_MLP] == [
        (256, 512),
        (256, 512),
        (32, 64),
    ]


@pytest.mark.parametrize("entry", ["model.layers.1.mlp.experts", "re:.*1.mlp.experts.(gate_up|down)_proj"])
def test_experts_may_be_named_together(entry, tmp_path):
    kept = [f"1.mlp.experts.{index}.{part}_proj" for index in range(6) for part in ("gate", "up", "down")]
    tiny = write_tiny(tmp_path / "model", "qwen3_moe", "block", keep=("lm_head", *kept))
    write_config(tiny, "block", modules_to_not_convert=[entry])
    assert_the_config_alone_suffices(tiny, tmp_path)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2, "rank": 1}], ids=["one rank", "two"])
def test_llama_4_with_its_prefix_and_fused_experts(options, tmp_path):
    fmt = "modelopt-side-file"
    tiny = write_tiny(tmp_path / "model", "llama4_text", fmt, keep=("lm_head", "o_proj"))
    tiny.fuse_experts(stack=lambda scales: scales[0][0, 0])
    tiny.as_multimodal()
    write_config(tiny, fmt, exclude_modules=["language_model.model.layers.*.o_proj", "vision_model*"])
    assert_the_config_alone_suffices(tiny, tmp_path, **options)
    dummy = on_cpu(tiny.folder, load_format="dummy")
    assert prompt_table(dummy, random_tokens(9)).isfinite().all()


@pytest.mark.parametrize("entries", [["re:(", "[", "", None, 7], "lm_head", {"a": 1}], ids=str)
def test_a_broken_list_names_nothing(entries, tmp_path):
    tiny = write_tiny(tmp_path / "model", fmt="block")
    write_config(tiny, "block", modules_to_not_convert=entries)
    assert_the_config_alone_suffices(tiny, tmp_path)


def test_llama_405b_quantizes_only_its_inner_mlps(tmp_path):
    hidden, width, layers = 16384, 53248, 126
    kept = [f"model.layers.{index}.self_attn.{part}_proj" for index in range(layers) for part in "qkvo"]
    kept += [f"model.layers.{index}.mlp.{part}_proj" for index in (0, 125) for part in ("gate", "up", "down")]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "quantization_config": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": kept},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    size, _ = of_the_preview(tmp_path)
    assert round(size / 2**30) == 454


@pytest.fixture
def unlisted(tmp_path):
    """Its config does not say which modules are 16-bit, nor that the head is FP8."""
    return write_tiny(tmp_path / "model", fmt="ct-tensor", keep=("k_proj", *FIRST_MLP), shards=2)


@pytest.fixture
def plans_only(monkeypatch):
    """Nothing is compiled, and no tensor may be read."""
    monkeypatch.setattr(Trials, "applies_to", lambda *_: False)
    return mock.patch.object(TensorFiles, "read", side_effect=AssertionError("a tensor was read"))


def test_doctor_goes_by_the_headers_and_reads_no_tensor(unlisted, plans_only):
    size, problems = of_the_engine(unlisted.folder, kv_cache_dtype="fp8")
    with plans_only:
        flags = ["--gpu", "h100", "--kv-cache-dtype", "fp8", "--json"]
        done = CliRunner().invoke(app, ["doctor", str(unlisted.folder), *flags], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert report["memory"]["weight_bytes"] == size
    shown = {row["problem"] for row in report["plan"] if row["op"] == "linear"}
    assert shown == {f"{problem.describe()}, bfloat16" for op, problem in problems if op == "linear"}


def test_tune_goes_by_the_headers_and_reads_no_tensor(unlisted, plans_only, monkeypatch):
    tuner = mock.MagicMock()
    monkeypatch.setattr("eightfold.bench.tuning.Tuner", tuner)
    monkeypatch.setattr("eightfold.dispatch.hardware.cards.find_device", lambda *_: H100)
    with plans_only:
        CliRunner().invoke(app, ["tune", str(unlisted.folder)], catch_exceptions=False)
    plan = tuner.call_args.args[0]
    _, problems = of_the_engine(unlisted.folder)
    assert {(binding.op.name, binding.problem) for binding in plan} == problems


def test_with_dummy_weights_the_config_decides(unlisted, tmp_path):
    by_config = of_the_preview(without_weights(unlisted.folder, tmp_path / "config"))
    assert of_the_preview(unlisted.folder, load_format="dummy") == by_config
    assert of_the_preview(unlisted.folder) != by_config


def test_weights_that_the_engine_would_refuse_are_named(unlisted, tmp_path, caplog):
    (unlisted.folder / "model-00001.safetensors").write_bytes(b"cut short")
    by_config = of_the_preview(without_weights(unlisted.folder, tmp_path / "config"))
    assert of_the_preview(unlisted.folder) == by_config
    (message,) = caplog.messages
    assert "Going by the config alone" in message and "model-00001.safetensors is truncated" in message


def test_a_hub_models_weights_are_not_downloaded(unlisted, tmp_path):
    snapshot = without_weights(unlisted.folder, tmp_path / "snapshot")
    with mock.patch.object(ModelFiles, "_download", return_value=snapshot) as download:
        assert of_the_preview("maker/model") == of_the_preview(snapshot)
    asked_for = [name for call in download.call_args_list for name in call.args[0]]
    assert "config.json" in asked_for
    assert not any(name.endswith(".safetensors") for name in asked_for)
