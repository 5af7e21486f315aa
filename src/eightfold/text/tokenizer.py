"""The model's tokenizer, loaded through Transformers. No code from the checkpoint is run."""

import json
import tempfile
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from eightfold.checkpoint.files import ModelFiles
from eightfold.console import notice
from eightfold.errors import EightfoldError, RequestError, one_line
from eightfold.text import tiktoken_model

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OTHER_VOCABULARY_FILES = (tiktoken_model.FILE_NAME, "tekken.json")
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)

# Tokenizing takes about 150 bytes of memory for each byte of text. So if a text may be far too long, its
# tokens are first counted one window at a time.
_MIN_WINDOW_CHARACTERS = 2**12
_MAX_WINDOW_CHARACTERS = 2**16
_TOKENS_CHANGED_BY_A_CUT = 16  # generous: a window's edge splits one word, or one special token
_UNCOUNTED_BYTES = 2**20  # a longer text is always counted first
_USUAL_BYTES_PER_TOKEN = 6
_MAX_CHARACTERS_PER_TOKEN = 16  # on average, in a text of over _UNCOUNTED_BYTES
# A longer list is decoded without the GIL. For a short one, getting the GIL back could cost more.
_MAX_TOKENS_DECODED_WITH_GIL = 2**12

# generation_config.json may leave these out. The model would then go on, and make up its tool's result.
_OTHER_END_TOKENS = {"gpt_oss": ("<|return|>", "<|call|>")}

End = Literal["first", "last"]


class TextTooLongError(RequestError):
    """A text has far more tokens than are allowed, so it was not tokenized in full."""


def read_text(path: Path) -> str:
    """Reads a file as any editor saves it: UTF-8 or UTF-16, with or without a byte order mark and CRLF."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def load_tokenizer(model: ModelFiles, family: str, other: str | None) -> "Tokenizer | None":
    """Loads the model's own tokenizer, or that of the folder or hub model `other`. None if there is none."""
    if other or _has_vocabulary(model):
        return Tokenizer(ModelFiles(other) if other else model, family)
    others = [name for name in _OTHER_VOCABULARY_FILES if (model.folder / name).exists()]
    unread = f" (its {others[0]} is not read)" if others else ""
    notice(
        f"{model.name!r} has no tokenizer.json{unread}, so prompts must be token ids, and outputs have no "
        "text. --tokenizer takes one from another folder or hub model."
    )
    return None


def _has_vocabulary(files: ModelFiles) -> bool:
    return any((files.folder / name).exists() for name in _VOCABULARY_FILES) or _needs_tiktoken_model(files)


def _needs_tiktoken_model(files: ModelFiles) -> bool:
    if (files.folder / "tokenizer.json").exists() or not (files.folder / tiktoken_model.FILE_NAME).exists():
        return False
    return _settings(files).get("tokenizer_class") == tiktoken_model.TOKENIZER_CLASS


def _settings(files: ModelFiles) -> dict[str, Any]:
    return files.json("tokenizer_config.json") or {}


def _load_backend(files: ModelFiles, family: str) -> Any:
    """Loads from a UTF-8 copy of the folder: Transformers would keep a chat template's byte order mark."""
    from transformers import PreTrainedTokenizerFast

    folder = files.folder
    with tempfile.TemporaryDirectory() as clean:
        text_files = [path for pattern in _TEXT_FILES for path in folder.glob(pattern)]
        for path in text_files:
            copy = clean / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            try:
                copy.write_text(read_text(path), encoding="utf-8")
            except UnicodeError as error:
                raise ValueError(f"{path.name} is not UTF-8: {error}") from error
        for path in folder.iterdir():
            if path.exists() and not Path(clean, path.name).exists():
                Path(clean, path.name).symlink_to(path.absolute())
        if _needs_tiktoken_model(files):
            tiktoken_model.write_tokenizer_json(Path(clean), _settings(files))
        if Path(clean, "tokenizer.json").exists():
            # tokenizer.json is complete. A class named in tokenizer_config.json would replace parts of it,
            # and DeepSeek's distilled Llamas name a class that turns their text to garbage.
            backend = PreTrainedTokenizerFast.from_pretrained(clean)
        else:
            from transformers import AutoConfig, AutoTokenizer  # these cost seconds, and 150 MB

            config = AutoConfig.for_model(family)
            backend = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
    backend.name_or_path = str(folder)
    return backend


