"""A 4-bit Qwen3 with LoRA and Hermes tool calls, served with the flags of the T4's user."""

import json

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import random_tokens
from tests.support.server import Server
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def test_the_t4_case(tmp_path, device):
    """On a GPU it takes Turing's path. The compile matrix shows that the kernels build for a real T4."""
    tiny = write_tiny(tmp_path / "model", "qwen3", "nf4", tokenizer=True)
    models = {
        name: write_adapter(tmp_path / name, tiny, seed=seed) for seed, name in enumerate(("one", "two"))
    }
    template = tmp_path / "hermes.jinja"
    template.write_text(
        "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}{{ messages[0].content }}"
    )
    flags = [
        *("--enable-lora", "--enforce-eager", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--chat-template", template, "--lora-modules", *(f"{name}={tmp_path / name}" for name in models)),
        *("--max-num-batched-tokens", 32, "--num-gpu-blocks-override", 64),
        *(["--arch", "sm_75"] if device.is_gpu else ["--dtype", "float32"]),
    ]
    with Server(tiny.folder, *flags) as server:
        prompt, tolerance = random_tokens(40), 0.05 if device.is_gpu else 1e-3  # float16, or float32
        for name, model in {server.model: tiny, **models}.items():
            scores = (
                server.complete(prompt, model=name, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
            )
            expected = model.logprobs(prompt[:-1])[range(39), prompt[1:]]
            assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=tolerance)
        assert [(card.id, card.parent) for card in server.client.models.list()][1] == ("one", server.model)

        rendered = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
        assert server.http.post("/tokenize", json=rendered).json()["count"] == len("[add]Hi")
        (first,) = server.http.post("/tokenize", json={"prompt": "S"}).json()["tokens"]
        fields = {"model": "two", "tools": TOOLS, "logit_bias": {first: 100}}
        # Random weights call no tools, so the words are put in the model's mouth.
        choice = server.chat_both_ways("Hi", {"guided_choice": [f"Sure.\n{CALL}"]}, **fields)
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
