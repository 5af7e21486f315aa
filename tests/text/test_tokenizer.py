"""Tokenizer files as users have them, and texts that are far longer than what is wanted of them."""

import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from eightfold import EightfoldError
from eightfold.checkpoint.files import ModelFiles
from eightfold.text.tokenizer import Tokenizer
from tests.support.engines import generate, greedy, on_cpu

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


def test_a_model_with_only_a_tiktoken_file_says_so_at_start(folder, caplog):
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    llm = on_cpu(folder)
    assert "no tokenizer.json (its tiktoken.model is not read), so prompts must be token ids" in caplog.text
    assert generate(llm, [[1, 2]], greedy(1))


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


@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_a_long_list_decodes_as_in_transformers(smollm2, skip_special_tokens):
    ids = list(range(10_000))  # with special tokens and parts of characters
    expected = smollm2.backend.decode(
        ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )
    assert smollm2.decode(ids, skip_special_tokens) == expected
    assert ("<|im_end|>" in expected) != skip_special_tokens
