import random

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from eightfold import SamplingParams
from eightfold.checkpoint.files import ModelFiles
from eightfold.text.detokenizer import Detokenizer
from eightfold.text.parsers.formats import REASONING_FORMATS
from eightfold.text.parsers.layout import Thinking
from eightfold.text.parsers.syntax import OutputSyntax
from eightfold.text.tokenizer import Tokenizer
from tests.support.text import byte_facts


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request, tiny, tmp_path_factory):
    folder = tiny.folder
    if request.param == "byte-fallback":  # Llama 2's kind: it strips a leading space when it decodes
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
        backend = Backend(
            models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
        )
        backend.normalizer = normalizers.Replace(" ", "▁")
        steps = (
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        )
        backend.decoder = decoders.Sequence(list(steps))
        backend.add_special_tokens(["<|end|>"])
        folder = tmp_path_factory.mktemp("fallback")
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(ModelFiles(str(folder)), "llama")


def stream(tokenizer, prompt, tokens, **params):
    """What could have been streamed after each token, the final text, and the stop string."""
    text, shown, stop = Detokenizer(tokenizer, prompt, SamplingParams(**params)), [], None
    for token in tokens:
        if stop := text.add(token, may_stop=True):
            break
        shown.append(text.settled_text)
    text.flush()
    assert all(text.text.startswith(part) for part in shown)
    return shown, text.text, stop


def ids(tokenizer, text):
    return tokenizer.encode(text, 999)


def test_any_text_comes_back_whole(tokenizer):
    rng = random.Random(0)
    for _ in range(60):
        prompt, text = (
            "".join(rng.choices(["a", " ", "é", "語", "🙂", "<|end|>", "\n"], k=9)) for _ in range(2)
        )
        shown, final, _ = stream(tokenizer, ids(tokenizer, prompt + "x"), ids(tokenizer, text))
        assert final == text.replace("<|end|>", "")
        assert not any("\ufffd" in part for part in shown)


def test_the_start_of_a_stop_string_is_never_streamed(tokenizer):
    shown, final, stop = stream(
        tokenizer, ids(tokenizer, "p"), ids(tokenizer, "a st b stop c"), stop=["c", "stop"]
    )
    assert (final, stop, shown[-1]) == ("a st b ", "stop", "a st b ")
    assert shown[:5] == ["a", "a ", "a ", "a ", "a st "]


def test_a_stop_string_can_be_kept_and_an_unfinished_one_is_released(tokenizer):
    prompt, tokens = ids(tokenizer, "p"), ids(tokenizer, "a 語b")
    assert stream(tokenizer, prompt, tokens, stop="語", include_stop_str_in_output=True)[1:] == ("a 語", "語")
    assert stream(tokenizer, prompt, tokens, stop="語bc")[1:] == ("a 語b", None)


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character_is_not_echoed(tokenizer, cut):
    tokens = ids(tokenizer, "日本語の文🙂")
    prompt, rest = tokens[:-cut], tokens[-cut:]
    assert stream(tokenizer, prompt, rest + ids(tokenizer, "你好\n ok"))[1] == "🙂你好\n ok"
    assert stream(tokenizer, prompt, ids(tokenizer, "ok"))[1] == "ok"


def test_an_output_that_ends_inside_a_character_says_so(tokenizer):
    assert stream(tokenizer, ids(tokenizer, "p"), ids(tokenizer, "aé")[:-1])[1] == "a\ufffd"
    assert stream(tokenizer, ids(tokenizer, "p語"), ids(tokenizer, "你é")[:-1])[1] == "你\ufffd"


@pytest.mark.parametrize("count", [31, 32, 33, 64, 200])
def test_bytes_that_never_make_a_character_cost_no_more_as_they_go_on(tokenizer, count, monkeypatch):
    stray, sizes, decode = ids(tokenizer, "é")[-1], [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, *rest: sizes.append(len(ids)) or decode(ids, *rest))
    for ending in ("", "ok"):
        final = stream(tokenizer, ids(tokenizer, "p"), [stray] * count + ids(tokenizer, ending))[1]
        assert final == "\ufffd" * count + ending
    assert max(sizes) <= 41


@pytest.mark.parametrize(
    ("output", "kept"),
    [("a STOP</think>b STOP c", "a STOP</think>b "), ("No thought. STOP c", "No thought. ")],
)
def test_a_stop_string_waits_until_an_unmarked_thought_is_known(output, kept):
    tokenizer = byte_facts().tokenizer
    syntax = OutputSyntax(reasoning=REASONING_FORMATS["deepseek_r1"], thinking=Thinking.UNMARKED)
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("Q", 9), SamplingParams(stop="STOP"), syntax)
    for token in tokenizer.encode(output, 99):
        if detokenizer.add(token, may_stop=True):
            break
        assert kept.startswith(detokenizer.settled_text)
    detokenizer.flush()
    assert detokenizer.text == kept
