"""Sampling parameters that have been checked against a model. A request's prompts share them."""

from dataclasses import replace
from functools import cached_property

from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.constraint import Mask, mask_of
from eightfold.errors import RequestError
from eightfold.text.model_facts import ModelFacts


class CheckedParams:
    """The constructor raises RequestError if the model cannot serve the parameters."""

    def __init__(self, params: SamplingParams, model: ModelFacts) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        params = replace(params)  # making a copy checks any field that was changed after construction
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            model.check_token_ids(getattr(params, name), name)
        for name in ("logprobs", "prompt_logprobs"):
            top = getattr(params, name)
            if top == -1:
                setattr(params, name, model.vocabulary)
            elif top is not None and top > model.vocabulary:
                raise RequestError(f"{name} is {top}, but the vocabulary has only {model.vocabulary} tokens.")
        if params.stop and model.tokenizer is None:
            raise RequestError("Stop strings need a tokenizer, and none is loaded. Use stop_token_ids.")
        self.params = params
        self.bad_words = _tokenize_bad_words(params.bad_words or [], model)
        self._vocabulary = model.vocabulary

    @cached_property
    def allowed(self) -> Mask:
        return mask_of(self.params.allowed_token_ids, self._vocabulary)


def _tokenize_bad_words(words: list[str], model: ModelFacts) -> list[list[int]]:
    """Returns each word's tokens twice: as at the start of a text, and as after a space."""
    if not words:
        return []
    if model.tokenizer is None:
        raise RequestError("bad_words needs a tokenizer, and none is loaded. Use logit_bias.")
    spellings = []
    for word in words:
        for text in (word.lstrip(), " " + word.lstrip()):
            tokens = model.tokenizer.encode(text, model.context, add_special_tokens=False)
            if tokens and max(tokens) < model.vocabulary:
                spellings.append(tokens)
    return spellings
