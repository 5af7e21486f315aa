"""Finding a draft and its method, counting its memory, and refusing one that does not fit."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from eightfold import EightfoldError
from eightfold.checkpoint.stored import StoredWeights
from eightfold.config.engine_options import EngineOptions
from eightfold.engine.startup.model_spec import read_spec
from tests.support.drafts import always, draft_counts
from tests.support.engines import generate, greedy, on_cpu
from tests.support.previews import H100, of_the_engine, of_the_preview, without_weights
from tests.support.tiny import VOCABULARY, Tiny, write_tiny
from tests.support.tiny_drafts import add_mtp, write_dflash, write_draft_model, write_eagle3


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A target with an MTP layer, and beside it a draft of each kind."""
    root = tmp_path_factory.mktemp("drafts")
    tiny = write_tiny(root / "target", "qwen3_5_text", tokenizer=True)
    add_mtp(tiny, "qwen3_5_text")
    write_eagle3(root / "eagle3", tiny, width=100)
    write_eagle3(root / "speculators", tiny, speculators=True)
    write_dflash(root / "dflash", tiny)
    write_draft_model(root / "draft_model", tokenizer=True)
    return root


def spec_of(root, **config):
    return read_spec(EngineOptions(model=root / "target", speculative_config=config), H100)


def config_for(root, method, **rest):
    return always(2, method, model=None if method == "mtp" else root / method, **rest)


def copy_of(root, name, tmp_path):
    return Tiny(shutil.copytree(root / name, tmp_path / name), None)


@pytest.mark.parametrize(
    ("name", "given", "method", "drafts"),
    [
        ("target", None, "mtp", 1),
        ("eagle3", 5, "eagle3", 5),
        ("speculators", None, "eagle3", 2),
        ("dflash", None, "dflash", 3),
        ("dflash", 7, "dflash", 7),
        ("draft_model", 4, "draft_model", 4),
    ],
)
def test_the_model_implies_the_method_and_a_default_length(name, given, method, drafts, root):
    config = spec_of(root, model=root / name, num_speculative_tokens=given).draft.config
    assert (config.method, config.max_draft_tokens) == (method, drafts)


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "draft_model"])
def test_dummy_weights_need_only_the_configs(method, root, tmp_path):
    bare = without_weights(root, tmp_path / "bare")
    llm = on_cpu(bare / "target", load_format="dummy", speculative_config=config_for(bare, method))
    expected = generate(on_cpu(bare / "target", load_format="dummy"), [[1, 2, 3]], greedy(4))
    assert generate(llm, [[1, 2, 3]], greedy(4)) == expected and draft_counts(llm)["drafts"] > 0


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "draft_model"])
def test_doctor_counts_the_weights_and_the_cache(method, root, tmp_path):
    config = config_for(root, method)
    size, problems = of_the_engine(root / "target", speculative_config=config)
    bare = without_weights(root, tmp_path / "bare")
    assert of_the_preview(root / "target", speculative_config=config) == (size, problems)
    assert of_the_preview(bare / "target", speculative_config=config_for(bare, method)) == (size, problems)

    stored = load_file(root / ("target" if method == "mtp" else method) / "model.safetensors")
    start = "mtp." if method == "mtp" else ""
    own = sum(2 * each.numel() for name, each in stored.items() if re.match(f"{start}.*weight", name))
    fp8_head = VOCABULARY * 192 + 4 * 3 * 2 if method in ("mtp", "dflash") else 0
    assert size == of_the_engine(root / "target")[0] + own + fp8_head
    full, _ = spec_of(root, **config).with_dummy_weights().cache_groups
    assert full.layers == (2 if method in ("mtp", "eagle3") else 3)


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "draft_model"])
def test_quantization_applies_to_the_draft_alone(method, root):
    plain, quantized = (
        spec_of(root, **config_for(root, method, quantization=name)).with_stored_weights()
        for name in (None, "fp8")
    )
    assert 0 < plain.proposer.size - quantized.proposer.size == plain.size - quantized.size


