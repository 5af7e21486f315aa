"""Turns the arguments of a Python call into what the engine takes, for `LLM`, `LLMEngine` and `AsyncLLM`."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from eightfold.api.frontend_options import FrontendOptions
from eightfold.api.inputs import read_prompt
from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.checked_params import CheckedParams
from eightfold.errors import RequestError
from eightfold.text.chat import Conversation
from eightfold.text.grammar.content import structured_output_rule
from eightfold.text.grammar.output import OutputFormat
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.formats import REASONING_FORMATS
from eightfold.text.prepare import Prompt, prepare


class CheckedSettings(NamedTuple):
    """What follows from the sampling parameters alone, so that many prompts can share it."""

    checked: CheckedParams
    output_format: OutputFormat | None


class Frontend:
    """Its methods raise RequestError for bad input."""

    def __init__(self, options: FrontendOptions, facts: ModelFacts, model_defaults: dict[str, Any]) -> None:
        self.facts = facts
        self.sampling_defaults = model_defaults | options.override_generation_config
        self._options = options
        parser = options.reasoning_parser
        if parser == "auto":
            parser = facts.chat_template(options.chat_template).reasoning_parser
        self._reasoning = REASONING_FORMATS[parser] if parser else None

    def check(self, params: SamplingParams) -> CheckedSettings:
        checked = CheckedParams(params, self.facts)
        self._options.check_logprobs(checked.params)
        structured_outputs = checked.params.structured_outputs
        if structured_outputs is None:
            return CheckedSettings(checked, None)
        rule = structured_output_rule(structured_outputs)
        return CheckedSettings(checked, OutputFormat(rule, reasoning=self._reasoning))

    def prepare(self, given: object, settings: CheckedSettings) -> tuple[Prompt, str]:
        """Takes a `Conversation` or a `PromptType`. Returns the prompt and its cache salt."""
        if isinstance(given, Conversation):
            return prepare(self.facts, given, output_format=settings.output_format), ""
        source, text, cache_salt = read_prompt(given)
        prompt = prepare(self.facts, source, output_format=settings.output_format)
        return prompt._replace(text=text), cache_salt


def require_new_request_id(request_id: object, unfinished: Container[str]) -> None:
    if not isinstance(request_id, str):
        raise RequestError(f"request_id must be a string, not {type(request_id).__name__}.")
    if request_id in unfinished:
        raise RequestError(f"A request with the id {request_id!r} has not finished yet. Use another id.")


def one_or_many(request_ids: str | Iterable[str]) -> Iterable[str]:
    return [request_ids] if isinstance(request_ids, str) else request_ids
