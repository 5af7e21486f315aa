"""Prompts and conversations, as users give them, to token ids."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from eightfold.engine.engine import Engine
from eightfold.errors import RequestError
from eightfold.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None


def read_prompt(engine: Engine, prompt: Any) -> Prompt:
    """Takes text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}."""
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"A prompt's keys are prompt and prompt_token_ids, not {unknown.pop()!r}.")
        if "prompt_token_ids" in prompt:
            return Prompt(_token_ids(prompt["prompt_token_ids"]), prompt.get("prompt"))
        prompt = prompt.get("prompt")
    if isinstance(prompt, str):
        # A tokenizer that adds a start token would make an empty prompt look like a real one.
        return Prompt(tokenizer_of(engine).encode(prompt, engine.limits.context) if prompt else [], prompt)
    if isinstance(prompt, list | tuple):
        return Prompt(_token_ids(prompt))
    raise RequestError(f"A prompt must be text or {{'prompt_token_ids': [...]}}, not {repr(prompt)[:80]}.")


def read_conversation(
    engine: Engine, messages: Any, template: str | None = None, arguments: Mapping[str, Any] | None = None
) -> Prompt:
    tokenizer = tokenizer_of(engine)
    text = tokenizer.render_chat(messages, template, {"add_generation_prompt": True, **(arguments or {})})
    # The template has written the special tokens already.
    return Prompt(tokenizer.encode(text, engine.limits.context, add_special_tokens=False), text)


def tokenizer_of(engine: Engine) -> Tokenizer:
    if engine.tokenizer is None:
        raise RequestError(
            "Text needs a tokenizer, and none is loaded: the model has none, or skip_tokenizer_init is set. "
            "Name one with the tokenizer option, or pass {'prompt_token_ids': [...]}."
        )
    return engine.tokenizer


def _token_ids(tokens: Any) -> list[int]:
    try:
        return list(map(operator.index, tokens))
    except TypeError as error:
        raise RequestError(
            f"prompt_token_ids must be a list of integers, not {repr(tokens)[:80]}."
        ) from error
