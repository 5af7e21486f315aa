"""The model's tokenizer and chat template, through Transformers. No code from the checkpoint is run."""

import json
from collections.abc import Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from eightfold.checkpoint.files import ModelFiles
from eightfold.errors import EightfoldError, RequestError, one_line

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_USUAL_CHARACTERS_PER_TOKEN = 16


def has_tokenizer(files: ModelFiles) -> bool:
    return any((files.folder / name).exists() for name in _VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, files: ModelFiles, family: str) -> None:
        from transformers import PreTrainedTokenizerFast

        self.source = files, family
        if not has_tokenizer(files):
            raise EightfoldError(f"{files.name!r} has no tokenizer.json.")
        try:
            if (files.folder / "tokenizer.json").exists():
                # The file says it all. A class named in tokenizer_config.json would replace parts of it,
                # and DeepSeek's Llamas name one that turns their text to garbage.
                self.backend = PreTrainedTokenizerFast.from_pretrained(files.folder)
            else:
                from transformers import AutoConfig, AutoTokenizer

                config = AutoConfig.for_model(family)
                self.backend = AutoTokenizer.from_pretrained(
                    files.folder, config=config, trust_remote_code=False
                )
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

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def for_grammars(self, vocabulary: int, eos_ids: list[int]) -> "LLTokenizer":
        """llguidance's view of it, which knows each token's bytes. Making one takes up to a second."""
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self.backend, max(vocabulary, len(self.backend)), eos_ids or None)
        except ValueError as error:
            raise RequestError(f"No format can be enforced with this tokenizer: {one_line(error)}") from error

    def encode(self, text: str, context: int, add_special_tokens: bool = True) -> list[int]:
        # Tokenizing is slow enough that text which cannot possibly fit is refused by its length.
        if len(text) > context * _USUAL_CHARACTERS_PER_TOKEN and len(text) > context * self._longest_token:
            raise RequestError(
                f"The prompt has {len(text)} characters, too many for a context of {context} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode at character {error.start}.") from error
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
