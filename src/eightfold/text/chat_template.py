"""A chat template, and what it can take.

Templates disagree on how they want a history, and they declare nothing. So each habit is found by rendering
a small conversation, once, and looking at the result.
"""

import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eightfold.errors import RequestError, one_line
from eightfold.text.messages import Message, thought_fields
from eightfold.text.parsers.formats import REASONING_FORMATS, REASONING_PARSER_OF, TOOL_FORMATS
from eightfold.text.parsers.layout import CALL_ID, Layout, ToolFormat
from eightfold.text.tokenizer import Tokenizer

# For some templates, the time grows with the square of the number of messages.
MAX_RENDER_SECONDS = 20

# DeepSeek-V3.2 ships no template. This token tells its tokenizer from that of V3.1.
_DEEPSEEK_V32_TOKEN = "\uff5cDSML\uff5c"
_DEEPSEEK_V32_TEMPLATE = Path(__file__).with_name("deepseek_v32.jinja")

_PROBE = "probe_text"  # what is looked for in the rendered prompt
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "tool", "description": "A tool.", "parameters": _PARAMETERS}


class _TimedMessage(dict[str, Any]):
    """Jinja cannot be interrupted. So reading a message raises once the time is up."""

    def __init__(self, message: Message, deadline: float) -> None:
        super().__init__(message)
        self._deadline = deadline

    def __getitem__(self, key: str) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return super().__getitem__(key)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None) -> None:
        """`source` is Jinja text, in place of the model's own template."""
        self._backend = tokenizer.backend
        if source is None and not self._backend.chat_template and _DEEPSEEK_V32_TOKEN in tokenizer.added_ids:
            source = _DEEPSEEK_V32_TEMPLATE.read_text("utf-8")
        self._source = source
        self._text = str(source or self._backend.chat_template)

    def render(self, messages: list[Message], /, **kwargs: Any) -> str:
        if self._source is None and not self._backend.chat_template:
            raise RequestError("This model has no chat template. Pass chat_template, or use generate.")
        kwargs = {"add_generation_prompt": True, **kwargs}
        deadline = time.monotonic() + MAX_RENDER_SECONDS
        timed_messages = [_TimedMessage(message, deadline) for message in messages]
        try:
            text: str = self._backend.apply_chat_template(
                timed_messages, chat_template=self._source, tokenize=False, **kwargs
            )
        except TimeoutError:
            raise RequestError(
                f"The chat template needs over {MAX_RENDER_SECONDS} s for these {len(messages)} messages. "
                "Shorten the conversation."
            ) from None
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused the conversation: {one_line(error)}") from error
        return text

    @cached_property
    def takes_first_developer(self) -> bool:
        return "developer" in self._text and self._shows([_probe_message("developer"), _USER])

    @cached_property
    def takes_later_developer(self) -> bool:
        return "developer" in self._text and self._shows([_USER, _ANSWER, _probe_message("developer"), _USER])

    @cached_property
    def needs_system_first(self) -> bool:
        """It drops or refuses a system message that is not the first message."""
        system = _probe_message("system")
        return self._shows([system, _USER]) and not self._shows([_USER, _ANSWER, system, _USER])

    @cached_property
    def loses_system_after_result(self) -> bool:
        system = _probe_message("system")
        in_tool_loop = self._try([system, *self._calls(["tool"])])
        return self._shows([system, _USER]) and bool(in_tool_loop) and _PROBE not in in_tool_loop

    @cached_property
    def needs_alternation(self) -> bool:
        """It refuses two user messages in a row."""
        return bool(self._try([_USER, _ANSWER, _USER])) and not self._try([_USER, _USER])

    @cached_property
    def needs_arguments_as_text(self) -> bool:
        """It cannot join a mapping to the prompt, or prints Python's spelling of it."""
        with_mapping = self._try(_round_of_calls([_PROBE], {"key": "value"}))
        with_text = self._try(_round_of_calls([_PROBE], '{"key": "value"}'))
        return bool(with_text) and (not with_mapping or "{'key'" in with_mapping)

    @cached_property
    def needs_single_calls(self) -> bool:
        """It drops or refuses a turn's second call."""
        return self._shows(self._calls([_PROBE])) and not self._shows(self._calls(["first", _PROBE]))

    @cached_property
    def needs_thought_as_part(self) -> bool:
        """It reads a thought only from a content part of type `thinking`."""
        if self._shows(self._calls(["tool"], **thought_fields(_PROBE))):
            return False
        rendered = self._try(self._calls(["tool"], content=[{"type": "thinking", "thinking": _PROBE}]))
        return _PROBE in rendered and not any(key in rendered for key in ("'thinking'", '"thinking"'))

    @cached_property
    def needs_thought_in_content(self) -> bool:
        """Beside a call, it takes text or a thought but not both."""
        with_text = self._calls(["tool"], content=_PROBE)
        with_both = self._calls(["tool"], content=_PROBE, **thought_fields("A thought."))
        return self._shows(with_text) and not self._try(with_both)

    @cached_property
    def needs_whole_functions(self) -> bool:
        """It refuses a function that has only a name."""
        return bool(self._try([_USER])) and not self._try([_USER], {"name": "tool"})

    @cached_property
    def needs_defaults_as_text(self) -> bool:
        """It refuses a parameter that lists its choices, unless its default is text."""
        parameters = {"type": "object", "properties": {"key": {"type": "integer", "enum": [1], "default": 1}}}
        return bool(self._try([_USER])) and not self._try([_USER], _FUNCTION | {"parameters": parameters})

    @cached_property
    def ignores_tools(self) -> bool:
        """It does not tell the model of a request's tools."""
        return "A tool." not in self._try([_USER])

    @cached_property
    def tool_parser(self) -> str | None:
        """The name of the format in which it writes a call."""
        scores = {name: max(map(self._match_score, tools.layouts)) for name, tools in TOOL_FORMATS.items()}
        best = max(scores, key=scores.__getitem__)
        return best if scores[best] else None

    @cached_property
    def reasoning_parser(self) -> str | None:
        """The name of the format in which it writes a thought."""
        likeliest = REASONING_PARSER_OF.get(self.tool_parser or "", "qwen3")
        for name in (likeliest, *REASONING_FORMATS):
            if REASONING_FORMATS[name].start.rstrip() in self._text:
                return name
        return None

    def tool_format(self, name: str) -> ToolFormat:
        """That format, with the template's own layout first."""
        tools = TOOL_FORMATS[name]
        return replace(tools, layouts=tuple(sorted(tools.layouts, key=self._match_score, reverse=True)))

    def _match_score(self, layout: Layout) -> int:
        """How well the start of a call in this layout matches the template's. 0 if it does not."""
        start = layout.opening + layout.start
        if layout.arguments_key:
            start += f'{{"name": "{_PROBE}", "{layout.arguments_key}"'
        else:
            start += _PROBE + layout.name_end.replace(CALL_ID, "0") + layout.arguments.opening
        if "".join(start.split()) not in "".join(self._rendered_call.split()):
            return 0
        # Some layouts differ only in their whitespace.
        return 2 * len(start) if start.strip() in self._rendered_call else len(start)

    @cached_property
    def _rendered_call(self) -> str:
        """Tries each form of id, because a template may print the id in place of the name."""
        ids = {tools.call_id("0", _PROBE, 0) for tools in TOOL_FORMATS.values()}
        return "".join(self._try(self._calls([_PROBE], call_id)) for call_id in sorted(ids))

    def _calls(self, names: list[str], call_id: str = "", **fields: Any) -> list[Message]:
        arguments = '{"key": "value"}' if self.needs_arguments_as_text else {"key": "value"}
        return _round_of_calls(names, arguments, call_id, **fields)

    def _shows(self, messages: list[Message]) -> bool:
        return _PROBE in self._try(messages)

    def _try(self, messages: list[Message], function: dict[str, Any] = _FUNCTION) -> str:
        """The prompt, or "" if the template refuses."""
        try:
            return self.render(messages, tools=[{"type": "function", "function": function}])
        except RequestError:
            return ""


def _probe_message(role: str) -> Message:
    return {"role": role, "content": _PROBE}


def _round_of_calls(names: list[str], arguments: object, call_id: str = "", **fields: Any) -> list[Message]:
    """A question, a message that calls these functions, and their results."""
    calls = []
    results = []
    for index, name in enumerate(names):
        own_id = call_id or f"call{index:05d}"  # a form that every template takes
        calls.append({"id": own_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        results.append({"role": "tool", "tool_call_id": own_id, "content": "A result."})
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]
