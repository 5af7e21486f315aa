"""`/v1/chat/completions`."""

import uuid
from collections import Counter

from eightfold.api.messages import Submission
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import Logprob, TokenLogprobs
from eightfold.errors import RequestError
from eightfold.server.json_reply import Json, lazy_if_long
from eightfold.server.openai.protocol import ChatBody, Tool
from eightfold.server.openai.request import (
    make_submission,
    read_content_rule,
    read_conversation,
    read_sampling_params,
    read_truncation,
)
from eightfold.server.openai.writer import Writer, finite, likeliest_first
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar import Function, OutputFormat
from eightfold.text.parsers import MARKERS, OutputParser
from eightfold.text.prepare import prepare
from eightfold.text.tokenizer import Tokenizer


def read_chat(model: ServedModel, body: ChatBody) -> "ChatWriter":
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
            tool_calls=bool(functions),
        )
        for _ in range(params.n)
    ]
    return ChatWriter(model, body, submission, parsers)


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


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, model: ServedModel, body: ChatBody, submission: Submission, parsers: list[OutputParser]
    ) -> None:
        """`parsers` has one for each choice."""
        super().__init__(model, body, submission)
        self._parsers = parsers
        self._call_counts: Counter[int] = Counter()  # by choice
        self._include_reasoning = body.include_reasoning
        self._parallel_tool_calls = body.parallel_tool_calls
        # As at OpenAI, the call of a named function ends with "stop".
        self._finish_reason_of_calls = "stop" if isinstance(body.tool_choice, Tool) else "tool_calls"
        self._echo = ""
        last = body.messages[-1]
        if body.echo and last["role"] == "assistant" and isinstance(last.get("content"), str):
            self._echo = last["content"]

    def _first_fields(self, first: Delta) -> Json:
        return self._prompt_fields(first)

    def _choices(self, delta: Delta) -> list[Json]:
        message = self._message(delta)
        finish_reason = delta.finish_reason
        if finish_reason == "stop" and self._call_counts[delta.choice]:
            finish_reason = self._finish_reason_of_calls
        blank: Json = {"index": delta.choice, "logprobs": None, "finish_reason": None}
        fields: Json = {"finish_reason": finish_reason, "stop_reason": delta.stop_reason}
        if delta.logprobs:
            positions = map(self._position, delta.token_ids, delta.logprobs)
            fields["logprobs"] = {"content": lazy_if_long(positions, len(delta.token_ids))}
        if self._return_token_ids:
            fields["token_ids"] = lazy_if_long(delta.token_ids, len(delta.token_ids))

        if not self.stream:
            defaults = {"role": "assistant", "content": None if message else ""}
            return [blank | {"message": defaults | message} | fields]
        choices = [blank | {"delta": message} | fields]
        if delta.prefill:
            choices.insert(0, blank | {"delta": {"role": "assistant", "content": ""}})
        return choices

    def _message(self, delta: Delta) -> Json:
        """The fields that the delta adds to its choice's message."""
        parsed = self._parsers[delta.choice].feed(delta.text, last=delta.finish_reason is not None)
        message: Json = {}
        if parsed.reasoning and self._include_reasoning:
            message["reasoning"] = parsed.reasoning
            message["reasoning_content"] = parsed.reasoning  # its name in older clients
        for call in parsed.tool_calls:
            index = self._call_counts[delta.choice]
            if index > 0 and not self._parallel_tool_calls:
                break
            self._call_counts[delta.choice] += 1
            entry: Json = {"index": index} if self.stream else {}
            entry |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(entry)
        content = self._echo + parsed.content if delta.prefill else parsed.content
        if content:
            message["content"] = content
        return message

    def _position(self, token: int, position: TokenLogprobs) -> Json:
        top = likeliest_first(position)[: self.submission.params.logprobs]
        top_logprobs = [self._logprob(other, logprob) for other, logprob in top]
        return self._logprob(token, position[token]) | {"top_logprobs": top_logprobs}

    def _logprob(self, token: int, logprob: Logprob) -> Json:
        data = list(self._facts.token_bytes(token))
        return {"token": self._token_text(token), "logprob": finite(logprob), "bytes": data}
