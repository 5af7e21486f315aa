"""How one request samples and when it stops. Names and meanings are vLLM's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from eightfold.config.checks import Checks, make_fields_plain
from eightfold.errors import RequestError

_check = Checks(RequestError)

_GREEDY_TEMPERATURE = 1e-4
_MOST_COMPLETIONS = 16_384


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: no limit
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None: to the end of the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to add to the chosen one; -1: all
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __new__(cls, **keywords: Any) -> Self:
        _check.keywords("sampling parameter", keywords, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        make_fields_plain(self)
        self.n = _check.integer("n", self.n, 1, _MOST_COMPLETIONS)
        self.temperature = _check.number("temperature", self.temperature, 0, 1e6)
        self.top_p = _check.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = _check.integer("top_k", self.top_k, -1)
        self.min_p = _check.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _check.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.seed is not None:
            seed = _check.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        for name, low in (("max_tokens", 1), ("logprobs", -1), ("prompt_logprobs", -1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _check.integer(name, value, low))
        self.min_tokens = _check.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        for name in ("include_stop_str_in_output", "ignore_eos", "detokenize", "skip_special_tokens"):
            _check.flag(name, getattr(self, name))
        self.logit_bias = _logit_bias(self.logit_bias)
        self.stop = _as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise _check.refuse("stop", "non-empty strings", self.stop)
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need detokenize=True.")
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty, so no token could be sampled.")
        self.bad_words = _as_list("bad_words", self.bad_words)
        if not all(isinstance(word, str) and word.strip() for word in self.bad_words):
            raise _check.refuse("bad_words", "strings that are not blank", self.bad_words)

    @property
    def greedy(self) -> bool:
        return self.temperature <= _GREEDY_TEMPERATURE or self.top_k == 1

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _as_list(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, list | tuple | set | frozenset):
        raise _check.refuse(name, "a list", values)
    return list(values or ())


def _token_ids(name: str, tokens: Any) -> list[int]:
    listed = _as_list(name, tokens)
    if set(map(type, listed)) == {int} and min(listed) >= 0:  # quick, for a list as long as the vocabulary
        return listed
    return [_check.integer(f"A token id in {name}", token, 0) for token in listed]


def _logit_bias(biases: Any) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise _check.refuse("logit_bias", "a dict from token id to bias", biases)
    checked = {}
    for token, bias in biases.items():
        # JSON can only spell a key as a string.
        token = int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 20 else token
        bias = _check.number("A bias in logit_bias", bias, -math.inf, math.inf)
        checked[_check.integer("A token id in logit_bias", token, 0)] = min(max(bias, -100.0), 100.0)
    return checked
