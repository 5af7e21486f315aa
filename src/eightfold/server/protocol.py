"""Request bodies. Types are checked here, and the ranges of sampling fields by `SamplingParams`."""

import json
import uuid
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, StrictInt, ValidationError

from eightfold.errors import one_line
from eightfold.server import limits
from eightfold.server.errors import APIError

# Ignoring one of these fields would silently change the answer. Each lists its values that have no effect.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "functions": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "function_call": (),
    "audio": (),
    "web_search_options": (),
    "prompt_embeds": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "repetition_detection": (),
    "kv_transfer_params": (False,),
    "watermarking": (False,),
}


def _read_request_id(given: object) -> str:
    """An id only labels a request, so no id is refused."""
    return str(given)[: limits.MAX_REQUEST_ID_CHARACTERS] if type(given) in (str, int) else ""


class Body(BaseModel):
    """As in vLLM, an unknown field is ignored."""

    model_config = ConfigDict(extra="ignore")
    model: str | None = None
    request_id: Annotated[str, PlainValidator(_read_request_id)] = ""

    @property
    def reply_id(self) -> str:
        """What follows the API's prefix in the reply's `id`."""
        return self.request_id or uuid.uuid4().hex

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            text = raw.decode(json.detect_encoding(raw), "surrogatepass")
            _check_value_count(text)
            given = json.loads(
                text, parse_constant=_reject_constant, parse_int=_integer, parse_float=_fraction
            )
        except (ValueError, RecursionError) as error:
            raise APIError(400, f"The body is not valid JSON: {one_line(error)}") from error
        if not isinstance(given, dict):
            raise APIError(400, "The body must be a JSON object.")
        return cls.from_fields(given)

    @classmethod
    def from_fields(cls, given: dict[str, Any]) -> Self:
        for name, harmless in _UNSUPPORTED.items():
            if given.get(name) not in (None, *harmless):
                raise APIError(400, f"{name} is not supported.", name)
        # Clients send null for a field that their caller left out. But a null max_tokens means no limit.
        given = {name: value for name, value in given.items() if value is not None or name == "max_tokens"}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            # For a union, pydantic's path also names the member that it tried, such as list[int].
            where = ".".join(str(part) for part in first["loc"] if "[" not in str(part))[:200]
            param = str(first["loc"][0]) if where else None
            raise APIError(400, f"{where}: {first['msg'][:400]}.", param) from None


def _check_value_count(text: str) -> None:
    """Counts the JSON values without parsing them, which is far quicker."""
    max_strings = limits.MAX_JSON_STRINGS_AND_CONTAINERS
    if len(text) <= max_strings:
        return
    # With escapes gone, every quote opens or closes a string.
    parts = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * max_strings + 2)
    syntax = "".join(parts[::2])
    if len(parts) // 2 + syntax.count("[") + syntax.count("{") > max_strings:
        raise APIError(413, f"The body has over {max_strings} JSON strings, lists and objects.")
    if syntax.count(",") >= limits.MAX_JSON_VALUES:
        raise APIError(413, f"The body has over {limits.MAX_JSON_VALUES} JSON values.")


# These two are Python functions so that other threads can run while a long list of numbers is parsed.
def _integer(digits: str) -> int:
    return int(digits)


def _fraction(digits: str) -> float:
    return float(digits)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchema(BaseModel):
    content: dict[str, Any] | None = Field(None, alias="schema")  # None takes any object
    properties: object = None  # only set by mistake


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    """What completions and chat share. A sampling field that is None takes the model's default."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    n: int = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=limits.MAX_LISTED_TOKENS)
    allowed_token_ids: list[StrictInt] | None = Field(
        None, max_length=limits.MAX_ALLOWED_TOKENS, fail_fast=True
    )
    bad_words: list[str] = Field([], max_length=limits.MAX_BAD_WORDS)
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    stop_token_ids: list[StrictInt] = Field([], max_length=limits.MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] = {}
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @property
    def requested_tokens(self) -> int | None:
        """The limit on output tokens, if the client itself gave one."""
        return self.max_tokens if "max_tokens" in self.model_fields_set else None

    @property
    def reserved_tokens(self) -> int:
        """Output tokens that must fit in the context. A default is cut to fit; a client's value is not."""
        return self.requested_tokens or 1


class CompletionBody(GenerationBody):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def echo_only(self) -> bool:
        """Evaluation harnesses score a text by asking for its echo and no output."""
        return self.echo and self.max_tokens == 0


class FunctionDefinition(BaseModel):
    name: str = Field(min_length=1)
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(fail_fast=True)


class AllowedToolsChoice(BaseModel):
    """The prompt still lists every tool, so that its cached beginning stays the same."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _first_wrong_entry(document: object) -> object:
    """Cuts a document down to its first invalid entry, if any. Pydantic would build an error for each."""
    if isinstance(document, dict):
        for key, value in document.items():
            if not isinstance(value, str):
                return {key: value}
    return document


Document = Annotated[dict[str, str], BeforeValidator(_first_wrong_entry)]


class ConversationBody(Body):
    """What the chat template takes."""

    messages: list[Any] = Field(max_length=limits.MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    documents: list[Document] | None = Field(None, fail_fast=True)
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None


class ChatBody(GenerationBody, ConversationBody):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # `tools` again, validated. The chat template needs the tools exactly as they were sent.
    parsed_tools: list[Tool] = Field([], alias="tools", fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def requested_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TokenizeBody(ConversationBody):
    prompt: str | None = None
    messages: list[Any] = Field([], max_length=limits.MAX_MESSAGES)
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
