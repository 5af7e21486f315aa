"""Sampling parameters that have been checked against a model. A request's prompts share them."""

from dataclasses import replace
from functools import cached_property

from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.constraint import Mask, mask_of
from eightfold.errors import RequestError
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.syntax import PLAIN_TEXT, OutputSyntax


class CheckedParams:
    """The constructor raises RequestError if the model cannot serve the parameters."""

    def __init__(self, params: SamplingParams, facts: ModelFacts, syntax: OutputSyntax = PLAIN_TEXT) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        params = replace(params)  # making a copy checks any field that was changed after construction
        if params.structured_outputs is not None:
            params.structured_outputs = replace(params.structured_outputs)
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            facts.check_token_ids(getattr(params, name), name)
        for name in ("logprobs", "prompt_logprobs"):
            top = getattr(params, name)
            if top == -1:
                setattr(params, name, facts.vocabulary)
            elif top is not None and top > facts.vocabulary:
                raise RequestError(f"{name} is {top}, but the vocabulary has only {facts.vocabulary} tokens.")
        if params.stop and facts.tokenizer is None:
            raise RequestError("Stop strings need a tokenizer, and none is loaded. Use stop_token_ids.")
        self.params = params
        self.syntax = syntax
        self.bad_words = _tokenize_bad_words(params.bad_words or [], facts)
        self._vocabulary = facts.vocabulary

    @cached_property
    def allowed(self) -> Mask:
        return mask_of(self.params.allowed_token_ids, self._vocabulary)


def _tokenize_bad_words(words: list[str], facts: ModelFacts) -> list[list[int]]:
    """Returns each word's tokens twice: as at the start of a text, and as after a space."""
    if not words:
        return []
    if facts.tokenizer is None:
        raise RequestError("bad_words needs a tokenizer, and none is loaded. Use logit_bias.")
    spellings = []
    for word in words:
        for text in (word.lstrip(), " " + word.lstrip()):
            tokens = facts.tokenizer.encode(text, facts.context, add_special_tokens=False)
            if tokens and max(tokens) < facts.vocabulary:
                spellings.append(tokens)
    return spellings
