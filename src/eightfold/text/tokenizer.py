"""The model's tokenizer and chat template, through Transformers. No code from the checkpoint is run."""

import json
import tempfile
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from eightfold.checkpoint.files import ModelFiles
from eightfold.console import notice
from eightfold.errors import EightfoldError, RequestError, one_line

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)

# Tokenizing takes about 150 bytes of memory for each byte of text. So a text that may be far too long is
# first counted in windows.
_WINDOW_CHARACTERS = 2**12, 2**16  # the smallest and the largest
_TOKENS_CHANGED_BY_A_CUT = 16  # generous: a cut splits one word, or one special token
_UNCOUNTED_BYTES = 2**20
_USUAL_BYTES_PER_TOKEN = 6
_MAX_CHARACTERS_PER_TOKEN = 16  # on average, in a text of over _UNCOUNTED_BYTES


def read_text(path: Path) -> str:
    """A file as any editor saves it: UTF-8 or UTF-16, with or without a byte order mark and CRLF."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def load_tokenizer(model: ModelFiles, family: str, other: str | None) -> "Tokenizer | None":
    """The model's own, or that of the folder or hub model `other`."""
    if other or _has_vocabulary(model):
        return Tokenizer(ModelFiles(other) if other else model, family)
    unread = " (its tiktoken.model is not read)" if (model.folder / "tiktoken.model").exists() else ""
    notice(
        f"{model.name!r} has no tokenizer.json{unread}, so prompts must be token ids, and outputs have no "
        "text. --tokenizer takes one from another folder or hub model."
    )
    return None


def _has_vocabulary(files: ModelFiles) -> bool:
    return any((files.folder / name).exists() for name in _VOCABULARY_FILES)


def _load_backend(folder: Path, family: str) -> Any:
    """From a clean copy of the folder. Transformers would leave a byte order mark in the chat template."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as clean:
        for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
            copy = clean / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            try:
                copy.write_text(read_text(path), encoding="utf-8")
            except UnicodeError as error:
                raise ValueError(f"{path.name} is not UTF-8: {error}") from error
        for path in folder.iterdir():
            if not Path(clean, path.name).exists():
                Path(clean, path.name).symlink_to(path.absolute())
        if (folder / "tokenizer.json").exists():
            # The file says it all. A class named in tokenizer_config.json would replace parts of it,
            # and DeepSeek's Llamas name one that turns their text to garbage.
            backend = PreTrainedTokenizerFast.from_pretrained(clean)
        else:
            config = AutoConfig.for_model(family)
            backend = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
    backend.name_or_path = str(folder)
    return backend


class Tokenizer:
    def __init__(self, files: ModelFiles, family: str) -> None:
        self.source = files, family
        if not _has_vocabulary(files):
            raise EightfoldError(f"{files.name!r} has no tokenizer.json.")
        try:
            self.backend = _load_backend(files.folder, family)
        except Exception as error:  # the Rust library raises plain Exception
            raise EightfoldError(f"Cannot load the tokenizer in {files.folder}: {one_line(error)}") from error
        self.piece = cache(lambda token: self.decode([token]))  # one token's text

    @property
    def eos_id(self) -> int | None:
        eos: int | None = self.backend.eos_token_id
        return eos

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(index for index, token in self.backend.added_tokens_decoder.items() if token.special)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return dict(self.backend.get_added_vocab())

    def for_grammars(self, vocabulary: int, eos_ids: list[int]) -> "LLTokenizer":
        """llguidance's view of it, which knows each token's bytes. Making one takes up to a second."""
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self.backend, max(vocabulary, len(self.backend)), eos_ids or None)
        except ValueError as error:
            raise RequestError(f"No format can be enforced with this tokenizer: {one_line(error)}") from error

    def encode(self, text: str, context: int, add_special_tokens: bool = True) -> list[int]:
        """Text that is well over the `context` is refused, at a cost in proportion to the context."""
        if (token_ids := self.encode_up_to(text, context, add_special_tokens)) is None:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the prompt's "
                f"{len(text)} characters come to more."
            )
        return token_ids

    def encode_up_to(self, text: str, tokens: int, add_special_tokens: bool) -> list[int] | None:
        """All of the text's tokens, or None if there are well over `tokens` of them."""
        if self._characters_holding(text, tokens, "first") < len(text):
            return None
        return self._encode(text, add_special_tokens)

    def encode_end(
        self, text: str, tokens: int, end: Literal["first", "last"], add_special_tokens: bool
    ) -> list[int]:
        """The text's first or last `tokens` tokens. The rest of it is not tokenized."""
        size = self._characters_holding(text, tokens, end)
        if end == "first":
            return self._encode(text[:size], add_special_tokens)[:tokens]
        return self._encode(text[len(text) - size :], add_special_tokens)[-tokens:]

    def _characters_holding(self, text: str, tokens: int, end: Literal["first", "last"]) -> int:
        """How many characters, from one end, surely hold more than `tokens` tokens; at most `len(text)`."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode at character {error.start}.") from error
        if size <= min(_USUAL_BYTES_PER_TOKEN * tokens, _UNCOUNTED_BYTES):
            return len(text)
        smallest, largest = _WINDOW_CHARACTERS
        window, counted = min(max(tokens, smallest), largest), 0
        most_characters = max(_MAX_CHARACTERS_PER_TOKEN * tokens, _UNCOUNTED_BYTES)
        for seen in range(window, len(text), window):
            start = seen - window if end == "first" else len(text) - seen
            counted += len(self._encode(text[start : start + window], False)) - _TOKENS_CHANGED_BY_A_CUT
            if counted > tokens:
                return seen
            if seen > most_characters:
                raise RequestError(
                    f"The prompt has {len(text)} characters, and the limit for {tokens} tokens is "
                    f"{most_characters}. Shorten it."
                )
        return len(text)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def render_chat(self, messages: Any, template: str | None, arguments: Mapping[str, Any]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("A conversation must be a non-empty list of messages.")
        if template is None and not self.backend.chat_template:
            raise RequestError("This model has no chat template. Pass chat_template, or use generate.")
        plain = [_plain_message(message) for message in messages]
        if "developer" not in str(template or self.backend.chat_template):  # which would drop the message
            plain = [m | {"role": "system"} if m["role"] == "developer" else m for m in plain]
        try:
            text: str = self.backend.apply_chat_template(
                plain, chat_template=template, tokenize=False, **arguments
            )
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused the conversation: {one_line(error)}") from error
        return text


def _plain_message(message: Any) -> dict[str, Any]:
    """From a message as OpenAI's clients send it, to one as templates expect it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must be a dict with a role and content, not {repr(message)[:80]}.")
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # it holds tool calls
        content = ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise RequestError(f"A message's content must be text, not {repr(content)[:80]}.")
    plain = {key: value for key, value in message.items() if value is not None} | {"content": content}
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = _plain_calls(calls)
    return plain


def _plain_calls(calls: Any) -> list[dict[str, Any]]:
    """With each one's arguments as an object, and not as JSON text."""
    try:
        plain = [dict(call) for call in calls]
        for call in plain:
            if isinstance(arguments := call.get("function", {}).get("arguments"), str):
                call["function"] = {**call["function"], "arguments": json.loads(arguments or "{}")}
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise RequestError(
            f"tool_calls must be a list of calls whose arguments are JSON, not {repr(calls)[:80]}."
        ) from error
    return plain
