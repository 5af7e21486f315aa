"""The Responses API's tools. A model knows only plain functions, so each tool is offered to it as one."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from eightfold.errors import RequestError
from eightfold.server.json_reply import Json
from eightfold.server.translation import (
    STATELESS,
    ListOf,
    ToolName,
    function_tool,
    named_function,
    refuse,
    type_field,
)

# OpenAI runs these itself, and clients add them unasked. They are not offered to the model.
_OMITTED_TOOLS = ("web_search", "tool_search", "image_generation")


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self, name: str, description: str | None) -> Json:
        return function_tool(name, description, self.parameters, self.strict)


class CustomFormat(BaseModel):
    syntax: str = "lark"
    definition: str | None = None


class CustomTool(BaseModel):
    """It takes raw text. As a function it has one string, `input`. Its grammar is shown, not enforced."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None

    def for_chat(self, name: str, description: str | None) -> Json:
        meaning = "The tool's whole input, as raw text."
        if self.format and self.format.definition:
            meaning += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {"input": {"type": "string", "description": meaning}},
            "required": ["input"],
            "additionalProperties": False,
        }
        return function_tool(name, description, parameters, None)


class NamespaceTool(BaseModel):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: ListOf[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


def _omit_or_refuse_built_in(tool: object) -> object:
    kind = type_field(tool) or ""
    if kind.startswith(_OMITTED_TOOLS):
        return None
    if kind == "file_search":
        refuse(f"file_search {STATELESS}")
    if kind and kind not in ("function", "custom", "namespace"):
        refuse(f"The built-in tool {kind[:80]!a} is not supported. Send a function or a custom tool")
    return tool


OfferedTool = Annotated[FunctionTool | CustomTool | NamespaceTool, Field(discriminator="type")]
Tool = Annotated[OfferedTool | None, BeforeValidator(_omit_or_refuse_built_in)]


class ToolReference(BaseModel):
    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None


class ToolChoice(ToolReference):
    """The type is also "auto", "none" or "required", which a client sends as a bare string."""

    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[ToolReference] = []


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: Iterable[OfferedTool | None]) -> None:
        """If a tool comes twice, the later one counts."""
        self.functions: dict[str, Json] = {}  # as chat takes them, by name
        self.origins: dict[str, Origin] = {}  # by the function's name
        self._by_own_name: dict[str, str] = {}  # the function's name for a tool's, without its namespace
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                for index, member in enumerate(tool.tools):
                    self._add(member, tool.name, None if index else tool.description)
            elif tool:
                self._add(tool, None, None)

    def chat_choice(self, choice: ToolChoice) -> str | Json:
        if choice.type in ("function", "custom"):
            return self._named(choice)
        if choice.type == "allowed_tools":
            allowed = [self._named(tool) for tool in choice.tools if not tool.type.startswith(_OMITTED_TOOLS)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
        return choice.type

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None, preface: str | None) -> None:
        """`preface` is the namespace's description, which goes before that of its first tool."""
        name = function_name(tool.name, namespace)
        origin = Origin(tool.name, namespace, isinstance(tool, CustomTool))
        if self.origins.setdefault(name, origin) != origin:
            raise RequestError(f"Two different tools would both be the function {name}.", "tools")
        description = f"{preface}\n\n{tool.description or ''}".rstrip() if preface else tool.description
        self.functions[name] = tool.for_chat(name, description)
        self._by_own_name.setdefault(tool.name, name)

    def _named(self, tool: ToolReference) -> Json:
        if tool.name is None:
            raise RequestError("tool_choice needs the name of a function or a custom tool.", "tool_choice")
        name = function_name(tool.name, tool.namespace)
        return named_function(name if name in self.functions else self._by_own_name.get(name, name))


def custom_arguments(raw_input: str) -> str:
    return json.dumps({"input": raw_input}, ensure_ascii=False)


class CustomInput:
    """Reads a custom tool's raw input out of its function's arguments, while they arrive."""

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    _MAX_OPENING = 64
    _CHARACTERS = re.compile(  # whole characters of a JSON string
        r"""(?: [^"\\]+
              | \\["\\/bfnrt]
              | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
              | (?:\\u[0-9a-fA-F]{4}){2}            # a high surrogate waits for the low one,
              | \\u[0-9a-fA-F]{4}(?=[^\\]|\\[^u])   # unless none follows
            )*+""",
        re.VERBOSE,
    )

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, arguments: str) -> str:
        """Returns the input's new text."""
        self._unread += arguments
        if not self._in_string:
            opening = self._OPENING.match(self._unread, 0, self._MAX_OPENING)
            if not opening:
                return ""
            self._in_string = True
            self._unread = self._unread[opening.end() :]
        characters = self._CHARACTERS.match(self._unread)
        assert characters  # the pattern also matches nothing
        self._unread = self._unread[characters.end() :]
        self._pieces.append(json.loads(f'"{characters[0]}"', strict=False))
        return self._pieces[-1]

    def finish(self) -> str:
        """Returns the rest. A model may have put `input` later, or given its one string another name."""
        if self._in_string:
            return ""
        text = self._unread
        with suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"input": str(value)}:
                    text = value
                case dict(members) if [type(value) for value in members.values()] == [str]:
                    (text,) = members.values()
        self._pieces.append(text)
        return text
