"""How the served model writes thoughts and calls: from the parser flags, or from its chat template."""

from typing import NamedTuple

from eightfold.console import notice
from eightfold.errors import EightfoldError
from eightfold.server.options import ServerOptions
from eightfold.text.chat_template import ChatTemplate
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.formats import (
    DEFAULT_TOOL_PARSER,
    HARMONY_REASONING,
    HARMONY_TOOLS,
    REASONING_FORMATS,
    TOOL_FORMATS,
)
from eightfold.text.parsers.layout import ReasoningFormat, ToolFormat


class ModelFormats(NamedTuple):
    tool_parser: str
    tool_format: ToolFormat
    reasoning: ReasoningFormat | None


def choose_formats(options: ServerOptions, facts: ModelFacts) -> ModelFormats:
    if facts.tokenizer is None:  # every chat request is refused
        return ModelFormats(DEFAULT_TOOL_PARSER, TOOL_FORMATS[DEFAULT_TOOL_PARSER], None)
    template = facts.chat_template(options.chat_template)
    tool_parser = _choose_tool_parser(options.tool_call_parser, template)
    reasoning = REASONING_FORMATS.get(_choose_reasoning_parser(options.reasoning_parser, template) or "")
    tool_format = template.tool_format(tool_parser)
    # Harmony's thoughts, answers and calls are all messages, so neither of its parsers works alone.
    if tool_format == HARMONY_TOOLS or reasoning == HARMONY_REASONING:
        other_tools = options.tool_call_parser not in (None, "auto", "openai")
        other_reasoning = reasoning not in (None, HARMONY_REASONING)
        if other_tools or other_reasoning:
            raise EightfoldError(
                "--tool-call-parser openai and --reasoning-parser openai_gptoss go together."
            )
        return ModelFormats("openai", HARMONY_TOOLS, HARMONY_REASONING)
    return ModelFormats(tool_parser, tool_format, reasoning)


def _choose_tool_parser(given: str | None, template: ChatTemplate) -> str:
    fitting = template.tool_parser
    detected = fitting or DEFAULT_TOOL_PARSER
    if not given:
        if fitting:
            flags = f"--enable-auto-tool-choice --tool-call-parser {fitting}"
            notice(f"For this model's tool calls, add {flags}.")
        return detected
    if given == "auto":
        reason = (
            "by the chat template" if fitting else "because the chat template shows no format that is known"
        )
        notice(f"--tool-call-parser auto chose {detected}, {reason}.")
    elif fitting and TOOL_FORMATS[fitting] != TOOL_FORMATS[given]:
        notice(f"--tool-call-parser is {given}, but the chat template writes calls as {fitting} reads them.")
    if template.ignores_tools:
        notice("The chat template does not tell the model of a request's tools. See --chat-template.")
    return detected if given == "auto" else given


def _choose_reasoning_parser(given: str | None, template: ChatTemplate) -> str | None:
    fitting = template.reasoning_parser
    if given == "auto":
        notice(f"--reasoning-parser auto chose {fitting or 'none'}, by the chat template.")
        return fitting
    if fitting and not given and REASONING_FORMATS[fitting] != HARMONY_REASONING:
        notice(f"To set this model's reasoning apart from its answer, add --reasoning-parser {fitting}.")
    return given
