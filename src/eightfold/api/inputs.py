"""The forms that a prompt may take in Python. The names are vLLM's."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from eightfold.errors import RequestError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only prompts with the same salt share cached prefixes


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the output
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


class GivenPrompt(NamedTuple):
    source: str | list[int]  # what the model gets
    text: str | None = None  # what the output shows as its prompt
    cache_salt: str = ""


def read_prompt(prompt: object) -> GivenPrompt:
    """Raises RequestError for anything but a `PromptType`."""
    fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    for key in fields:
        if key not in TokensPrompt.__annotations__:
            raise RequestError(f"A prompt's keys are prompt, prompt_token_ids and cache_salt, not {key!r}.")
    cache_salt = fields.get("cache_salt") or ""
    if not isinstance(cache_salt, str):
        raise RequestError(f"cache_salt must be a string, not {type(cache_salt).__name__}.")
    content = fields.get("prompt")
    if "prompt_token_ids" in fields:
        return GivenPrompt(_as_integers(fields["prompt_token_ids"]), content, cache_salt)
    if isinstance(content, str):
        return GivenPrompt(content, content, cache_salt)
    if isinstance(content, list | tuple):
        return GivenPrompt(_as_integers(content), None, cache_salt)
    raise RequestError(f"A prompt must be text or {{'prompt_token_ids': [...]}}, not {repr(content)[:80]}.")


def _as_integers(token_ids: Any) -> list[int]:
    try:
        return list(map(operator.index, token_ids))
    except TypeError as error:
        raise RequestError(
            f"prompt_token_ids must be a list of integers, not {repr(token_ids)[:80]}."
        ) from error
