"""Turns a chat body into what the engine takes, and the parsers of what it will write."""

from typing import NamedTuple

from eightfold.api.messages import Submission
from eightfold.errors import RequestError
from eightfold.server.protocol import AllowedToolsChoice, ChatBody, Tool
from eightfold.server.request import (
    make_submission,
    read_content_rule,
    read_conversation,
    read_sampling_params,
    read_truncation,
)
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar.output import Function, OutputFormat
from eightfold.text.parsers.parser import OutputParser
from eightfold.text.prepare import prepare


class ChatRequest(NamedTuple):
    submission: Submission
    parsers: list[OutputParser]  # one for each choice


def read_chat_request(model: ServedModel, body: ChatBody) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    output_format = _output_format(model, body)
    params = read_sampling_params(
        model, body, max_tokens=body.requested_tokens, logprobs=body.top_logprobs if body.logprobs else None
    )
    prompt = prepare(
        model.facts,
        read_conversation(model, body),
        output_format=output_format,
        add_special_tokens=body.add_special_tokens,
        truncation=read_truncation(model, body),
    )
    submission = make_submission(model, body, [prompt], params)._replace(syntax=prompt.syntax)
    return ChatRequest(submission, [OutputParser(prompt.syntax) for _ in range(params.n)])


def _output_format(model: ServedModel, body: ChatBody) -> OutputFormat:
    mode, functions = _read_tool_choice(body)
    if mode == "required" and not functions:
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    if mode == "auto" and functions and not model.options.enable_auto_tool_choice:
        flags = f"--enable-auto-tool-choice --tool-call-parser {model.formats.tool_parser}"
        raise RequestError(f'tool_choice "auto" needs a server started with {flags}.', "tool_choice")
    return OutputFormat(
        content_rule=read_content_rule(body),
        functions=functions,
        call_required=mode == "required",
        several_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        tool_format=model.formats.tool_format,
        reasoning=model.formats.reasoning,
        has_strict_tool=any(tool.function.strict for tool in body.parsed_tools),
    )


def _read_tool_choice(body: ChatBody) -> tuple[str, list[Function]]:
    """Returns "none", "auto" or "required", and the functions that may be called."""
    choice = body.tool_choice
    definitions = {tool.function.name: tool.function for tool in body.parsed_tools}
    # Of two functions with one name, the strict one counts.
    definitions |= {tool.function.name: tool.function for tool in body.parsed_tools if tool.function.strict}
    if isinstance(choice, Tool):
        mode = "required"
        names = [choice.function.name]
    elif isinstance(choice, AllowedToolsChoice):
        mode = choice.allowed_tools.mode
        names = [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        mode = choice
        names = [] if choice == "none" else list(definitions)
    functions = []
    for name in dict.fromkeys(names):
        if name not in definitions:
            raise RequestError(f"tool_choice asks for {name[:80]!r}, which is not in tools.", "tool_choice")
        functions.append(Function(name, definitions[name].parameters, bool(definitions[name].strict)))
    return mode, functions
