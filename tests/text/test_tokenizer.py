"""Tokenizer files as users have them, and texts that are far longer than what is wanted of them."""

import base64
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tokenizers

from eightfold import EightfoldError, SamplingParams
from eightfold.checkpoint.files import ModelFiles
from eightfold.text.tokenizer import Tokenizer
from tests.support.engines import generate, greedy, on_cpu
from tests.support.tiny import EOS, write_tiny

HELLO = [{"role": "user", "content": "Héllo"}]


def prompt_for_hello(folder):
    return on_cpu(folder).chat(HELLO, greedy(1))[0].prompt_token_ids


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("é\n{{ messages[0].content }}\n", "utf-8")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_as_windows_editors_save_them(folder, encoding):
    expected = prompt_for_hello(folder)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert prompt_for_hello(folder) == expected


def test_a_file_in_a_legacy_encoding_is_named(folder):
    (folder / "chat_template.jinja").write_text("café {{ messages }}", "cp1252")
    with pytest.raises(EightfoldError, match=r"chat_template\.jinja is not UTF-8"):
        on_cpu(folder)


def test_a_tiktoken_file_of_an_unknown_class_is_named_at_start(folder, caplog):
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    llm = on_cpu(folder)
    assert "no tokenizer.json (its tiktoken.model is not read), so prompts must be token ids" in caplog.text
    assert generate(llm, [[1, 2]], greedy(1))


BOS = EOS + 1


