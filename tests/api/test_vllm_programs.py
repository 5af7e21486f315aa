"""The kinds of program that people write for vLLM, with only the package's name changed."""

import asyncio
import json
import re
from dataclasses import asdict
from enum import StrEnum

import pytest
from eightfold.engine.arg_utils import AsyncEngineArgs
from eightfold.inputs import TextPrompt, TokensPrompt
from eightfold.lora.request import LoRARequest
from eightfold.outputs import CompletionOutput
from eightfold.sampling_params import RequestOutputKind, StructuredOutputsParams
from eightfold.usage.usage_lib import UsageContext
from eightfold.utils import random_uuid
from eightfold.utils.argparse_utils import FlexibleArgumentParser
from eightfold.v1.engine.async_llm import AsyncLLM
from eightfold.v1.metrics.reader import Counter, Gauge, Histogram, Vector
from pydantic import BaseModel

from eightfold import LLM, EngineArgs, LLMEngine, RequestOutput, SamplingParams
from tests.support.adapters import write_adapter
from tests.support.engines import greedy

ON_CPU = {"device": "cpu", "dtype": "float32"}


def test_generate(tiny):
    parser = FlexibleArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=str(tiny.folder))
    parser.add_argument("--max-tokens", type=int)
    line = "--device cpu --dtype float32 --max_model_len 0.1k -tp 1 --disable-log-stats --max-tokens 5"
    arguments = vars(parser.parse_args(line.split()))
    max_tokens = arguments.pop("max_tokens")

    llm = LLM(**arguments)
    params = llm.get_default_sampling_params()
    params.max_tokens = max_tokens
    params.temperature = 0
    params.ignore_eos = True
    outputs = llm.generate(["one", TextPrompt(prompt="two"), TokensPrompt(prompt_token_ids=[4, 2])], params)

    assert [output.prompt for output in outputs] == ["one", "two", None]
    for output in outputs:
        (completion,) = output.outputs
        assert isinstance(output, RequestOutput) and isinstance(completion, CompletionOutput)
        assert output.finished and completion.finished()
        assert completion.token_ids == tiny.greedy(output.prompt_token_ids, 5)
    values = {}
    for metric in llm.get_metrics():
        assert not isinstance(metric, Vector | Histogram)
        assert isinstance(metric, Counter | Gauge)
        values[metric.name] = metric.value
    assert values["vllm:num_requests_running"] == 0


def test_chat(tiny):
    llm = LLM(**asdict(EngineArgs(model=tiny.folder, swap_space=4, enforce_eager=True, **ON_CPU)))
    conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    outputs = llm.chat([conversation] * 2, greedy(4), use_tqdm=False)

    text = llm.get_tokenizer().apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    assert [output.prompt for output in outputs] == [text] * 2
    assert outputs[1].outputs[0].token_ids == tiny.greedy(outputs[1].prompt_token_ids, 4)


def test_keywords_for_vllms_own_text_handling_change_nothing(llm, caplog):
    conversation = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    (plain,) = llm.chat(conversation, greedy(4))
    assert "has no effect" not in caplog.text
    params = greedy(4, spaces_between_special_tokens=False)
    (output,) = llm.chat(conversation, params, chat_template_content_format="string")
    assert (output.prompt, output.outputs) == (plain.prompt, plain.outputs)
    assert "--chat-template-content-format has no effect" in caplog.text


def test_structured_outputs(llm):
    class Size(StrEnum):
        small = "small"
        large = "large"

    class Order(BaseModel, extra="forbid"):
        size: Size
        paid: bool

    def answer(**kind):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**kind), max_tokens=64, seed=1)
        return llm.generate(prompts="Order:", sampling_params=params)[0].outputs[0].text

    assert answer(choice=["yes", "no"]) in ("yes", "no")
    assert re.fullmatch(r"[0-9]{3}-[a-f]", answer(regex=r"[0-9]{3}-[a-f]"))
    assert answer(grammar='root ::= "go " ("left" | "right")') in ("go left", "go right")
    assert json.loads(answer(json=Order.model_json_schema())).keys() == Order.model_fields.keys()


def run_step_loop(engine, requests):
    """Adds one request in each step. Returns the last outputs, by id."""
    finished = {}
    waiting = list(enumerate(requests))
    while waiting or engine.has_unfinished_requests():
        if waiting:
            number, (prompt, params, lora) = waiting.pop(0)
            engine.add_request(str(number), prompt, params, lora_request=lora)
        finished |= {output.request_id: output for output in engine.step() if output.finished}
    return finished


def test_step_loop(tiny, llm):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description="A step loop"))
    parser.add_argument("--log-level", default="debug")
    arguments = parser.parse_args(["--model", str(tiny.folder), "--device=cpu", "--dtype=float32"])
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    requests = [
        ("first", greedy(6, logprobs=1, prompt_logprobs=1), None),
        ("second", SamplingParams(n=2, temperature=0.8, top_k=5, presence_penalty=0.2, seed=3), None),
    ]
    finished = run_step_loop(engine, requests)

    for number, (prompt, params, _) in enumerate(requests):
        (expected,) = llm.generate(prompt, params)
        for completion, same in zip(finished[str(number)].outputs, expected.outputs, strict=True):
            assert (completion.text, completion.token_ids) == (same.text, same.token_ids)
            assert completion.cumulative_logprob == pytest.approx(same.cumulative_logprob, abs=1e-4)
    assert len(finished["0"].prompt_logprobs) == len("first")


def test_several_adapters(tiny, tmp_path):
    adapters = [write_adapter(tmp_path / str(seed), tiny, seed=seed) for seed in (1, 2)]
    loras = [LoRARequest(f"style-{n}", n, str(adapter.folder)) for n, adapter in enumerate(adapters, 1)]
    arguments = EngineArgs(tiny.folder, enable_lora=True, max_loras=1, max_cpu_loras=2, **ON_CPU)
    engine = LLMEngine.from_engine_args(arguments, usage_context=UsageContext.ENGINE_CONTEXT)
    finished = run_step_loop(engine, [("Translate", greedy(6), lora) for lora in (None, *loras)])

    expected = [model.greedy(finished["0"].prompt_token_ids, 6) for model in (tiny, *adapters)]
    assert len(set(map(tuple, expected))) == 3
    assert [finished[number].outputs[0].token_ids for number in "012"] == expected
    used = finished["2"].lora_request
    assert used == loras[1]
    assert (used.name, used.adapter_id, used.path) == ("style-2", 2, str(adapters[1].folder))


@pytest.mark.slow
def test_async_streaming(tiny, llm):
    async def stream(engine, prompt):
        params = greedy(12, output_kind=RequestOutputKind.DELTA)
        text = ""
        async for output in engine.generate(request_id=random_uuid(), prompt=prompt, sampling_params=params):
            text += "".join(completion.text for completion in output.outputs)
            if output.finished:
                break
        return text

    async def main():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny.folder, enforce_eager=True, **ON_CPU))
        try:
            return await asyncio.gather(*(stream(engine, prompt) for prompt in prompts))
        finally:
            engine.shutdown()

    prompts = ["Rain", "The last train"]
    assert asyncio.run(main()) == [output.outputs[0].text for output in llm.generate(prompts, greedy(12))]