def test_a_subfolder_of_the_model_or_of_a_revision_on_the_hub(root, tmp_path, monkeypatch):
    target = copy_of(root, "target", tmp_path)
    shutil.copytree(root / "dflash", target.folder / "heads")
    assert spec_of(tmp_path, subfolder="heads").with_stored_weights().speculation.method == "dflash"

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--drafts"
    for revision, name, commit in (("main", "dflash", "a" * 40), ("older", "speculators", "b" * 40)):
        shutil.copytree(root / name, repository / "snapshots" / commit / "heads")
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
    for revision, method in ((None, "dflash"), ("older", "eagle3")):
        spec = spec_of(root, model="owner/drafts", subfolder="heads", revision=revision)
        assert spec.with_stored_weights().speculation.method == method


@pytest.mark.parametrize("name", ["eagle3", "speculators", "dflash"])
def test_a_draft_in_the_place_of_the_model_is_refused(name, root):
    with pytest.raises(EightfoldError, match=r"is a draft \(\w+\), which cannot run alone"):
        read_spec(EngineOptions(model=root / name), H100)


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        ({"method": "ngram", "model": "some/draft", "quantization": "fp8"}, ["model, quantization"]),
        ({"method": "mtp", "prompt_lookup_max": 4}, ["prompt_lookup_max"]),
        ({"method": "mtp", "revision": "older", "quantization": "fp8"}, ["revision"]),
        ({"model": "[ngram]", "prompt_lookup_max": 4, "disable_by_batch_size": 8}, []),
    ],
)
def test_keys_of_another_method_get_a_notice(config, ignored, root, caplog):
    spec_of(root, num_speculative_tokens=2, **config)
    assert re.findall(r"ignores these keys of speculative_config: (.*)\.", caplog.text) == ignored


@pytest.mark.parametrize(("given", "length", "is_cut"), [(None, 3, False), (5, 3, False), (2, 2, True)])
def test_the_table_of_lengths_is_cut_only_on_request_and_with_a_notice(given, length, is_cut, root, caplog):
    table = {"num_speculative_tokens_per_batch_size": [[1, 8, 3]]}
    config = spec_of(root, method="mtp", num_speculative_tokens=given, **table).draft.config
    assert config.fixed_length(1) == length and ("limits them to 2" in caplog.text) == is_cut


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_an_ordinary_model_under_another_method_is_pointed_to_draft_model(method, root):
    with pytest.raises(EightfoldError, match="use the method draft_model"):
        spec_of(root, **always(2, method, model=root / "draft_model")).with_stored_weights()


@pytest.mark.parametrize("name", ["target", "eagle3"])
def test_doctor_says_that_a_pickle_would_be_refused(name, root, tmp_path, caplog):
    bare = without_weights(root, tmp_path / "bare")
    config = config_for(bare, "eagle3")
    of_the_preview(bare / "target", speculative_config=config)
    assert "would refuse" not in caplog.text
    (bare / name / "pytorch_model.bin").touch()
    of_the_preview(bare / "target", speculative_config=config)
    assert re.search(f"would refuse these weights: .*{name}' has no .safetensors.*Pickled", caplog.text)


def test_a_draft_without_weights_gets_no_command_to_convert_them(root, tmp_path):
    bare = without_weights(root / "eagle3", tmp_path / "bare")
    with pytest.raises(EightfoldError, match="nor any other weights") as refusal:
        spec_of(root, **always(2, "eagle3", model=bare)).with_stored_weights()
    assert "pytorch_model.bin" not in str(refusal.value)


