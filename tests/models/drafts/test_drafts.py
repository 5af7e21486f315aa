"""Each method makes the drafts that plain PyTorch makes, and leaves the output the target's."""

import pytest

from eightfold import SamplingParams
from tests.support.adapters import write_adapter
from tests.support.drafts import always, draft_counts, poison_caches, recorded_drafts
from tests.support.engines import generate, greedy, on_cpu, on_kernels, random_tokens
from tests.support.forking import forked_ranks
from tests.support.internals import graph_count, model_of, pages_in_use, preemptions, runner_of
from tests.support.tiny import FP8, write_tiny
from tests.support.tiny_drafts import add_mtp, write_dflash, write_draft_model, write_eagle3

METHODS = ["mtp", "eagle3", "dflash", "draft_model"]
# With so few tokens, even a random draft is often right.
FEW_TOKENS = {"vocab_size": 6, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
STEM = [token % 6 for token in random_tokens(60)]
PROMPTS = [[*STEM[:length], 1] for length in (60, 47, 31, 0)]
PARAMS = [
    greedy(20, logprobs=2),
    SamplingParams(seed=1, top_p=0.9, max_tokens=21, ignore_eos=True),
    SamplingParams(seed=2, frequency_penalty=0.5, min_tokens=15, max_tokens=20),
    greedy(18),
]


def write_pair(folder, method, family=None, fmt=None, **changes):
    """A target, and a draft for it."""
    family = family or ("qwen3_5_text" if method == "mtp" else "llama")
    tiny = write_tiny(folder / "target", family, fmt, **changes)
    if method == "mtp":
        return tiny, add_mtp(tiny, family, **changes)
    if method == "draft_model":
        return tiny, write_draft_model(folder / "draft", **changes)
    return tiny, {"eagle3": write_eagle3, "dflash": write_dflash}[method](folder / "draft", tiny)


def assert_drafts_match(llm, draft, prompt, count=3, tokens=6):
    seen = recorded_drafts(llm)
    text = prompt + generate(llm, [prompt], greedy(tokens))[0]
    steps = [(position, drafts) for position, drafts in seen if position < len(text)]
    assert steps and steps == [(position, draft.drafts(text[: position + 1], count)) for position, _ in steps]
    return text


def drafting(tiny, draft, method=None, count=3, **options):
    """The prompt goes in chunks."""
    config = always(count, method, model=draft.folder)
    return on_cpu(tiny.folder, speculative_config=config, **{"max_num_batched_tokens": 13} | options)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_mtp(family, tmp_path):
    tiny, draft = write_pair(tmp_path, "mtp", family)
    assert_drafts_match(drafting(tiny, draft, "mtp"), draft, random_tokens(30), tokens=3)


@pytest.mark.parametrize(
    ("family", "write", "options"),
    [
        ("qwen3_moe", write_eagle3, {"taps": [0, 1, 2], "width": 100, "qk_norm": True, "fc_norm": True}),
        ("gemma3_text", write_eagle3, {"speculators": True, "windows": [9], "norm_output": True}),
        (
            "deepseek_v3",
            write_eagle3,
            {"speculators": True, "windows": [0, 9], "norm_before_residual": False},
        ),
        ("qwen3_5_text", write_eagle3, {"hidden": 64, "norm_before_fc": True, "norm_before_residual": True}),
        ("gemma3_text", write_dflash, {"taps": [1, 2], "windows": [9, 0]}),
        ("gemma3_text", write_dflash, {"speculators": True, "windows": [0, 999]}),
        ("qwen3_moe", write_dflash, {"speculators": True, "hidden": 64, "width": 100, "taps": [2, 1]}),
        ("llama", write_dflash, {"speculators": True, "windows": [9], "sliding_window_non_causal": True}),
        ("llama", write_dflash, {"speculators": True, "sample_from_anchor": True}),
    ],
)
def test_the_options_of_a_head(family, write, options, tmp_path):
    deeper = {"num_hidden_layers": 3} if family == "qwen3_moe" else {}
    if family == "gemma3_text":
        deeper = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    tiny = write_tiny(tmp_path / "target", family, **deeper)
    draft = write(tmp_path / "draft", tiny, **options)
    assert_drafts_match(drafting(tiny, draft), draft, random_tokens(30), tokens=4)


@pytest.mark.parametrize("method", METHODS)
def test_the_cache_stays_right_through_acceptance_and_steps_without_drafts(method, tmp_path):
    tiny, draft = write_pair(tmp_path, method, **FEW_TOKENS)
    lengths = {"num_speculative_tokens_per_batch_size": [(1, 1, 2), (2, 9, 0)]}
    llm = on_cpu(tiny.folder, speculative_config=always(2, method, model=draft.folder, **lengths))
    seen = recorded_drafts(llm)
    prompt = STEM[:9]
    text = prompt + generate(llm, [prompt, [2]], [greedy(24, logit_bias={0: -9}), greedy(8)])[0]
    steps = [(position, drafts) for position, drafts in seen if position < len(text)]
    assert steps[0][0] > 15
    assert steps == [(position, draft.drafts(text[: position + 1], 2)) for position, _ in steps]


def assert_same_output(llm, expected, lora=None):
    for ours, theirs in zip(llm.generate(PROMPTS, PARAMS, lora_request=lora), expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            theirs.outputs[0].cumulative_logprob, abs=0.01
        )
    counts = draft_counts(llm)
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_same_output_with_adapters_an_fp8_cache_prefix_reuse_and_preemption(method, tmp_path):
    tiny, draft = write_pair(tmp_path, method, **FEW_TOKENS)
    loras = [None, None, write_adapter(tmp_path / "adapter", tiny).request, None]
    options = {"enable_lora": True, "kv_cache_dtype": "fp8", "max_num_batched_tokens": 23}
    expected = on_cpu(tiny.folder, **options).generate(PROMPTS, PARAMS, lora_request=loras)
    llm = drafting(tiny, draft, method, num_gpu_blocks_override=9, **options)
    poison_caches(llm, 9)
    seen = recorded_drafts(llm)
    for _ in range(2):
        assert_same_output(llm, expected, loras)
    assert min(min(drafts) for _, drafts in seen) >= 0  # no draft has read an entry that was never written
    assert preemptions(llm) > 0 and pages_in_use(llm) == 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v32"])
def test_a_target_that_drafts_for_itself_accepts_everything(family, tmp_path):
    tiny = write_tiny(tmp_path, family)
    llm = on_cpu(tiny.folder, speculative_config=always(4, "draft_model", model=tiny.folder))
    prompts = [random_tokens(33), random_tokens(1)]
    assert generate(llm, prompts, greedy(16)) == generate(on_cpu(tiny.folder), prompts, greedy(16))
    counts = draft_counts(llm)
    assert counts["accepted_tokens"] == counts["draft_tokens"] >= 24


@pytest.mark.parametrize(("target_size", "draft_size"), [(6, 40), (40, 6)])
def test_vocabularies_may_differ_in_padding(target_size, draft_size, tmp_path):
    tiny = write_tiny(tmp_path / "target", **FEW_TOKENS | {"vocab_size": target_size})
    draft = write_draft_model(tmp_path / "draft", **FEW_TOKENS | {"vocab_size": draft_size})
    llm = drafting(tiny, draft)
    seen = recorded_drafts(llm)
    prompt = [1, target_size - 1, 2]
    assert generate(llm, [prompt], greedy(8)) == [tiny.greedy(prompt, 8)]
    assert max(max(drafts) for _, drafts in seen) < 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("mtp", {"enable_expert_parallel": True}),
        ("eagle3", {"compilation_config": {"pass_config": {"enable_sp": True}}}),
        ("dflash", {"compilation_config": {"pass_config": {"fuse_gemm_comms": True}}}),
        ("draft_model", {}),
    ],
)
def test_on_two_ranks(method, options, tmp_path):
    tiny, draft = write_pair(tmp_path, method, "qwen3_next" if method == "mtp" else None)
    if method == "draft_model":  # the ranks cannot split it, so each has all of it
        draft = write_draft_model(tmp_path / "odd", num_attention_heads=3, num_key_value_heads=1)
    prompt = random_tokens(15)
    with forked_ranks(), drafting(tiny, draft, method, tensor_parallel_size=2, **options) as llm:
        assert assert_drafts_match(llm, draft, prompt, tokens=4) == prompt + tiny.greedy(prompt, 4)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_in_cuda_graphs(method, gpu, tmp_path, caplog):
    tiny, draft = write_pair(tmp_path, method, **FEW_TOKENS)
    config = always(3, method, model=draft.folder)
    on_the_cpu = on_cpu(tiny.folder, speculative_config=config, max_num_seqs=8, max_num_batched_tokens=64)
    expected = on_the_cpu.generate(PROMPTS, PARAMS)
    llm = on_kernels(tiny.folder, gpu, dtype="float32", speculative_config=config)
    assert graph_count(llm) > 0 and len(runner_of(llm).drafter.graphs) > 0 and "canary" not in caplog.text
    assert_same_output(llm, expected)
    # The FP8 copy of a borrowed head may change a few drafts.
    accepted = draft_counts(on_the_cpu)["accepted_tokens"]
    assert draft_counts(llm)["accepted_tokens"] == pytest.approx(accepted, rel=0.2, abs=2)


@pytest.mark.slow
def test_on_the_kernels_a_borrowed_head_has_an_fp8_copy(device, tmp_path):
    tiny = write_tiny(tmp_path / "target", "qwen3", num_hidden_layers=1, **FEW_TOKENS)
    draft = write_dflash(tmp_path / "draft", tiny, taps=[0], windows=[0], speculators=True)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "enforce_eager": True}
    config = always(2, model=draft.folder, method=None)
    llm = on_kernels(tiny.folder, device, dtype="float32", speculative_config=config, **options)
    assert assert_drafts_match(llm, draft, [3, 1, 4], count=2, tokens=3)[3:] == tiny.greedy([3, 1, 4], 3)
    assert model_of(llm).proposer._head._head._linear.weights[0].values.dtype == FP8
