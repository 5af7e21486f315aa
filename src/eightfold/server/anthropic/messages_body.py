"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`, and their translation into a chat body."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.json_reply import Json
from eightfold.server.translation import (
    LEFT_OUT,
    ListOf,
    ToolName,
    Transcript,
    TranslatedBody,
    function_tool,
    named_function,
    refuse,
    refuse_media,
    string_as_part,
    type_field,
)

# Claude Code starts its system prompt with this line. It differs in every request, so it would defeat the
# prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_MEDIA = ("image", "document", "container_upload")
# Anthropic runs these itself, and clients add them unasked. They are not offered to the model.
_OMITTED_TOOLS = ("web_search", "tool_search")


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class OpaqueBlock(BaseModel):
    """Only Anthropic's own models can read it."""

    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result", "tool_search_tool_result"]


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


def _leave_out_media(block: object) -> object:
    return {"type": "text", "text": LEFT_OUT} if type_field(block) in _MEDIA else block


def _refuse_media(block: object) -> object:
    if type_field(block) in _MEDIA:
        refuse_media()
    return block


ResultBlock = Annotated[
    TextBlock | ToolReferenceBlock, Field(discriminator="type"), BeforeValidator(_leave_out_media)
]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[ResultBlock], string_as_part("text")] | None = None
    is_error: bool | None = False

    @property
    def text(self) -> str:
        text = "\n".join(block.text for block in self.content or ())
        return f"Error: {text}" if self.is_error else text  # chat templates have no such flag


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | OpaqueBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    BeforeValidator(_refuse_media),
]
SystemBlock = Annotated[TextBlock, BeforeValidator(_refuse_media)]


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[ContentBlock], string_as_part("text")]


class Tool(BaseModel):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


def _omit_or_refuse_built_in(tool: object) -> object:
    kind = type_field(tool) or "custom"
    if kind.startswith(_OMITTED_TOOLS):
        return None
    if kind != "custom":
        refuse(f"The built-in tool {kind[:80]!a} is not supported. Send a tool with an input_schema")
    return tool


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = False

    def for_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("A tool_choice of type tool needs a name.", "tool_choice")
        return named_function(self.name)


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class Format(BaseModel):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: Format | None = None


class CountTokensBody(TranslatedBody):
    """All that makes the prompt."""

    messages: ListOf[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: Annotated[ListOf[SystemBlock], string_as_part("text")] = Field([])
    tools: ListOf[Annotated[Tool | None, BeforeValidator(_omit_or_refuse_built_in)]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older name of output_config.format

    @property
    def enable_thinking(self) -> bool | None:
        return None if self.thinking is None else self.thinking.type != "disabled"

    def chat_fields(self) -> Json:
        self.refuse_stored_state("container", "thread", "resumption")
        if (self.model_extra or {}).get("mcp_servers"):
            raise RequestError("mcp_servers is not supported. The client must run the tools.", "mcp_servers")
        messages = self._chat_messages()
        # The model continues a last message that is the assistant's.
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if continues and not messages[-1]["content"]:
            messages.pop()
            continues = False
        tools = [tool for tool in self.tools if tool]
        fields = self.common_chat_fields(self.enable_thinking) | {
            "messages": messages,
            "continue_final_message": continues,
            "tools": [function_tool(t.name, t.description, t.input_schema, t.strict) for t in tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
        }
        output_format = self.output_config.format or self.output_format
        if output_format:
            json_schema = {"schema": output_format.content}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return fields

    def _chat_messages(self) -> list[Json]:
        transcript = Transcript()
        _add_system(transcript, [block.text for block in self.system])
        for index, message in enumerate(self.messages):
            _add_message(transcript, message, f"messages.{index}")
        messages = transcript.messages()
        if not messages:
            raise RequestError("messages has no content.", "messages")
        return messages


StopSequence = Annotated[str, Field(min_length=1, max_length=limits.MAX_WORD_CHARACTERS)]


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: ListOf[StopSequence] = Field([], max_length=limits.MAX_STOPS)


def _add_system(transcript: Transcript, texts: list[str]) -> None:
    texts = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
    if any(texts):
        transcript.add_text("system", "\n".join(filter(None, texts)))


def _add_message(transcript: Transcript, message: Message, place: str) -> None:
    texts = []
    has_result = False
    for block in message.content:
        match block, message.role:
            case TextBlock(text=text), _:
                texts.append(text)
            case ThinkingBlock(thinking=thought), "assistant":
                transcript.add_thought(thought)
            case ToolUseBlock() as call, "assistant":
                transcript.add_call(call.id, call.name, json.dumps(call.input, ensure_ascii=False))
            case ToolResultBlock() as result, "user":
                transcript.add_result(result.tool_use_id, result.text)
                has_result = True
            case OpaqueBlock(), _:
                pass
            case _:
                reason = f"A {block.type} block cannot be in a message of the role {message.role}."
                raise RequestError(f"{place}: {reason}", "messages")
    # The text comes last, because templates want the results right after their calls.
    if message.role == "system":
        _add_system(transcript, texts)
    elif any(texts) or not has_result:
        transcript.add_text(message.role, "\n".join(texts))
