"""A server with defaults of its own, whose tokenizer adds a start token and a space as Llama 2's does."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.support.server import Server
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sentencepiece server")]

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
START, A, SPACE_A = map(PIECES.index, ("<s>", "a", "▁a"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("served"), num_hidden_layers=1, eos_token_id=2).folder
    ids = {piece: index for index, piece in enumerate(PIECES)}
    backend = Tokenizer(models.BPE(ids, [("▁", "a"), ("▁", "b")], byte_fallback=True, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(PIECES[:3])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    defaults = json.dumps({"max_new_tokens": 3, "stop_token_ids": [A], "bad_words": ["b"]})
    with Server(folder, "--device", "cpu", "--override-generation-config", defaults) as server:
        yield server


def test_offsets_point_into_the_text(server):
    (choice,) = server.complete("a é b", {"allowed_token_ids": [SPACE_A]}, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a é b a a a", [0, 0, 1, 2, 2, 3, 5, 7, 9])
    (choice,) = server.complete("a", {"allowed_token_ids": [START]}, logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("", [0, 0, 0])


def test_the_servers_defaults_hold_for_lists_too(server):
    assert server.complete("a", logit_bias={A: 100}).choices[0].stop_reason == A
    biases = {PIECES.index("▁b"): 100, SPACE_A: 50}
    assert server.complete("a", logit_bias=biases).choices[0].text == " a a a"
    assert (
        server.complete("a", {"bad_words": ["a"]}, logit_bias=biases, max_tokens=4).choices[0].text
        == " b" * 4
    )