@pytest.fixture
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr(StoredWeights, "_on_device", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3", {"target_hidden_size": 64}, "hidden size of 64, and the model's is 192"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": None}, r"layers \[2, 1, -1\], but the model has 2"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"'fc.weight' has shape \[192, 576\]"),
        ("eagle3", {"vocab_size": 32000}, "vocabulary has 32000 tokens, and the model's has 272"),
        ("eagle3", {"draft_vocab_size": 999}, "exceeds vocab_size"),
        ("eagle3", {"norm_before_fc": True}, "'input_norm.weight' is missing"),
        ("speculators", {"speculators_model_type": "dspark"}, "method 'dspark' is not supported"),
        ("speculators", {"transformer_layer_config": 3}, "transformer_layer_config must be an object"),
        ("dflash", {"architectures": ["Qwen3DSparkModel"]}, "method 'dspark' is not supported"),
        ("dflash", {"num_target_layers": 36}, "a model of 36 layers, and this one has 2"),
        ("dflash", {"num_hidden_layers": 1}, "tensors that the model does not use: 'layers.1"),
        ("dflash", {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [2]}}, r"layers \[3\], but"),
        ("dflash", {"dflash_config": {"mask_token_id": 272}}, "mask_token_id is 272"),
        ("draft_model", {"vocab_size": 1000}, "vocabulary has 1000 tokens"),
        ("draft_model", {"architectures": ["EagleLlamaForCausalLM"]}, "method 'eagle' is not supported"),
        ("target", {"mtp_num_hidden_layers": 0}, "qwen3_5 model has recurrent layers"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(name, changes, cause, root, tmp_path, no_weight_is_read):
    draft = copy_of(root, name, tmp_path)
    draft.edit_config(**changes)
    with pytest.raises(EightfoldError, match=f"The draft .* cannot be used.*{cause}"):
        on_cpu(root / "target", speculative_config=always(2, None, model=draft.folder))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"model": "eagle3"}, "needs num_speculative_tokens"),
        ({"model": "eagle3", "method": "dflash"}, "that of eagle3, but the method is dflash"),
        ({"model": "eagle3", "method": "mtp"}, "uses the model's own checkpoint"),
        ({"subfolder": "absent"}, "has no config.json"),
    ],
)
def test_a_config_that_names_no_usable_draft_is_refused(config, cause, root):
    with pytest.raises(EightfoldError, match=cause):
        spec_of(root, **config | ({"model": root / config["model"]} if "model" in config else {}))


def test_a_model_without_an_mtp_layer_is_refused(tiny, tmp_path, no_weight_is_read):
    without = write_tiny(tmp_path, "glm4_moe")
    for folder, overrides, cause in (
        (tiny.folder, {}, "no MTP layer for llama"),
        (without.folder, {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        (without.folder, {"num_nextn_predict_layers": 1}, "saved without its MTP layer"),
    ):
        with pytest.raises(EightfoldError, match=cause):
            on_cpu(folder, hf_overrides=overrides, speculative_config={"method": "mtp"})


def test_another_tokenizer_of_the_same_size_is_refused(root, tmp_path):
    draft = copy_of(root, "draft_model", tmp_path)
    model = json.loads((draft.folder / "tokenizer.json").read_text())["model"]
    model["vocab"] = {token: 255 - index for token, index in model["vocab"].items()}
    draft.edit_config("tokenizer.json", model=model)
    with pytest.raises(EightfoldError, match="256 tokens differ"):
        spec_of(root, model=draft.folder, num_speculative_tokens=2)


def test_a_token_map_that_leaves_the_vocabulary_is_refused(root, tmp_path, no_weight_is_read):
    draft = copy_of(root, "eagle3", tmp_path)
    draft.edit_tensors(lambda tensors: tensors["d2t"].add_(torch.arange(100)))
    with pytest.raises(EightfoldError, match="should hold offsets"):
        on_cpu(root / "target", speculative_config=always(2, "eagle3", model=draft.folder))


@pytest.mark.slow
def test_a_pickle_is_refused_with_a_command_that_converts_it_and_no_code_is_run(root, tmp_path):
    draft = copy_of(root, "speculators", tmp_path)
    weights = draft.folder / "model.safetensors"
    torch.save(load_file(weights), draft.folder / "pytorch_model.bin")
    weights.unlink()
    (draft.folder / "config.py").write_text("raise SystemExit('config.py was run')")
    draft.edit_config(auto_map={"": "config.Eagle3SpeculatorConfig", "AutoConfig": "config.Config"})
    with pytest.raises(EightfoldError, match="Pickled weights") as refusal:
        spec_of(root, model=draft.folder).with_stored_weights()
    code = re.search(r'python -c "(.*)"', str(refusal.value))[1]
    subprocess.run([sys.executable, "-I", "-c", code], cwd=draft.folder, check=True)
    assert spec_of(root, model=draft.folder).with_stored_weights().proposer.size > 0
