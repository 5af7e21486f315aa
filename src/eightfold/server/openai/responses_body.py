"""The body of `/v1/responses`, and its translation into a chat body."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.json_reply import Json
from eightfold.server.openai.responses_tools import (
    Tool,
    Toolbox,
    ToolChoice,
    custom_arguments,
    function_name,
)
from eightfold.server.translation import (
    LEFT_OUT,
    STATELESS,
    ListOf,
    Transcript,
    TranslatedBody,
    refuse,
    refuse_media,
    string_as_part,
    type_field,
)

_MEDIA = ("input_image", "input_file", "input_audio", "input_video")
_STORED_ITEMS = ("item_reference", "compaction")


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


def _read_part(part: Any) -> object:
    kind = type_field(part)
    if kind in _MEDIA:
        refuse_media()
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if kind == "encrypted_content":  # this server encrypts nothing, so between its agents this is plain text
        return {"type": "text", "text": part.get("encrypted_content")}
    return part


def _read_result_part(part: object) -> object:
    return {"type": "text", "text": LEFT_OUT} if type_field(part) in _MEDIA else _read_part(part)


Parts = Annotated[ListOf[Annotated[TextPart, BeforeValidator(_read_part)]], string_as_part("text")]
ResultParts = Annotated[
    ListOf[Annotated[TextPart, BeforeValidator(_read_result_part)]], string_as_part("text")
]


def _join(parts: list[TextPart] | None) -> str:
    return "\n".join(part.text for part in parts or ())


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


class AgentMessage(BaseModel):
    """From another agent to this one."""

    type: Literal["agent_message"]
    content: Parts


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Parts | None = None
    summary: Parts | None = None


class _Call(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomToolCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return custom_arguments(self.input)


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: ResultParts


class AdditionalTools(BaseModel):
    type: Literal["additional_tools"]
    tools: ListOf[Tool]


class WebSearchCall(BaseModel):
    """From a turn at OpenAI, which keeps the results to itself."""

    type: Literal["web_search_call"]


def _read_item(item: object) -> object:
    """A message may leave out its type. So may a reference to a stored item, which has only an id."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = item.keys() - {"type"} == {"id"}
        item = item | {"type": "item_reference" if is_reference else "message"}
    if type_field(item) in _STORED_ITEMS:
        refuse(f"An item of type {type_field(item)} {STATELESS}")
    return item


def _string_as_message(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _string_as_type(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


Item = Annotated[
    Message
    | AgentMessage
    | ReasoningItem
    | FunctionCall
    | CustomToolCall
    | CallOutput
    | AdditionalTools
    | WebSearchCall,
    Field(discriminator="type"),
    BeforeValidator(_read_item),
]


class ReasoningConfig(BaseModel):
    effort: str | None = None


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    content: dict[str, Any] | None = Field(None, alias="schema")

    def for_chat(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        if self.content is None:
            raise RequestError("A text.format of type json_schema needs a schema.", "text.format")
        return {"type": self.type, "json_schema": {"schema": self.content}}


class TextConfig(BaseModel):
    format: TextFormat | None = None


class ResponsesBody(TranslatedBody):
    input: Annotated[ListOf[Item], Field(max_length=limits.MAX_MESSAGES), BeforeValidator(_string_as_message)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: ListOf[Tool] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(_string_as_type)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: ListOf[str] = Field([])
    top_logprobs: int = 0
    metadata: dict[str, Any] = Field({})
    # Some fields again, exactly as they were sent, for the response to repeat.
    sent_tools: Any = Field([], alias="tools")
    sent_tool_choice: Any = Field("auto", alias="tool_choice")
    sent_reasoning: Any = Field(None, alias="reasoning")
    sent_text: Any = Field({"format": {"type": "text"}}, alias="text")

    def toolbox(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    def chat_fields(self, toolbox: Toolbox) -> Json:
        self.refuse_stored_state("previous_response_id", "conversation", "prompt", "background", "store")
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            param = "top_logprobs" if self.top_logprobs else "include"
            raise RequestError(f"{param}: This route gives no logprobs. Use /v1/chat/completions.", param)
        effort = self.reasoning.effort
        return self.common_chat_fields(None if effort is None else effort != "none") | {
            "messages": self._chat_messages(),
            "tools": list(toolbox.functions.values()),
            "tool_choice": toolbox.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": effort,
            "response_format": self.text.format and self.text.format.for_chat(),
        }

    def _chat_messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.add_text("system", self.instructions)
        for item in self.input:
            match item:
                case Message():
                    transcript.add_text(item.role, _join(item.content))
                case AgentMessage():
                    transcript.add_text("user", _join(item.content))
                case ReasoningItem():
                    transcript.add_thought(_join(item.content or item.summary))
                case FunctionCall() | CustomToolCall():
                    name = function_name(item.name, item.namespace)
                    transcript.add_call(item.call_id, name, item.arguments)
                case CallOutput():
                    transcript.add_result(item.call_id, _join(item.output))
        messages = transcript.messages()
        if not messages:
            raise RequestError("input has no messages.", "input")
        return messages
