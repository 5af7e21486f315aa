"""Kimi's tokenizer, which ships as a `tiktoken.model` and Python code. The code is never run.

The file holds only the tokens and their ranks. The rule that splits text into words is in the code, so it is
stated here, and the file is read only for the tokenizer class that is known to use that rule.
"""

import base64
from pathlib import Path
from typing import Any

FILE_NAME = "tiktoken.model"
TOKENIZER_CLASS = "TikTokenTokenizer"

_RESERVED_IDS = 256  # they follow the file's tokens, and tokenizer_config.json names some of them
_MAX_ADDED_IDS = 2**16

_CASELESS = r"\p{Lm}\p{Lo}\p{M}"
_UPPER = rf"[\p{{Lu}}\p{{Lt}}{_CASELESS}&&[^\p{{Han}}]]"
_LOWER = rf"[\p{{Ll}}{_CASELESS}&&[^\p{{Han}}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
    r"\s*[\r\n]+",
    r"\s+(?!\S)",  # spaces, without the one that starts the next word
    r"\s+",
)


def write_tokenizer_json(folder: Path, settings: dict[str, Any]) -> None:
    """Converts the folder's tiktoken.model. `settings` is its tokenizer_config.json."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(str(folder / FILE_NAME), pattern="|".join(_PIECES))
    converter.load_tiktoken_bpe = _read_ranks  # its own reader needs the tiktoken package
    tokenizer = converter.converted()

    first = tokenizer.get_vocab_size()
    named = {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    for index in named:
        if not first <= index < first + _MAX_ADDED_IDS:
            raise ValueError(f"added_tokens_decoder has id {index}, but {FILE_NAME} has {first} tokens")
    last = max([first + _RESERVED_IDS - 1, *named])
    added = []
    for index in range(first, last + 1):
        token = named.get(index, {"content": f"<|reserved_token_{index}|>", "special": True})
        added.append(AddedToken(token["content"], special=token.get("special", False), normalized=False))
    tokenizer.add_tokens(added)
    if tokenizer.get_vocab_size() != last + 1:  # later tokens would have moved to other ids
        raise ValueError("added_tokens_decoder has a token that is in the vocabulary already")
    tokenizer.save(str(folder / "tokenizer.json"))


def _read_ranks(path: str) -> dict[bytes, int]:
    """Each line is a token in base64, and its rank."""
    ranks = {}
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        if not line:
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError as error:
            raise ValueError(f"line {number} of {FILE_NAME} is not a token and its rank") from error
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"the ranks in {FILE_NAME} have gaps or repeats")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"{FILE_NAME} lacks a token for some bytes")
    return ranks
