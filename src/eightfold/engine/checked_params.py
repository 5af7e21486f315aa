"""Sampling parameters once they have met a model. Any number of prompts can share the work."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.constraint import Mask, mask_of
from eightfold.errors import RequestError
from eightfold.text.tokenizer import Tokenizer


class ModelFacts(NamedTuple):
    """What a request must know of the model."""

    vocabulary: int
    context: int
    eos_ids: frozenset[int]
    tokenizer: Tokenizer | None

    def require_known(self, where: str, tokens: Collection[int] | None) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocabulary:
                raise RequestError(
                    f"Token id {token} in {where} is outside the vocabulary (0 to {self.vocabulary - 1})."
                )


class CheckedParams:
    """Making one raises RequestError if the model cannot serve them."""

    def __init__(self, params: SamplingParams, model: ModelFacts) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        # Making a copy checks any field that was changed after construction.
        self.params = params = replace(params)
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            model.require_known(name, getattr(params, name))
        for name in ("logprobs", "prompt_logprobs"):
            if (top := getattr(params, name)) == -1:
                setattr(params, name, model.vocabulary)
            elif top is not None and top > model.vocabulary:
                raise RequestError(f"{name} is {top}, but the vocabulary has only {model.vocabulary} tokens.")
        if params.stop and model.tokenizer is None:
            raise RequestError("Stop strings need a tokenizer, and none is loaded. Use stop_token_ids.")
        self.bad_words, self._vocabulary = _spellings(params.bad_words or [], model), model.vocabulary

    @cached_property
    def allowed(self) -> Mask:
        return mask_of(self.params.allowed_token_ids, self._vocabulary)


def _spellings(words: list[str], model: ModelFacts) -> list[list[int]]:
    """Each word's tokens, at the start of a text and after a space."""
    if words and model.tokenizer is None:
        raise RequestError("bad_words needs a tokenizer, and none is loaded. Use logit_bias.")
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    tokenizer = model.tokenizer
    found = [tokenizer.encode(text, model.context, add_special_tokens=False) for text in texts if tokenizer]
    return [tokens for tokens in found if tokens and max(tokens) < model.vocabulary]
