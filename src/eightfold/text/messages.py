"""Checks messages as clients send them, and gives them one form.

In that form `content` is text, no field is null, and a call has an id, a type, and a mapping of arguments.
"""

import json
from collections.abc import Mapping
from typing import Any

from eightfold.errors import RequestError

Message = dict[str, Any]

# Arguments that are not a JSON object are shown under this key. Clients send a broken call again with every
# turn, so refusing it would end the conversation for good.
_INVALID_ARGUMENTS = "invalid_arguments"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file")


def thought_fields(thought: str) -> dict[str, str]:
    """A message's thought, under each name that a template may read."""
    return dict.fromkeys(_THOUGHT_FIELDS, thought)


def normalize_messages(messages: object) -> list[Message]:
    """Returns new messages, which the caller may change."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("A conversation must be a non-empty list of messages.")
    return [_normalize_message(message) for message in messages]


def _normalize_message(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must be a dict with a role and content, not {repr(message)[:80]}.")
    normalized = {key: value for key, value in message.items() if value is not None}
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        content = message.get("refusal") or ""
    thoughts = [message.get(name) for name in _THOUGHT_FIELDS]
    if isinstance(content, list):
        thoughts.append("\n".join(part["thinking"] for part in content if _is_thought(part)))
        content = "\n".join(_text_of(part) for part in content if not _is_thought(part))
    if not isinstance(content, str):
        raise RequestError(f"A message's content must be text, not {repr(content)[:80]}.")
    normalized["content"] = content
    thought = next((thought for thought in thoughts if thought and isinstance(thought, str)), None)
    if thought:
        normalized |= thought_fields(thought)
    tool_calls = normalized.pop("tool_calls", None)
    if tool_calls:
        if not isinstance(tool_calls, list | tuple):
            raise RequestError(f"tool_calls must be a list of calls, not {repr(tool_calls)[:80]}.")
        normalized["tool_calls"] = [_normalize_call(call) for call in tool_calls]
    return normalized


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("thinking"), str)


def _text_of(part: object) -> str:
    text = part
    if isinstance(part, Mapping):
        if part.get("type") in _MEDIA_PARTS:
            raise RequestError(f"A message's content must be text. Eightfold takes no {part['type']} parts.")
        text = part.get("text", part.get("refusal"))
    if not isinstance(text, str):
        raise RequestError(f"A message's content must be text, not {repr(part)[:80]}.")
    return text


def _normalize_call(call: object) -> dict[str, Any]:
    """As in Transformers, a call may also be just its function."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise RequestError(f"An entry of tool_calls must be a call of a function, not {repr(call)[:80]}.")
    if not isinstance(function.get("name"), str):
        raise RequestError(f"An entry of tool_calls needs its function's name: {repr(call)[:80]}.")
    function = {"name": function["name"], "arguments": _read_arguments(function.get("arguments"))}
    return {**call, "id": str(call.get("id") or ""), "type": "function", "function": function}


def _read_arguments(arguments: object) -> Mapping[str, Any]:
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            return {_INVALID_ARGUMENTS: arguments}
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, Mapping) else {_INVALID_ARGUMENTS: str(arguments)}
