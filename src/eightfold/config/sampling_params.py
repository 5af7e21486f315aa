"""How one request samples and when it stops. Names and meanings are vLLM's."""

import math
from copy import deepcopy
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from pydantic import InstanceOf, StrictFloat, StrictInt, StrictStr

from eightfold.config.rules import (
    BOOLEAN,
    TEXT,
    TEXTS,
    Rule,
    dict_of,
    integer,
    list_of,
    number,
    option,
    positive_number,
    require_fields,
    validate,
)
from eightfold.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 256 * 2**10  # of all of a request's schemas together
STRUCTURED_OUTPUT_KINDS = ("json", "regex", "choice", "grammar", "json_object")

_GREEDY_TEMPERATURE = 1e-4
_MAX_COMPLETIONS = 16_384
_MAX_BIAS = 100.0


def _read_token_key(key: Any) -> Any:
    """JSON can only write a key as a string."""
    is_token_id = isinstance(key, str) and key.isdecimal() and len(key) < 20
    return int(key) if is_token_id else key


def _clamp_bias(bias: float) -> float:
    clamped = float(min(max(bias, -_MAX_BIAS), _MAX_BIAS))
    if math.isnan(clamped):
        raise ValueError("NaN")
    return clamped


_TOKEN_IDS = list_of("a list of token ids, which are integers of at least 0", integer(0))
_BIAS = Rule("a number", StrictInt | StrictFloat).after(_clamp_bias)
_LOGIT_BIAS = dict_of("a dict from token id to bias", integer(0).before(_read_token_key), _BIAS)
_STOP = TEXTS.where("non-empty strings", all).before(lambda stop: [stop] if isinstance(stop, str) else stop)
_BAD_WORDS = TEXTS.where("strings that are not blank", lambda words: all(map(str.strip, words)))
_SEED = integer(-(2**63), 2**64 - 1).after(lambda seed: None if seed == -1 else seed)
_SCHEMA = Rule("a JSON schema, as an object or as its text", StrictStr | dict)
_CHOICES = TEXTS.where("a list of non-empty strings", lambda choices: choices and all(choices))


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The format that the output must have. Give one of json, regex, choice, grammar and json_object."""

    json: str | dict[str, Any] | None = option(None, _SCHEMA.or_none())
    regex: str | None = option(None, TEXT.where("a regular expression", bool).or_none())
    choice: list[str] | None = option(None, _CHOICES.or_none())
    grammar: str | None = option(None, TEXT.where("a grammar in Lark or GBNF", str.strip).or_none())
    json_object: bool | None = option(None, BOOLEAN.or_none())
    # An object whose schema lists its keys gets no others, unless the schema has `additionalProperties`.
    disable_additional_properties: bool = option(False, BOOLEAN)
    # These have no effect: JSON is always written on one line, and there is one backend.
    disable_any_whitespace: bool = option(False, BOOLEAN)
    whitespace_pattern: str | None = option(None, TEXT.or_none())
    disable_fallback: bool = option(False, BOOLEAN)

    def __new__(cls, /, **keywords: Any) -> Self:
        if "structural_tag" in keywords:
            raise RequestError("structural_tag is not supported. Use tools, or a grammar.")
        require_fields("key of structured_outputs", keywords, cls, RequestError)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate(self, RequestError)
        kinds = [kind for kind in STRUCTURED_OUTPUT_KINDS if getattr(self, kind) not in (None, False)]
        if len(kinds) != 1:
            given = " and ".join(kinds) or "none"
            wanted = ", ".join(STRUCTURED_OUTPUT_KINDS)
            raise RequestError(f"structured_outputs needs one of {wanted}, but has {given}.")


class RequestOutputKind(IntEnum):
    """What each output of `AsyncLLM` and `LLMEngine` holds. An integer, so that JSON can write it."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the request's last output
    FINAL_ONLY = 2  # everything, once the request has finished


_STRUCTURED_OUTPUTS = Rule("a StructuredOutputsParams", InstanceOf[StructuredOutputsParams])
_OUTPUT_KIND = Rule("a RequestOutputKind", RequestOutputKind)


@dataclass(kw_only=True)
class SamplingParams:
    n: int = option(1, integer(1, _MAX_COMPLETIONS))
    temperature: float = option(1.0, number(0, 1e6), "0 is greedy. Default: the model's, or 1.")
    top_p: float = option(
        1.0, positive_number(1), "Sample from the likeliest tokens whose probabilities add up to this."
    )
    top_k: int = option(0, integer(-1), "Sample from this many of the likeliest tokens; 0 or -1 for all.")
    min_p: float = option(
        0.0, number(0, 1), "Drop tokens whose probability is below this fraction of the top token's."
    )
    presence_penalty: float = option(0.0, number(-2, 2))
    frequency_penalty: float = option(0.0, number(-2, 2))
    repetition_penalty: float = option(
        1.0, number(1e-6, 1e6), "Values above 1 discourage tokens that have already occurred."
    )
    logit_bias: dict[int, float] | None = option(None, _LOGIT_BIAS.or_none())
    allowed_token_ids: list[int] | None = option(None, _TOKEN_IDS.or_none())
    bad_words: list[str] | None = option(None, _BAD_WORDS)
    seed: int | None = option(None, _SEED.or_none())
    # None runs to the end of the context.
    max_tokens: int | None = option(
        16, integer(1).or_none(), "Maximum tokens to generate. Default: the model's, or 1024."
    )
    min_tokens: int = option(0, integer(0))
    stop: str | list[str] | None = option(None, _STOP, "Stop at this text. May be repeated.")
    stop_token_ids: list[int] | None = option(None, _TOKEN_IDS)
    include_stop_str_in_output: bool = option(False, BOOLEAN)
    ignore_eos: bool = option(False, BOOLEAN)
    # How many of the likeliest tokens to report beside the chosen one; -1 for all.
    logprobs: int | None = option(None, integer(-1).or_none())
    prompt_logprobs: int | None = option(None, integer(-1).or_none())
    detokenize: bool = option(True, BOOLEAN)
    skip_special_tokens: bool = option(True, BOOLEAN)
    # It has no effect: the text is the tokenizer's own, and no spaces are added to it.
    spaces_between_special_tokens: bool = option(True, BOOLEAN)
    structured_outputs: StructuredOutputsParams | None = option(None, _STRUCTURED_OUTPUTS.or_none())
    output_kind: RequestOutputKind = option(RequestOutputKind.CUMULATIVE, _OUTPUT_KIND)

    def __new__(cls, **keywords: Any) -> Self:
        require_fields("sampling parameter", keywords, cls, RequestError)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate(self, RequestError)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need detokenize=True.")
        if self.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty, so no token could be sampled.")

    def clone(self) -> Self:
        return deepcopy(self)

    @property
    def greedy(self) -> bool:
        return self.temperature <= _GREEDY_TEMPERATURE or self.top_k == 1

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
