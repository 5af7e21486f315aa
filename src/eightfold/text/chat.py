"""Renders a conversation. It is first rearranged where its template would lose or refuse a part of it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eightfold.text.chat_template import ChatTemplate
from eightfold.text.messages import Message, normalize_messages, thought_fields
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.formats import DEFAULT_TOOL_PARSER, TOOL_FORMATS

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates use one name or the other


@dataclass
class Conversation:
    messages: object  # as the user gave them; `render_chat` checks them
    template: str | None = None  # Jinja text, in place of the model's own template
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class RenderedChat(NamedTuple):
    text: str
    calls: int = 0  # in the history
    after_result: bool = False  # the last message is a tool's
    continued: str = ""  # the text of the last message, if the output continues it


class _Turn(NamedTuple):
    message: Message
    results: list[Message]  # of the message's calls

    @property
    def calls(self) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = self.message.get("tool_calls", [])
        return calls


def render_chat(facts: ModelFacts, conversation: Conversation) -> RenderedChat:
    messages = normalize_messages(conversation.messages)
    template = facts.chat_template(conversation.template)
    kwargs = with_both_switches(conversation.template_kwargs)
    if isinstance(kwargs.get("tools"), list):
        kwargs["tools"] = [_adapt_tool(tool, template) for tool in kwargs["tools"]]
    last = messages[-1]
    continued = last["content"] if kwargs.get("continue_final_message") else ""

    turns = _group_turns(_place_instructions(messages, template))
    calls = 0
    for turn in turns:
        if turn.calls:
            _link_results(turn, template, earlier_calls=calls)
            calls += len(turn.calls)
    if any(len(turn.calls) > 1 for turn in turns) and template.needs_single_calls:
        turns = [single for turn in turns for single in _split_calls(turn)]
    if len(turns) > 1 and template.needs_alternation:
        turns = _alternate(turns)
    if turns[-1].results and template.loses_system_after_result:
        turns = _move_system_to_last_question(turns)
    for turn in turns:
        _adapt_fields(turn, template)
    text = template.render([message for turn in turns for message in (turn.message, *turn.results)], **kwargs)
    return RenderedChat(text, calls, last["role"] == "tool", continued)


def with_both_switches(template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Lets either name switch thinking for every family."""
    given = [template_kwargs[name] for name in _THINKING_SWITCHES if name in template_kwargs]
    switches = dict.fromkeys(_THINKING_SWITCHES, given[0]) if given else {}
    return {**switches, **template_kwargs}


