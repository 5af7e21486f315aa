"""What the Responses and Messages APIs share on the way in: each translates its body into a chat body."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json
from eightfold.server.protocol import Body, ChatBody
from eightfold.text.chat import with_both_switches

Entry = TypeVar("Entry")
# Without `fail_fast`, pydantic would build an error for each invalid entry.
ListOf = Annotated[list[Entry], Field(fail_fast=True)]
ToolName = Annotated[str, Field(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARACTERS)]

STATELESS = "needs stored state, and this server keeps none. Send the whole conversation in each request"
# A client resends a tool's result on every turn. To refuse an image there would end the conversation.
LEFT_OUT = "[An image or file was left out here, because this model reads only text.]"

# These have the name and the meaning that they have in chat. The chat body checks them.
_AS_IN_CHAT = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "logit_bias",
    "stop",
    "ignore_eos",
    "cache_salt",
    "priority",
)


class TranslatedBody(Body):
    model_config = ConfigDict(extra="allow")
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    def common_chat_fields(self, enable_thinking: bool | None) -> Json:
        """If `enable_thinking` is None, the server's default or the template's applies."""
        extra = self.model_extra or {}
        switch = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        fields = {name: extra[name] for name in _AS_IN_CHAT if name in extra}
        template_kwargs = switch | with_both_switches(self.chat_template_kwargs)
        return fields | {"model": self.model, "chat_template_kwargs": template_kwargs}

    def refuse_stored_state(self, *names: str) -> None:
        for name in names:
            if (self.model_extra or {}).get(name):
                raise RequestError(f"{name} {STATELESS}.", name)


class TranslatedChatBody(ChatBody):
    @property
    def reserved_tokens(self) -> int:
        """Agents always ask for far more output than they need. So their limit is cut to fit the context."""
        return 1


@contextmanager
def naming_fields(client_names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error about a field of the chat body name the field that the client sent."""
    try:
        yield
    except (RequestError, APIError) as error:
        if error.param and error.param in client_names:
            name = client_names[error.param]
            if str(error).startswith(error.param):
                error.args = (name + str(error).removeprefix(error.param),)
            error.param = name
        raise


def refuse(reason: str) -> NoReturn:
    """For a validator. The error that the client gets starts with the value's place in the body."""
    raise PydanticCustomError("refused", "{reason}", {"reason": reason})


def refuse_media() -> NoReturn:
    refuse("Images, audio and files are not supported, because this server reads only text")


def type_field(value: object) -> str | None:
    """The `type` of an object that is not yet validated."""
    kind = value.get("type") if isinstance(value, dict) else None
    return kind if isinstance(kind, str) else None


def string_as_part(part_type: str) -> BeforeValidator:
    """Both APIs take a string in place of a list with one text part."""
    return BeforeValidator(
        lambda value: [{"type": part_type, "text": value}] if isinstance(value, str) else value
    )


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat takes it. Templates print its keys, so those with no value are left out."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


@dataclass
class _AssistantTurn:
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "\n".join(filter(None, self.texts))}
        if self.thoughts:
            message["reasoning"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """Collects chat messages. The assistant's consecutive thoughts, texts and calls become one message."""

    def __init__(self) -> None:
        self._entries: list[Json | _AssistantTurn] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._turn().texts.append(text)
        else:
            self._entries.append({"role": role, "content": text})

    def add_thought(self, text: str) -> None:
        if text:
            self._turn().thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn().calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._entries.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def messages(self) -> list[Json]:
        return [entry if isinstance(entry, dict) else entry.message() for entry in self._entries]

    def _turn(self) -> _AssistantTurn:
        if self._entries and isinstance(self._entries[-1], _AssistantTurn):
            return self._entries[-1]
        turn = _AssistantTurn()
        self._entries.append(turn)
        return turn