def _apply_bos_flag(backend: Any, settings: dict[str, Any]) -> bool:
    """Follows `add_bos_token` where tokenizer.json disagrees. Returns whether that adds a BOS token.

    Transformers 5 drops the flag, and DeepSeek's tokenizer.json relies on it.
    """
    wanted = settings.get("add_bos_token")
    if not isinstance(wanted, bool) or backend.bos_token_id is None or not backend.is_fast:
        return False
    # Other classes are saved with a false flag that never had an effect.
    if not wanted and not str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        return False
    ids = backend.encode("a")
    if wanted == (ids[:1] == [backend.bos_token_id]):
        return False
    backend.add_eos_token = ids[-1:] == [backend.eos_token_id]  # setting either flag rebuilds both
    backend.add_bos_token = wanted
    return wanted


class Tokenizer:
    def __init__(self, files: ModelFiles, family: str) -> None:
        self.source = files, family  # the arguments with which another process can load it
        if not _has_vocabulary(files):
            raise EightfoldError(f"{files.name!r} has no tokenizer.json.")
        try:
            self.backend = _load_backend(files, family)
            self._bos_by_flag = _apply_bos_flag(self.backend, _settings(files))
        except Exception as error:  # the Rust library raises plain Exception
            raise EightfoldError(f"Cannot load the tokenizer in {files.folder}: {one_line(error)}") from error
        self.piece = cache(lambda token: self.decode([token]))  # one token's text

    @property
    def eos_ids(self) -> set[int]:
        """Its EOS token, and the others that end a turn in this family's chat format."""
        _, family = self.source
        added = self.backend.get_added_vocab()
        ids = [self.backend.eos_token_id, *map(added.get, _OTHER_END_TOKENS.get(family, ()))]
        return {token for token in ids if token is not None}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(index for index, token in self.backend.added_tokens_decoder.items() if token.special)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return dict(self.backend.get_added_vocab())

    def encode(self, text: str, context: int, add_special_tokens: bool = True) -> list[int]:
        """Raises TextTooLongError for a text well over `context` tokens, after tokenizing about that many."""
        if self._characters_holding(text, context, "first") < len(text):
            raise TextTooLongError(
                f"This model's maximum context length is {context} tokens, and the prompt's "
                f"{len(text)} characters come to more."
            )
        return self._encode(text, add_special_tokens)

    def encode_end(self, text: str, tokens: int, end: End, add_special_tokens: bool) -> list[int]:
        """The text's first or last `tokens` tokens. The rest of the text is not tokenized."""
        size = self._characters_holding(text, tokens, end)
        if end == "first":
            return self._encode(text[:size], add_special_tokens)[:tokens]
        return self._encode(text[len(text) - size :], add_special_tokens)[-tokens:]

    def _characters_holding(self, text: str, tokens: int, end: End) -> int:
        """How many characters, from one end, surely hold more than `tokens` tokens; at most `len(text)`."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode at character {error.start}.") from error
        if size <= min(_USUAL_BYTES_PER_TOKEN * tokens, _UNCOUNTED_BYTES):
            return len(text)
        window = min(max(tokens, _MIN_WINDOW_CHARACTERS), _MAX_WINDOW_CHARACTERS)
        max_characters = max(_MAX_CHARACTERS_PER_TOKEN * tokens, _UNCOUNTED_BYTES)
        counted = 0
        for seen in range(window, len(text), window):
            start = seen - window if end == "first" else len(text) - seen
            counted += len(self._encode(text[start : start + window], False)) - _TOKENS_CHANGED_BY_A_CUT
            if counted > tokens:
                return seen
            if seen > max_characters:
                raise RequestError(
                    f"The prompt has {len(text)} characters, and the limit for {tokens} tokens is "
                    f"{max_characters}. Shorten it."
                )
        return len(text)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A prompt that was written for this tokenizer.json may spell out its BOS, and must not get a second.
        if add_special_tokens and self._bos_by_flag and ids[:2] == [self.backend.bos_token_id] * 2:
            return ids[1:]
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        if len(token_ids) > _MAX_TOKENS_DECODED_WITH_GIL and self.backend.is_fast:
            rust = self.backend.backend_tokenizer
            texts: list[str] = rust.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)
            return texts[0]
        text: str = self.backend.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text
