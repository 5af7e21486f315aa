"""Python takes the engine options that `serve` takes."""

import os
import pickle
from dataclasses import asdict, replace

import pytest
from eightfold.utils import FlexibleArgumentParser
from huggingface_hub import constants

from eightfold import LLM, EightfoldError, EngineArgs, SamplingParams, StructuredOutputsParams
from eightfold.api.engine_args import options_of, read_options
from eightfold.config import vllm_flags
from eightfold.config.engine_options import EngineOptions
from tests.support.engines import greedy, on_cpu


def outcome(call, caplog):
    """The notices, or the error."""
    caplog.clear()
    try:
        call()
    except EightfoldError as error:
        return str(error)
    return caplog.messages


@pytest.mark.parametrize("value", ["1", "2"])
def test_each_of_vllms_flags_gets_the_same_words_as_a_keyword(caplog, value):
    for flag in sorted(vllm_flags.ALL):
        keyword = flag[2:].replace("-", "_")
        as_flag = outcome(lambda: vllm_flags.warn_or_reject(flag, [value]), caplog)  # noqa: B023
        as_keyword = outcome(lambda: read_options({"model": "m", keyword: int(value)}), caplog)  # noqa: B023
        assert as_flag and as_keyword == as_flag


def test_values_that_ask_for_nothing_are_accepted(caplog):
    nothing = {
        "enable_sleep_mode": False,
        "logits_processors": [],
        "kv_transfer_config": None,
        "max_num_seqs": None,
    }
    assert read_options({"model": "m", **nothing})[0] == EngineOptions(model="m")
    assert caplog.messages == ["--no-enable-sleep-mode has no effect in Eightfold."]


def test_other_spellings_as_keywords_and_as_flags():
    given = {"rope_theta": 5e5, "hf_overrides": '{"a": 1}', "kv_cache_memory": "1K"}
    flags = [f"--{name}={value}" for name, value in given.items()]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model=m", "-ep", *flags])
    for arguments in (
        EngineArgs("m", enable_expert_parallel=True, **given),
        EngineArgs.from_cli_args(parsed),
    ):
        options, _ = options_of(arguments)
        assert options.hf_overrides == {"a": 1, "rope_theta": 5e5}
        assert options.kv_cache_memory_bytes == 1024 and options.enable_expert_parallel


def test_engine_args_is_an_ordinary_dataclass(caplog):
    arguments = EngineArgs(model="m", hf_token="SECRET")
    arguments.max_model_len = 64
    assert pickle.loads(pickle.dumps(arguments)) == arguments == EngineArgs(**asdict(arguments))
    assert options_of(replace(arguments, seed=3))[0] == EngineOptions(model="m", max_model_len=64, seed=3)
    assert "SECRET" not in repr(arguments) and not caplog.messages
    assert "--max-model-len" in EngineArgs.add_cli_args(FlexibleArgumentParser()).format_help()


@pytest.mark.parametrize("make", [LLM, EngineArgs])
def test_an_unknown_keyword_is_named(make):
    with pytest.raises(EightfoldError, match=r"'max_modle_len'\. Did you mean 'max_model_len'"):
        make("m", max_modle_len=5)


def test_options_that_apply_before_the_engine(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
    llm = on_cpu(
        tiny.folder,
        served_model_name="mine",
        chat_template="<{{ messages[0].content }}>",
        override_generation_config={"max_new_tokens": 3, "ignore_eos": True},
        max_logprobs=2,
        download_dir=tmp_path,
    )
    (output,) = llm.chat([{"role": "user", "content": "hi"}])
    assert output.prompt == "<hi>" and len(output.outputs[0].token_ids) == 3
    assert llm.get_metrics()[0].labels["model_name"] == "mine"
    assert constants.HF_HUB_CACHE == os.environ["HF_HUB_CACHE"] == str(tmp_path)
    with pytest.raises(ValueError, match="0 to 2 logprobs"):
        llm.generate("a", greedy(1, logprobs=3))


def test_a_tilde_that_names_no_user_stays_in_download_dir(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
    read_options({"model": "m", "download_dir": "~no-such-user"})[1].configure_hub()
    assert constants.HF_HUB_CACHE == "~no-such-user"


def test_with_a_reasoning_parser_a_format_starts_after_the_thought(tiny):
    llm = on_cpu(tiny.folder, reasoning_parser="qwen3")
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["x"]), max_tokens=12, seed=0)
    thinking, answering = llm.generate(["<think>", "<think>so</think>"], params)
    assert thinking.outputs[0].finish_reason == "length"
    assert answering.outputs[0].text.strip() == "x"
