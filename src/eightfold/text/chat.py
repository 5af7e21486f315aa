"""Renders a conversation with a chat template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from eightfold.errors import RequestError, one_line
from eightfold.text.tokenizer import Tokenizer


@dataclass
class Conversation:
    messages: object  # as the user gave them; `render_chat` checks them
    template: str | None = None  # Jinja text, in place of the model's own template
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def render_chat(tokenizer: Tokenizer, conversation: Conversation) -> str:
    if not isinstance(conversation.messages, list | tuple) or not conversation.messages:
        raise RequestError("A conversation must be a non-empty list of messages.")
    if conversation.template is None and not tokenizer.backend.chat_template:
        raise RequestError("This model has no chat template. Pass chat_template, or use generate.")
    messages = [_normalize_message(message) for message in conversation.messages]
    # A template that does not know the developer role would drop such a message.
    if "developer" not in str(conversation.template or tokenizer.backend.chat_template):
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
    kwargs = {"add_generation_prompt": True, **conversation.template_kwargs}
    try:
        text: str = tokenizer.backend.apply_chat_template(
            messages, chat_template=conversation.template, tokenize=False, **kwargs
        )
    except Exception as error:  # a template can raise anything
        raise RequestError(f"The chat template refused the conversation: {one_line(error)}") from error
    return text


def _normalize_message(message: object) -> dict[str, Any]:
    """Converts a message as OpenAI's clients send it into a new one as templates expect it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must be a dict with a role and content, not {repr(message)[:80]}.")
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # a message of only tool calls
        content = ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise RequestError(f"A message's content must be text, not {repr(content)[:80]}.")
    normalized = {key: value for key, value in message.items() if value is not None}
    normalized["content"] = content
    if "reasoning" in normalized:
        normalized.setdefault("reasoning_content", normalized["reasoning"])
    tool_calls = normalized.pop("tool_calls", None)
    if tool_calls:
        normalized["tool_calls"] = _normalize_tool_calls(tool_calls)
    return normalized


def _normalize_tool_calls(tool_calls: Any) -> list[dict[str, Any]]:
    """Clients send a call's arguments as JSON text, and templates expect an object."""
    try:
        normalized = [dict(call) for call in tool_calls]
        for call in normalized:
            arguments = call.get("function", {}).get("arguments")
            if isinstance(arguments, str):
                call["function"] = {**call["function"], "arguments": json.loads(arguments or "{}")}
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise RequestError(
            f"tool_calls must be a list of calls whose arguments are JSON, not {repr(tool_calls)[:80]}."
        ) from error
    return normalized