def _adapt_tool(tool: object, template: ChatTemplate) -> object:
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool  # such as a Python function, which Transformers describes
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if template.needs_whole_functions:
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    parameters = function.get("parameters")
    has_properties = isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict)
    if has_properties and template.needs_defaults_as_text:
        properties = function["parameters"]["properties"]
        properties = {name: _with_text_default(schema) for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return {**tool, "type": tool.get("type", "function"), "function": function}


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or not ("enum" in schema or "oneOf" in schema):
        return schema
    default = schema.get("default", "")
    return schema if isinstance(default, str) else schema | {"default": json.dumps(default, default=str)}


def _place_instructions(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Moves system messages only if it must, because a changed beginning defeats prefix caching."""
    for index, message in enumerate(messages):
        if message["role"] == "developer":
            taken = template.takes_later_developer if index else template.takes_first_developer
            message["role"] = "developer" if taken else "system"
    if not any(message["role"] == "system" for message in messages[1:]) or not template.needs_system_first:
        return messages
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    return [_join(instructions), *others]


def _join(messages: list[Message]) -> Message:
    """The last message, with the text of them all."""
    return messages[-1] | {"content": "\n\n".join(message["content"] for message in messages)}


def _group_turns(messages: list[Message]) -> list[_Turn]:
    """A result joins its call even across other messages, after which some templates would drop it."""
    turns: list[_Turn] = []
    turn_of: dict[str, _Turn] = {}  # by the ids of calls that have no result yet
    for message in messages:
        owner = None
        if message["role"] == "tool":
            previous = turns[-1] if turns and turns[-1].calls else None
            owner = turn_of.pop(str(message.get("tool_call_id")), previous)
        if owner:
            owner.results.append(message)
        else:
            turns.append(_Turn(message, []))
            turn_of |= {call["id"]: turns[-1] for call in turns[-1].calls}
    return turns


def _link_results(turn: _Turn, template: ChatTemplate, earlier_calls: int) -> None:
    """Gives ids the model's form, and results their calls' order: most templates print no ids."""
    places = _places_of_results(turn)
    # By the template and not by --tool-call-parser, so that `LLM.chat` renders the same prompt.
    convert_id = TOOL_FORMATS[template.tool_parser or DEFAULT_TOOL_PARSER].call_id
    for index, call in enumerate(turn.calls, earlier_calls):
        call["id"] = convert_id(call["id"] or f"call_{index}", call["function"]["name"], index)
    placed = sorted(zip(places, turn.results, strict=True), key=lambda pair: pair[0])
    turn.results[:] = [result | {"tool_call_id": turn.calls[place]["id"]} for place, result in placed]


def _places_of_results(turn: _Turn) -> list[int]:
    """The index of each result's call. Results with an unknown id go to the unanswered calls, in order."""
    place_of = {call["id"]: place for place, call in enumerate(turn.calls)}
    if len(place_of) < len(turn.calls):  # repeated ids tell nothing
        place_of = {}
    known = [place_of.get(str(result.get("tool_call_id"))) for result in turn.results]
    last = len(turn.calls) - 1
    unanswered = iter(sorted(set(range(len(turn.calls))).difference(known)))
    return [next(unanswered, last) if place is None else place for place in known]


def _split_calls(turn: _Turn) -> Iterator[_Turn]:
    """A turn for each call. The first keeps the text and the thought."""
    if not turn.calls:
        yield turn
    results: dict[str, list[Message]] = {}
    for result in turn.results:
        results.setdefault(result["tool_call_id"], []).append(result)
    message = turn.message
    for call in turn.calls:
        yield _Turn(message | {"tool_calls": [call]}, results.pop(call["id"], []))
        message = {"role": "assistant", "content": ""}


def _alternate(turns: list[_Turn]) -> list[_Turn]:
    """Joins neighbours of one role, and puts a blank message where one of the other role is missing."""
    runs: list[list[_Turn]] = []
    for turn in turns:
        role = turn.message["role"]
        previous = runs[-1][-1] if runs else _blank("system")
        if runs and not previous.calls and role == previous.message["role"]:
            runs[-1].append(turn)
            continue
        if role == "user" and previous.calls:
            runs.append([_blank("assistant")])
        elif role == "assistant" and previous.message["role"] == "system":
            runs.append([_blank("user")])
        runs.append([turn])
    return [_Turn(_join([turn.message for turn in run]), run[-1].results) for run in runs]


def _blank(role: str) -> _Turn:
    return _Turn({"role": role, "content": " "}, [])  # templates refuse an empty one


def _move_system_to_last_question(turns: list[_Turn]) -> list[_Turn]:
    """The template puts the system message there too, when the user's message is the last one."""
    first, *others = turns
    questions = [turn.message for turn in others if turn.message["role"] == "user"]
    if first.message["role"] != "system" or not questions:
        return turns
    questions[-1].update(_join([first.message, questions[-1]]))
    return others


def _adapt_fields(turn: _Turn, template: ChatTemplate) -> None:
    message = turn.message
    if turn.calls and template.needs_arguments_as_text:
        for call in turn.calls:
            arguments = call["function"]["arguments"]
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    thought = message.get("reasoning")
    text = message["content"]
    if not thought or message["role"] != "assistant":
        return
    if template.needs_thought_as_part:
        message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
    elif turn.calls and text and template.needs_thought_in_content:
        message["content"] = f"{thought}\n\n{text}"
        for name in thought_fields(thought):
            message.pop(name, None)
