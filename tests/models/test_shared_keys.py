"""Keys that every family must follow or refuse."""

import pytest
import transformers

from eightfold import EightfoldError
from eightfold.models.drafts.draft_config import read_draft_config
from eightfold.models.families import FAMILIES
from eightfold.models.fields import Fields
from eightfold.models.hf_config import read_config
from tests.support.engines import generate, greedy, on_cpu, random_tokens
from tests.support.tiny import DERIVED_FAMILIES, MOE_FAMILIES, write_tiny

ALL_FAMILIES = ["llama", "qwen2", "qwen3", *MOE_FAMILIES, *DERIVED_FAMILIES, "gpt_oss"]
QWENS = ["qwen2", "qwen3", "qwen3_moe"]
SLIDING_FAMILIES = [*QWENS, "mistral", "ministral3", "mixtral", "gemma3_text", "gemma4_text", "gpt_oss"]


def default_values(family):
    # GLM's default sizes give rope an odd number of values.
    changes = {"head_dim": 128} if family == "glm4_moe" else {}
    return transformers.AutoConfig.for_model(family, **changes).to_dict()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_bidirectional_attention_is_refused(family, tmp_path):
    write_tiny(tmp_path, family, is_causal=False)
    with pytest.raises(EightfoldError, match="is_causal False"):
        on_cpu(tmp_path)


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_a_layers_own_settings_are_refused_if_they_change_anything(family):
    values = default_values(family)
    read_config(values | {"per_layer_config": {"01": {"rms_norm_eps": values["rms_norm_eps"]}}})
    with pytest.raises(EightfoldError, match=r"rms_norm_eps 0\.5 in layer 1 of per_layer_config"):
        read_config(values | {"per_layer_config": {"01": {"rms_norm_eps": 0.5}}})
    with pytest.raises(EightfoldError, match=r"skip \['mlp'\] in layer 0 of per_layer_config"):
        read_config(values | {"per_layer_config": {"0": {"skip": ["mlp"]}}})


@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_the_count_of_kv_heads_has_transformers_default(family):
    values = default_values(family)
    expected = read_config(values).kv_heads
    del values["num_key_value_heads"]
    assert read_config(values).kv_heads == expected


def test_these_tests_cover_every_family():
    covered = {read_config(default_values(family)).family for family in ALL_FAMILIES}
    assert FAMILIES.keys() - covered == {"gemma4_unified"}  # which is Gemma 4 with other defaults


def with_layer_types(family, *layer_types):
    changes = {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types), "sliding_window": 8}
    if family in QWENS:
        changes["use_sliding_window"] = True
    return default_values(family) | changes | {"per_layer_config": None}


def windows_of(values):
    return [layer.mixer.window for layer in read_config(values).layers]


@pytest.mark.parametrize("family", SLIDING_FAMILIES)
def test_layer_types_says_which_layers_slide(family):
    assert windows_of(with_layer_types(family, "full_attention", "full_attention")) == [None, None]
    assert windows_of(with_layer_types(family, "sliding_attention", "full_attention")) == [8, None]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_layer_type_that_the_family_lacks_is_refused(family):
    kind = "conv" if family in SLIDING_FAMILIES else "sliding_attention"
    with pytest.raises(EightfoldError, match=f"layer_types has '{kind}'"):
        read_config(with_layer_types(family, kind, kind))
    with pytest.raises(EightfoldError, match=r"layer_types in config\.json .*a list"):
        read_config(default_values(family) | {"layer_types": 7})


@pytest.mark.parametrize("family", QWENS)
def test_only_an_explicit_switch_turns_off_qwens_sliding_layers(family):
    values = with_layer_types(family, "sliding_attention", "full_attention")
    assert windows_of(values | {"use_sliding_window": None}) == [8, None]
    assert windows_of(values | {"use_sliding_window": False}) == [None, None]


@pytest.mark.parametrize("family", SLIDING_FAMILIES)
def test_a_null_window_is_no_window(family):
    values = with_layer_types(family, "sliding_attention", "full_attention")
    assert windows_of(values | {"sliding_window": None}) == [None, None]


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_gemma_without_a_window_sees_the_whole_prompt(family, tmp_path):
    tiny = write_tiny(tmp_path, family, sliding_window=200)
    tiny.edit_config(sliding_window=4)
    prompt = random_tokens(60)
    llm = on_cpu(tmp_path, hf_overrides={"sliding_window": None})
    assert generate(llm, [prompt], greedy(8)) == [tiny.greedy(prompt, 8)]


def test_a_sliding_layer_needs_a_size_if_the_family_has_no_default():
    values = with_layer_types("mixtral", "sliding_attention")
    del values["sliding_window"]
    with pytest.raises(EightfoldError, match="has no sliding_window"):
        read_config(values)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_keys_that_change_the_arithmetic_are_followed_or_refused(family):
    values = default_values(family)
    changes = {
        "attn_logit_softcapping": 5.0,
        "final_logit_softcapping": 5.0,
        "swiglu_limit": 5.0,
        "swiglu_alpha": 5.0,
        "llama_4_scaling": {"beta": 0.1},
        "use_bidirectional_attention": True,
    }
    for key, value in changes.items():
        if key == "final_logit_softcapping" and family.startswith("gemma"):
            assert read_config(values | {key: value}).embedding.logit_cap == value
            continue
        with pytest.raises(EightfoldError, match=f"{key} .* is not supported"):
            read_config(values | {key: value})


@pytest.mark.parametrize("off", [None, 0])
def test_arithmetic_that_is_turned_off_is_accepted(off):
    values = default_values("llama")
    keys = ("attn_logit_softcapping", "final_logit_softcapping", "swiglu_limit")
    assert read_config(values | dict.fromkeys(keys, off)).layers == read_config(values).layers


def test_a_draft_head_of_llamas_layers_may_slide_and_cap_its_logits():
    target = read_config(default_values("llama"))
    values = with_layer_types("llama", "sliding_attention", "full_attention")
    config = Fields(values | {"final_logit_softcapping": 30.0}, "config.json")
    head = read_draft_config(config, target, context=64, qk_norm=False)
    assert [layer.mixer.window for layer in head.model.layers] == [8, None]
    with pytest.raises(EightfoldError, match="layer_types has 'conv'"):
        read_draft_config(Fields(with_layer_types("llama", "conv"), "config.json"), target, 64, qk_norm=False)
