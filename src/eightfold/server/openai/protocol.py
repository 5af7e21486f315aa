"""Request bodies. Types are checked here, and the ranges of sampling fields by `SamplingParams`."""

import json
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from eightfold.errors import one_line
from eightfold.server import limits
from eightfold.server.errors import APIError

# Fields that can be large, and that the reply does not need.
_INPUTS = (
    *("prompt", "messages", "tools", "functions", "documents", "chat_template", "chat_template_kwargs"),
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("allowed_token_ids", "reasoning_effort"),
)

# Ignoring one of these would change the answer without a word. Each has the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "suffix": ("",),
    "priority": (0,),
    "modalities": (["text"],),
    **dict.fromkeys(("functions", "logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("function_call", "audio", "web_search_options", "prompt_embeds", "guided_grammar"), ()),
    **dict.fromkeys(("structural_tag", "thinking_token_budget", "repetition_detection"), ()),
    **dict.fromkeys(("kv_transfer_params", "watermarking"), (False,)),
}


class Body(BaseModel):
    """As in vLLM, an unknown field is ignored."""

    model_config = ConfigDict(extra="ignore")
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            text = raw.decode(json.detect_encoding(raw), "surrogatepass")
            _require_few_values(text)
            given = json.loads(
                text, parse_constant=_refuse_constant, parse_int=_integer, parse_float=_fraction
            )
        except (ValueError, RecursionError) as error:
            raise APIError(400, f"The body is not valid JSON: {one_line(error)}") from error
        if not isinstance(given, dict):
            raise APIError(400, "The body must be a JSON object.")
        for name, harmless in _LACKING.items():
            if given.get(name) not in (None, *harmless):
                raise APIError(400, f"{name} is not supported.", name)
        try:
            # Clients send null for what their caller left out. Only for max_tokens does it mean more.
            return cls.model_validate({k: v for k, v in given.items() if v is not None or k == "max_tokens"})
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise APIError(
                400, f"{where}: {first['msg']}.", str(first["loc"][0]) if where else None
            ) from None


def _require_few_values(text: str) -> None:
    """Counts them without parsing, which is far quicker."""
    most_strings = limits.MAX_JSON_STRINGS_AND_CONTAINERS
    if len(text) <= most_strings:
        return
    # With escapes gone, every quote opens or closes a string.
    parts = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * most_strings + 2)
    syntax = "".join(parts[::2])
    if len(parts) // 2 + syntax.count("[") + syntax.count("{") > most_strings:
        raise APIError(413, f"The body has over {most_strings} JSON strings, lists and objects.")
    if syntax.count(",") >= limits.MAX_JSON_VALUES:
        raise APIError(413, f"The body has over {limits.MAX_JSON_VALUES} JSON values.")


# These two are Python functions so that other threads can run while a long list of numbers is parsed.
def _integer(digits: str) -> int:
    return int(digits)


def _fraction(digits: str) -> float:
    return float(digits)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body):
    """What the two generating routes share. A sampling field that is None takes the model's default."""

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
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] = {}
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None

    def without_inputs(self) -> Self:
        """What is worth keeping once the prompts are tokens."""
        return self.model_copy(update={name: None for name in _INPUTS if hasattr(self, name)})

    def require_short_words(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > limits.MAX_STOPS:
            raise APIError(400, f"There may be {limits.MAX_STOPS} stop strings at most.", "stop")
        for name, words in (("stop", stops), ("bad_words", self.bad_words)):
            if any(len(word) > limits.MAX_WORD_CHARACTERS for word in words):
                message = f"An entry of {name} may have {limits.MAX_WORD_CHARACTERS} characters at most."
                raise APIError(400, message, name)


class Completion(Generation):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        if (count := len(prompts) * self.n) > limits.MAX_CHOICES:
            message = f"The prompts times n come to {count}, and the limit is {limits.MAX_CHOICES}."
            raise APIError(400, message, "prompt")
        return list(prompts)


class Function(BaseModel):
    name: str = Field(min_length=1)
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


def _first_wrong_entry(document: Any) -> Any:
    """Or the whole, if none is wrong. Pydantic would build an error for each."""
    entries = document.items() if isinstance(document, dict) else ()
    return next(({key: value} for key, value in entries if not isinstance(value, str)), document)


Document = Annotated[dict[str, str], BeforeValidator(_first_wrong_entry)]


class Conversation(Body):
    """What the chat template takes."""

    messages: list[Any] = Field(max_length=limits.MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    documents: list[Document] | None = Field(None, fail_fast=True)
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them


class Chat(Generation, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # A second reading of the same field: the template gets the tools exactly as they were sent.
    functions: list[Tool] = Field([], alias="tools", fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class Tokenize(Conversation):
    prompt: str | None = None
    messages: list[Any] = Field([], max_length=limits.MAX_MESSAGES)
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
