"""A tiny gpt-oss through a real server. Harmony has several end tokens, and `<|end|>` is not one of them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.reciter import write_reciter
from tests.support.server import Server
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("harmony")]

ENDS = ["<|return|>", "<|endoftext|>", "<|call|>"]
MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
    "{{ c.function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}<|start|>assistant"
)
# A piece may come only once in a script, so the second header spells its markers as ordinary text.
THOUGHT = ["<|channel|>", "analysis", "<|message|>", "Two and two.", "<|end|>", "<|start|>", "assistant"]
CALL = ["<|channel|>commentary to=functions.add ", "<|constrain|>", "json<|message|>", '{"a": ', "2}"]
SCRIPTS = {
    "@answer": [*THOUGHT, "<|channel|>final<|message|>", "Four", "."],
    "@call": [*THOUGHT, *CALL, "<|call|>", "A made-up result."],
    "@result": ["<|channel|>", "final", "<|message|>", "It is four.", "<|endoftext|>", "Another text."],
}
ADD = {
    "name": "add",
    "parameters": {"properties": {"a": {"enum": [2]}}, "required": ["a"], "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": ADD}]


def as_gpt_oss(folder):
    """Turns a reciter into a gpt-oss whose two experts are both its MLP."""
    tensors = load_file(folder / "model.safetensors")
    layer = "model.layers.0"
    gate, up, down = (tensors.pop(f"{layer}.mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
    width, hidden = gate.shape
    gate_up = torch.stack([gate, up], dim=1).flatten(0, 1)
    added = {
        "self_attn.sinks": torch.tensor([-30.0]),
        "mlp.router.weight": torch.zeros(2, hidden),
        "mlp.router.bias": torch.zeros(2),
        "mlp.experts.gate_up_proj": gate_up.T.repeat(2, 1, 1),
        "mlp.experts.gate_up_proj_bias": torch.zeros(2, 2 * width),
        "mlp.experts.down_proj": down.T.repeat(2, 1, 1) * 20 / 14,  # a unit now fires with 14, and not 20
        "mlp.experts.down_proj_bias": torch.zeros(2, hidden),
    }
    save_file(
        tensors | {f"{layer}.{name}": value for name, value in added.items()}, folder / "model.safetensors"
    )
    Tiny(folder, None).edit_config(
        architectures=["GptOssForCausalLM"],
        model_type="gpt_oss",
        attention_bias=False,
        layer_types=["full_attention"],
        num_key_value_heads=1,
        num_local_experts=2,
        num_experts_per_tok=2,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default"},
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    write_reciter(folder, SCRIPTS, special=[*MARKERS, *ENDS[1:]], end=ENDS[0], template=TEMPLATE)
    as_gpt_oss(folder)
    # As in the real checkpoints, config.json and the tokenizer name only the first end token.
    # The generation config leaves <|call|> out, and it must end a turn all the same.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    Tiny(folder, None).edit_config(
        "generation_config.json", eos_token_id=[*map(tokenizer.token_to_id, ENDS[:2])]
    )
    with Server(folder, "--enable-auto-tool-choice", "--tool-call-parser", "auto") as running:
        yield running


def test_a_thought_and_then_an_answer(server):
    assert "auto chose openai" in server.log
    choice = server.chat_both_ways("@answer")
    assert (choice.message.reasoning, choice.message.content) == ("Two and two.", "Four.")
    assert choice.finish_reason == "stop"


def test_a_call_ends_the_turn_and_its_result_is_answered(server):
    choice = server.chat_both_ways("@call", tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Two and two.", None)
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2}')
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "@result"}
    messages = [{"role": "user", "content": "@call"}, choice.message.model_dump(), result]
    answer = server.chat_both_ways(messages, tools=TOOLS)
    assert (answer.message.content, answer.finish_reason) == ("It is four.", "stop")


def test_a_required_call_fits_its_schema(server):
    choice = server.chat("@call", tools=TOOLS, tool_choice="required", max_tokens=200).choices[0]
    (call,) = choice.message.tool_calls
    assert (json.loads(call.function.arguments), choice.finish_reason) == ({"a": 2}, "tool_calls")


def test_the_responses_api_sets_the_thought_apart(server):
    response = server.client.responses.create(model=server.model, input="@answer", temperature=0)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.output_text == "Four."
