"""The steps from a parsed body to a `Submission` that the routes share. They enforce the server's limits."""

from array import array
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from eightfold.api.messages import Submission
from eightfold.config.sampling_params import STRUCTURED_OUTPUT_KINDS, SamplingParams, StructuredOutputsParams
from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.errors import ContextLengthError
from eightfold.server.protocol import ConversationBody, GenerationBody
from eightfold.server.served_model import ServedModel
from eightfold.text.chat import Conversation, with_both_switches
from eightfold.text.grammar.content import structured_output_rule
from eightfold.text.prepare import Prompt, Truncation

_SAMPLING_FIELDS = [
    field.name
    for field in fields(SamplingParams)
    if field.name in GenerationBody.model_fields and field.name != "structured_outputs"
]
_FORMAT_OPTIONS = {field.name for field in fields(StructuredOutputsParams)} - set(STRUCTURED_OUTPUT_KINDS)


def read_conversation(model: ServedModel, body: ConversationBody) -> Conversation:
    request_kwargs = with_both_switches(body.chat_template_kwargs)
    template = request_kwargs.pop("chat_template", None) or body.chat_template
    if template and not model.options.trust_request_chat_template:
        message = "A request may bring a chat template only with --trust-request-chat-template."
        raise RequestError(message, "chat_template")
    add_generation_prompt = body.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not body.continue_final_message
    kwargs: dict[str, Any] = {
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        **with_both_switches(model.options.default_chat_template_kwargs),
    }
    if body.reasoning_effort == "none":
        kwargs |= with_both_switches({"enable_thinking": False})
    for name in ("tools", "documents", "reasoning_effort"):
        if getattr(body, name):
            kwargs[name] = getattr(body, name)
    return Conversation(body.messages, template or model.options.chat_template, kwargs | request_kwargs)


def read_content_rule(body: GenerationBody) -> str | None:
    """The grammar rule for `response_format`, `structured_outputs`, or the older `guided_*`."""
    entries = [(kind, getattr(body, f"guided_{kind}")) for kind in ("json", "regex", "choice", "grammar")]
    entries += body.structured_outputs.items()
    response_format = body.response_format
    if response_format and response_format.type != "text":
        if response_format.json_schema and response_format.json_schema.content is not None:
            entries.append(("json", response_format.json_schema.content))
        elif response_format.json_schema and response_format.json_schema.properties:
            raise RequestError("The schema must be inside json_schema.schema.", "response_format")
        elif response_format.json_schema or response_format.type == "json_object":
            entries.append(("json_object", True))
        else:
            raise RequestError("A response_format of type json_schema needs json_schema.schema.")
    entries = [(key[:40], value) for key, value in entries if value is not None and value is not False]
    if all(key in _FORMAT_OPTIONS for key, _ in entries):
        return None
    if sum(key in STRUCTURED_OUTPUT_KINDS for key, _ in entries) > 1:
        raise RequestError("Give only one of response_format and the kinds of structured_outputs.")
    return structured_output_rule(StructuredOutputsParams(**dict(entries)))


def read_sampling_params(model: ServedModel, body: GenerationBody, **overrides: object) -> SamplingParams:
    """`overrides` has the fields that a route reads in its own way. None takes the default."""
    _check_stops_and_bad_words(body)
    given = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
    for name in ("stop", "stop_token_ids", "bad_words"):
        given[name] = given[name] or None  # an empty list also takes the default
    given = {name: value for name, value in (given | overrides).items() if value is not None}
    keywords: dict[str, Any] = {"max_tokens": None} | model.sampling_defaults | given
    params = SamplingParams(**keywords)
    model.options.check_logprobs(params)
    return params


def read_truncation(model: ServedModel, body: GenerationBody) -> Truncation | None:
    tokens = body.truncate_prompt_tokens
    if not tokens:
        return None
    if tokens == -1:
        tokens = max(model.facts.context - body.reserved_tokens, 1)
    return Truncation(tokens, "last" if body.truncation_side == "left" else "first")


def make_submission(
    model: ServedModel, body: GenerationBody, prompts: Iterable[Prompt], params: SamplingParams
) -> Submission:
    """Stops at the first prompt that passes a limit. If `prompts` is lazy, the rest are never tokenized."""
    max_tokens = max(limits.MAX_PROMPT_TOKENS, model.facts.context)
    top = model.facts.vocabulary if params.prompt_logprobs == -1 else params.prompt_logprobs
    packed = []
    tokens = 0
    grammar = None
    for prompt in prompts:
        grammar = prompt.grammar  # the same for every prompt
        if len(prompt.token_ids) + body.reserved_tokens > model.facts.context:
            raise ContextLengthError(len(prompt.token_ids), body.reserved_tokens, model.facts.context)
        packed.append(array("i", prompt.token_ids))
        tokens += len(prompt.token_ids) * params.n
        if tokens > max_tokens:
            raise RequestError(f"The prompts' tokens times n are over the limit of {max_tokens}.", "n")
        if top is not None and tokens * (top + 1) > limits.MAX_PROMPT_LOGPROBS:
            message = f"The response would hold over {limits.MAX_PROMPT_LOGPROBS} logprobs of prompts."
            raise RequestError(message, "prompt_logprobs")
    adapter = model.adapter(body.model)
    return Submission(packed, params, adapter, grammar, body.cache_salt, priority=body.priority)


def _check_stops_and_bad_words(body: GenerationBody) -> None:
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    if len(stops) > limits.MAX_STOPS:
        raise RequestError(f"There may be {limits.MAX_STOPS} stop strings at most.", "stop")
    for name, words in (("stop", stops), ("bad_words", body.bad_words)):
        if any(len(word) > limits.MAX_WORD_CHARACTERS for word in words):
            message = f"An entry of {name} may have {limits.MAX_WORD_CHARACTERS} characters at most."
            raise RequestError(message, name)