@pytest.mark.parametrize(
    ("template", "settings", "before", "after"),
    [
        (None, {"add_bos_token": True}, [BOS], []),
        (None, {"add_bos_token": True, "bos_token": None}, [], []),
        (None, {}, [], []),
        ("$A <|end|>", {"add_bos_token": True}, [BOS], [EOS]),
        ("<s> $A", {"add_bos_token": True}, [BOS], []),
        ("<s> $A", {"add_bos_token": False}, [], []),
        ("<s> $A", {"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, [BOS], []),
    ],
    ids=str,
)
def test_add_bos_token(template, settings, before, after, folder):
    """`template` is what tokenizer.json itself puts around a text."""
    tokenizer = with_bos(folder, template, settings)
    plain = tokenizer.encode("a b", 100, add_special_tokens=False)
    assert len(plain) == 3 and tokenizer.encode("a b", 100) == before + plain + after


def test_a_bos_that_the_text_or_the_template_spells_out_is_not_doubled(folder):
    tokenizer = with_bos(folder, None, {"add_bos_token": True})
    assert tokenizer.encode("<s>a", 100) == tokenizer.encode("a", 100)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert prompt_for_hello(folder) == tokenizer.encode("Héllo", 100)


def with_bos(folder, template, settings):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.ByteLevel()
    if template:
        special = [("<s>", BOS), ("<|end|>", EOS)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    backend.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return Tokenizer(ModelFiles(str(folder)), "llama")


# Some of these would join two of Kimi's words, if the text were split by another rule.
MERGED = [
    "lo",
    "he",
    "hel",
    "hello",
    "oW",
    "12",
    "34",
    "123",
    "'s",
    "it",
    "it's",
    "  ",
    " a",
    "中",
    "a中",
    " 中",
]
FIRST_ADDED = 256 + len(MERGED)
KIMI_ADDED = {
    FIRST_ADDED: {"content": "[BOS]", "special": True},
    FIRST_ADDED + 2: {"content": "<|im_end|>", "special": True},
    FIRST_ADDED + 9: {"content": "<think>", "special": False},
}


def write_kimi_tokenizer(folder, added=KIMI_ADDED):
    tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in MERGED]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
        "eos_token": "<|im_end|>",
        "chat_template": "{{ messages[0].content }}<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('code from the checkpoint ran')")


def test_kimis_tokenizer_splits_as_kimis_code_does(tmp_path):
    write_kimi_tokenizer(tmp_path)
    tokenizer = Tokenizer(ModelFiles(str(tmp_path)), "deepseek_v3")
    for pieces in (["hello", "W"], ["123", "4"], ["it's"], ["  ", " a"], ["a", "中", " ", "中"]):
        assert [tokenizer.piece(token) for token in tokenizer.encode("".join(pieces), 100)] == pieces
    ids = tokenizer.encode("<think>é<|im_end|>", 100)
    assert ids == [FIRST_ADDED + 9, *"é".encode(), FIRST_ADDED + 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>é"
    assert tokenizer.eos_ids == {FIRST_ADDED + 2}


def test_kimi_k2_takes_and_gives_text(tmp_path):
    tiny = write_tiny(tmp_path, "deepseek_v3", vocab_size=FIRST_ADDED + 256, n_group=1, topk_group=1)
    tiny.edit_config(model_type="kimi_k2")
    write_kimi_tokenizer(tmp_path)
    (output,) = on_cpu(tmp_path).chat(
        HELLO, SamplingParams(temperature=0, max_tokens=3, skip_special_tokens=False)
    )
    assert output.prompt_token_ids == [*"Hél".encode(), 256, FIRST_ADDED + 2]
    assert output.outputs[0].token_ids == tiny.greedy(output.prompt_token_ids, 3) and output.outputs[0].text


@pytest.mark.parametrize(
    ("added", "edit", "message"),
    [
        (KIMI_ADDED, lambda text: "version https://git-lfs.github.com/spec/v1", "line 1 of tiktoken.model"),
        (KIMI_ADDED, lambda text: text.replace(" 7\n", " 8\n"), "gaps or repeats"),
        (KIMI_ADDED, lambda text: "", "lacks a token for some bytes"),
        (KIMI_ADDED | {10**9: {"content": "<far>"}}, str, "has id 1000000000"),
        (KIMI_ADDED | {FIRST_ADDED + 1: {"content": "hello"}}, str, "in the vocabulary already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tiktoken_model_is_refused(added, edit, message, tmp_path):
    write_kimi_tokenizer(tmp_path, added)
    path = tmp_path / "tiktoken.model"
    path.write_text(edit(path.read_text()))
    with pytest.raises(EightfoldError, match=message):
        Tokenizer(ModelFiles(str(tmp_path)), "deepseek_v3")


@pytest.fixture(scope="module")
def smollm2():
    return Tokenizer(ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct"), "llama")


@pytest.fixture(scope="module")
def long_text():
    words = (Path(__file__).parents[1] / "support/passage.txt").read_text().split(" ")
    words += ["<|im_end|>", "日本語のテキスト", "🙂", "1234567", "\n\n    "] * 10
    return " ".join(random.Random(0).choices(words, k=40_000))


@pytest.mark.hub
def test_the_ends_of_a_text_are_tokenized_as_in_the_whole(smollm2, long_text):
    whole = smollm2.backend.encode(long_text, verbose=False)
    for count in (1, 100, 963, 5000, len(whole) - 1, len(whole) + 1):
        assert smollm2.encode_end(long_text, count, "first", True) == whole[:count]
        assert smollm2.encode_end(long_text, count, "last", True) == whole[-count:]


@pytest.mark.hub
def test_a_text_that_just_fits_is_not_refused(smollm2, long_text):
    text = long_text.replace(" ", " " * 30)[
        :500_000
    ]  # so many characters to a token that it is counted first
    whole = smollm2.backend.encode(text, verbose=False)
    assert len(text) > 6 * len(whole) and smollm2.encode(text, len(whole)) == whole


@pytest.mark.hub
@pytest.mark.parametrize("filler", ["word ", "a", " ", "語"])
def test_work_is_in_proportion_to_what_is_kept(smollm2, filler):
    text = filler * 3_000_000
    with mock.patch.object(smollm2, "_encode", wraps=smollm2._encode) as encode:
        assert len(smollm2.encode_end(text, 100, "last", True)) == 100
        with pytest.raises(EightfoldError, match="maximum context length is 100 tokens"):
            smollm2.encode(text, 100)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 50_000


@pytest.mark.hub
@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_a_long_list_decodes_as_in_transformers(smollm2, skip_special_tokens):
    ids = list(range(10_000))  # with special tokens and parts of characters
    expected = smollm2.backend.decode(
        ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )
    assert smollm2.decode(ids, skip_special_tokens) == expected
    assert ("<|im_end|>" in expected) != skip_special_tokens
