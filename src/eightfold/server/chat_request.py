"""Turns a chat body into what the engine takes, and the parsers of what it will write."""

import sys
from typing import NamedTuple

from eightfold.api.messages import Submission
from eightfold.errors import RequestError
from eightfold.server.protocol import ChatBody, Tool
from eightfold.server.request import (
    make_submission,
    read_content_rule,
    read_conversation,
    read_sampling_params,
    read_truncation,
)
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar import Function, OutputFormat
from eightfold.text.parsers import MARKERS, OutputParser
from eightfold.text.prepare import prepare
from eightfold.text.tokenizer import Tokenizer


class ChatRequest(NamedTuple):
    submission: Submission
    parsers: list[OutputParser]  # one for each choice


def read_chat_request(model: ServedModel, body: ChatBody) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    functions = _callable_functions(model, body)
    reasoning_parser = model.options.reasoning_parser
    skip_special_tokens = body.skip_special_tokens
    if (reasoning_parser or functions) and _has_special_markers(model.facts.require_tokenizer()):
        skip_special_tokens = False  # the parsers must see the markers
    params = read_sampling_params(
        model,
        body,
        max_tokens=body.requested_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        skip_special_tokens=skip_special_tokens,
    )
    prompt = prepare(
        model.facts,
        read_conversation(model, body),
        output_format=_output_format(body, functions),
        reasoning_parser=reasoning_parser,
        add_special_tokens=body.add_special_tokens,
        truncation=read_truncation(model, body),
    )
    submission = make_submission(model, body, [prompt], params)
    parsers = [
        OutputParser(
            reasoning=bool(reasoning_parser),
            starts_in_reasoning=prompt.starts_in_reasoning,
            max_calls=0 if not functions else sys.maxsize if body.parallel_tool_calls else 1,
        )
        for _ in range(params.n)
    ]
    return ChatRequest(submission, parsers)


def _callable_functions(model: ServedModel, body: ChatBody) -> list[Function]:
    if body.tool_choice == "none":
        return []
    functions = [Function(tool.function.name, tool.function.parameters) for tool in body.parsed_tools]
    if isinstance(body.tool_choice, Tool):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    if body.tool_choice != "auto" and not functions:
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    if body.tool_choice == "auto" and functions and not model.options.enable_auto_tool_choice:
        flags = "--enable-auto-tool-choice and --tool-call-parser"
        raise RequestError(f'tool_choice "auto" needs a server started with {flags}.', "tool_choice")
    return functions


def _output_format(body: ChatBody, functions: list[Function]) -> OutputFormat | None:
    content_rule = read_content_rule(body)
    several_calls = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    if body.tool_choice not in ("none", "auto"):
        return OutputFormat(None, functions, several_calls)
    if content_rule:
        return OutputFormat(content_rule, functions, several_calls)
    return None  # the model writes freely, and the parser finds any calls


def _has_special_markers(tokenizer: Tokenizer) -> bool:
    return any(tokenizer.added_ids.get(marker) in tokenizer.special_ids for marker in MARKERS)
