"""The Python API, as a user meets it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from eightfold import EightfoldError, SamplingParams
from tests.support.engines import generate, greedy, on_cpu, random_tokens
from tests.support.internals import context_length, pages_in_use
from tests.support.tiny import EOS, VOCABULARY, write_tiny

PROMPT = random_tokens(10)


def complete(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | params))[0].outputs[0]


def test_every_form_of_prompt(llm):
    ids = llm.get_tokenizer().encode("héllo")
    forms = [
        "héllo",
        {"prompt": "héllo"},
        {"prompt_token_ids": ids},
        {"prompt_token_ids": np.array(ids)},
        ids,
    ]
    outputs = llm.generate(forms, greedy(12))
    assert [output.prompt for output in outputs] == ["héllo", "héllo", None, None, None]
    assert len({output.request_id for output in outputs}) == 5
    for output in outputs:
        (answer,) = output.outputs
        assert output.finished and output.prompt_token_ids == ids and answer.finish_reason == "length"
        assert answer.token_ids == outputs[0].outputs[0].token_ids
        assert answer.text == llm.get_tokenizer().decode(answer.token_ids, skip_special_tokens=True)
    assert llm.generate([]) == []


def test_logprobs_are_the_models_own(llm, tiny):
    params = SamplingParams(max_tokens=4, temperature=1.7, logit_bias={9: 100}, logprobs=3, prompt_logprobs=2)
    (output,) = llm.generate(PROMPT, params)
    answer, table = output.outputs[0], tiny.logprobs([*PROMPT, 9, 9, 9])
    assert answer.token_ids == [9] * 4 and output.prompt_logprobs[0] is None
    tokens, found = PROMPT[1:] + answer.token_ids, output.prompt_logprobs[1:] + answer.logprobs
    for position, (token, entries, row) in enumerate(zip(tokens, found, table, strict=True)):
        assert next(iter(entries)) == token
        assert set(entries) == {token, *row.topk(2 if position < 9 else 3).indices.tolist()}
        for other, entry in entries.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-3)
            assert entry.rank == (row > row[other]).sum() + 1
    assert answer.cumulative_logprob == pytest.approx(table[9:, 9].sum().item(), abs=1e-3)
    assert answer.logprobs[0][9].decoded_token == "*"


def test_n_completions_differ_and_follow_the_seed(llm):
    def sample(seed):
        (output,) = llm.generate(PROMPT, SamplingParams(n=3, seed=seed, ignore_eos=True))
        assert [answer.index for answer in output.outputs] == [0, 1, 2]
        return [tuple(answer.token_ids) for answer in output.outputs]

    assert sample(4) == sample(4) != sample(40)
    assert len(set(sample(4) + sample(None) + sample(None))) == 9


def test_ways_to_stop(llm):
    star, eos = {"logit_bias": {9: 100}}, {"logit_bias": {EOS: 100, 9: 50}}
    for params, expected in [
        (eos, ([EOS], "", "stop", None)),
        (eos | {"min_tokens": 2}, ([9, 9, EOS], "**", "stop", None)),
        (eos | {"ignore_eos": True, "max_tokens": 2}, ([EOS] * 2, "", "length", None)),
        (
            eos | {"ignore_eos": True, "max_tokens": 1, "skip_special_tokens": False},
            ([EOS], "<|end|>", "length", None),
        ),
        (star | {"stop_token_ids": [9]}, ([9], "", "stop", 9)),
        (star | {"stop": "***"}, ([9] * 3, "", "stop", "***")),
        (star | {"stop": "*", "min_tokens": 3}, ([9] * 4, "***", "stop", "*")),
        (star | {"stop": "***", "max_tokens": 2}, ([9] * 2, "**", "length", None)),
        (star | {"max_tokens": 2, "detokenize": False}, ([9] * 2, "", "length", None)),
    ]:
        answer = complete(llm, **params)
        assert (answer.token_ids, answer.text, answer.finish_reason, answer.stop_reason) == expected


@pytest.mark.parametrize("max_tokens", [None, 10**12])
def test_output_ends_with_the_context(max_tokens, tiny):
    answer = complete(on_cpu(tiny.folder, max_model_len=16), max_tokens=max_tokens, ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (6, "length")


def test_generation_config_gives_defaults_and_end_tokens(tmp_path):
    tiny = write_tiny(tmp_path)
    tiny.edit_config(
        "generation_config.json", top_k=1, temperature=0.6, max_new_tokens=5, eos_token_id=[259, 260]
    )
    llm = on_cpu(tmp_path)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, temperature=0.6, max_tokens=5)
    assert generate(llm, [PROMPT], None) == [tiny.greedy(PROMPT, 5)]
    assert generate(llm, [PROMPT], SamplingParams(ignore_eos=True)) != [tiny.greedy(PROMPT, 16)]
    assert complete(llm, logit_bias={260: 100}).token_ids == [260]
    assert complete(llm, logit_bias={EOS: 10**400}, max_tokens=2).token_ids == [EOS, EOS]
    assert on_cpu(tmp_path, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_chat(llm):
    hello = [{"role": "user", "content": [{"type": "text", "text": "{{ 1 + 1 }}"}]}]
    (output,) = llm.chat(hello, greedy(4), chat_template_kwargs={"opening": "So"})
    assert output.prompt == "<user>{{ 1 + 1 }}<|end|><assistant>So"
    assert (
        output.outputs[0].token_ids == complete(llm, output.prompt, max_tokens=4, ignore_eos=True).token_ids
    )
    good, *bad = llm.chat(
        [hello, [{"content": "x"}], [{"role": "user", "content": [{"type": "image"}]}], []], greedy(1)
    )
    assert good.error is None and all(output.error for output in bad)


BAD_REQUESTS = [
    ("", {}, "empty"),
    ({"prompt_token_ids": []}, {}, "empty"),
    ({"prompt_token_ids": [1, VOCABULARY]}, {}, f"{VOCABULARY} in the prompt"),
    ({"prompt_token_ids": [-1]}, {}, "-1 in the prompt"),
    ({"prompt_token_ids": [1.5]}, {}, "integers"),
    ({"prompt_token_ids": [1] * 512}, {}, "512 tokens"),
    ({"prompt": "x", "multi_modal_data": 1}, {}, "multi_modal_data"),
    ("x" * 10**7, {}, "characters"),
    ("a\ud800", {}, "Unicode"),
    (None, {}, "must be text"),
    ("x", {"logit_bias": {VOCABULARY: 1}}, "in logit_bias"),
    ("x", {"stop_token_ids": [2**40]}, "in stop_token_ids"),
    ("x", {"logprobs": 999}, "logprobs is 999"),
]


@pytest.mark.parametrize(
    ("prompt", "params", "message"), BAD_REQUESTS, ids=[case[2] for case in BAD_REQUESTS]
)
def test_a_bad_request_fails_alone(prompt, params, message, llm, tiny):
    with pytest.raises(EightfoldError, match=message):
        llm.generate([prompt], greedy(3, **params))
    first, bad, last = llm.generate([PROMPT, prompt, PROMPT], [greedy(3), greedy(3, **params), greedy(3)])
    assert message in str(bad.error) and bad.outputs[0].finish_reason == "error"
    assert first.outputs[0].token_ids == last.outputs[0].token_ids == tiny.greedy(PROMPT, 3)


@pytest.mark.parametrize("params", [{}, {"prompt_logprobs": 1, "n": 2}], ids=str)
def test_logits_that_are_not_finite_fail_their_request_and_give_no_text(params, tmp_path):
    tiny = write_tiny(tmp_path, tokenizer=True)
    tiny.edit_tensors(lambda tensors: tensors["model.embed_tokens.weight"][270].fill_(torch.inf))
    llm = on_cpu(tmp_path)
    bad, good = llm.generate([[270, 1], PROMPT], greedy(5, **params))
    assert "not finite" in str(bad.error) and bad.finished and bad.outputs[0].text == ""
    assert good.outputs[0].token_ids == tiny.greedy(PROMPT, 5)
    assert pages_in_use(llm) == 0
    assert "float16" not in str(bad.error)
    with pytest.raises(EightfoldError, match="In float16 an activation may have overflowed"):
        on_cpu(tmp_path, dtype="float16").generate([[270, 1]], greedy(5, **params))


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("nan")}},
        {"ignore_eos": "no"},
        {"temprature": 1},
    ],
    ids=str,
)
def test_bad_sampling_parameters_are_named(params):
    with pytest.raises(EightfoldError, match=next(iter(params))):
        SamplingParams(**params)


def test_parameters_changed_after_construction_are_checked(llm):
    params = SamplingParams()
    params.top_p = 2
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("x", params)
    with pytest.raises(EightfoldError, match="2 prompts but 1"):
        llm.generate(["x", "y"], [greedy(1)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 9}, "Did you mean 'max_model_len'"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"quantization": "gguf"}, "'gguf' is not supported"),
        ({"quantization": "quark"}, "the checkpoint is fp8"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_model_len": 513}, "limit is 512"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "Try --max-model-len 32"),
        ({"kv_cache_memory_bytes": 2**60}, "smaller --kv-cache-memory-bytes"),
        ({"hf_overrides": "{"}, "not valid JSON"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, message, tiny):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tiny.folder, **options)


def test_a_small_cache_shortens_the_default_context_with_a_notice(tiny, caplog):
    llm = on_cpu(tiny.folder, num_gpu_blocks_override=2)
    assert "limited to 32 tokens" in caplog.text
    assert len(complete(llm, max_tokens=None, ignore_eos=True).token_ids) == 22


def test_without_a_tokenizer(tiny):
    with on_cpu(tiny.folder, skip_tokenizer_init=True, dtype=torch.bfloat16) as llm:
        assert complete(llm, logprobs=0).text == ""
        for prompt, params in (("x", {}), (PROMPT, {"stop": "x"})):
            with pytest.raises(EightfoldError, match="tokenizer"):
                complete(llm, prompt, **params)
    with pytest.raises(EightfoldError, match="closed"):
        llm.generate(PROMPT)


def test_the_cpu_path_imports_no_triton(tiny):
    script = (
        "import sys, eightfold, eightfold.ops;"
        "eightfold.LLM(sys.argv[1], device='cpu', skip_tokenizer_init=True).generate([1, 2]);"
        "assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny.folder], check=True)


def test_loading_a_tokenizer_imports_no_compiler(tiny):
    script = (
        "import sys, eightfold;"
        "eightfold.LLM(sys.argv[1], device='cpu').generate('hi');"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny.folder], check=True)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("outputs", "RequestOutput"),
        ("outputs", "CompletionOutput"),
        ("outputs", "Logprob"),
        ("sampling_params", "SamplingParams"),
        ("lora_request", "LoRARequest"),
        ("compilation_config", "CompilationConfig"),
        ("compilation_config", "PassConfig"),
    ],
)
def test_pickles_of_the_first_release_find_their_classes(module, name):
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).__name__ == sys.argv[1]"
    pickled_class = f"ceightfold.engine.{module}\n{name}\n.".encode()
    subprocess.run([sys.executable, "-c", script, name], input=pickled_class, check=True)


def test_tokenizer_json_wins_over_the_class_that_is_named_beside_it(tmp_path):
    write_tiny(tmp_path, tokenizer=True).edit_config(
        "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast"
    )
    tokenizer = on_cpu(tmp_path).get_tokenizer()
    ids = tokenizer.encode("a b\n")
    assert len(ids) == 4 and tokenizer.decode(ids) == "a b\n"


def test_a_callers_autocast_changes_nothing(llm, tiny):
    with torch.autocast("cpu"):
        assert generate(llm, [PROMPT], greedy(5)) == [tiny.greedy(PROMPT, 5)]


@pytest.mark.parametrize(
    ("given", "context"), [("0.1k", 100), ("0.25K", 256), ("77", 77), (-1, 512), ("auto", 512)]
)
def test_lengths_as_vllm_spells_them(given, context, tiny):
    assert context_length(on_cpu(tiny.folder, max_model_len=given, enable_prefix_caching=None)) == context


def test_each_request_gets_as_many_logprobs_as_it_asked_for(llm):
    outputs = llm.generate([PROMPT] * 4, [greedy(1, logprobs=top) for top in (2, None, -1, 0)])
    found = [output.outputs[0].logprobs for output in outputs]
    assert [positions and len(positions[0]) for positions in found] == [2, None, VOCABULARY, 1]
