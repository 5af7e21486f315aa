"""`/v1/responses`."""

import time
import uuid
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from starlette.responses import Response

from eightfold.engine.delta import Delta
from eightfold.server import limits
from eightfold.server.blocks import Block, BlockWriter
from eightfold.server.chat_request import ChatRequest, read_chat_request
from eightfold.server.errors import APIError, ContextLengthError
from eightfold.server.json_reply import EncodedJson, Json, to_json
from eightfold.server.openai.responses_body import ResponsesBody
from eightfold.server.openai.responses_tools import CustomInput, Origin
from eightfold.server.served_model import ServedModel
from eightfold.server.translation import TranslatedChatBody, naming_fields
from eightfold.server.writer import STREAM_HEADERS, server_sent_event
from eightfold.text.tokenizer import TextTooLongError

_CLIENT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_OVERFLOW = "context_length_exceeded"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def read_responses(model: ServedModel, body: ResponsesBody) -> "ResponsesWriter | Response":
    """Returns a finished response for a stream whose prompt is too long."""
    toolbox = body.toolbox()
    fields = body.chat_fields(toolbox)
    if body.max_output_tokens:
        fields["max_tokens"] = min(body.max_output_tokens, model.facts.context)
    envelope = _Envelope(model, body)
    try:
        with naming_fields(_CLIENT_NAMES):
            request = read_chat_request(model, TranslatedChatBody.from_fields(fields))
    except (ContextLengthError, TextTooLongError) as error:
        overflow = APIError(400, str(error), "input", _OVERFLOW)
        if not body.stream:
            raise overflow from None
        # Codex compacts the conversation only if it finds the code in a stream.
        events = [*envelope.first_events(), envelope.failed_event(overflow, [])]
        text = "".join(piece for event in events for piece in envelope.frame(event))
        return Response(text, headers=STREAM_HEADERS)
    return ResponsesWriter(model, request, body.stream, envelope, toolbox.origins)


class _Envelope:
    """What surrounds the output: the response's own fields, and the numbers of a stream's events."""

    def __init__(self, model: ServedModel, body: ResponsesBody) -> None:
        self.unique = uuid.uuid4().hex
        self._events_sent = 0
        extra = body.model_extra or {}
        self._header: Json = {
            "id": "resp_" + body.reply_id.removeprefix("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or model.names[0],
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "store": False,
        }
        repeated = {
            "instructions": body.instructions,
            "tools": body.sent_tools,
            "tool_choice": body.sent_tool_choice,
            "reasoning": body.sent_reasoning,
            "text": body.sent_text,
            "metadata": body.metadata,
            "temperature": extra.get("temperature"),
            "top_p": extra.get("top_p"),
        }
        # They are kept while the request waits. So they are kept as text, and only up to a size.
        encoded = {name: EncodedJson(to_json(value)) for name, value in repeated.items()}
        if sum(len(value.text) for value in encoded.values()) <= limits.MAX_REPEATED_CHARACTERS:
            self._header |= encoded
        else:
            self._header |= {"tools": [], "tool_choice": "auto"}  # clients require these two

    def response(self, status: str, output: list[Json], **fields: Json) -> Json:
        state = {"status": status, "output": output, "error": None, "incomplete_details": None, "usage": None}
        return {**self._header, **state, **fields}

    def first_events(self) -> Iterator[Json]:
        response = self.response("in_progress", [])
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def failed_event(self, error: APIError, output: list[Json]) -> Json:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        response = self.response("failed", output, error={"code": code, "message": str(error)})
        return {"type": "response.failed", "response": response}

    def frame(self, event: Json) -> Iterator[str]:
        numbered = event | {"sequence_number": self._events_sent}
        self._events_sent += 1
        return server_sent_event(numbered, event["type"])


class ResponsesWriter(BlockWriter):
    """Each block is an item of the output."""

    def __init__(
        self,
        model: ServedModel,
        request: ChatRequest,
        stream: bool,
        envelope: _Envelope,
        origins: dict[str, Origin],
    ) -> None:
        super().__init__(request, stream)
        self._facts = model.facts
        self._envelope = envelope
        self._origins = origins
        self._custom_inputs: dict[int, CustomInput] = {}  # by the index of a custom tool's call
        self._token_ids = array("i")

    def _count(self, deltas: list[Delta]) -> None:
        super()._count(deltas)
        for delta in deltas:
            self._token_ids.extend(delta.token_ids)

    def _frame(self, event: Json) -> Iterator[str]:
        return self._envelope.frame(event)

    def _whole(self) -> Json:
        output = list(map(self._item, self._blocks))
        if self._finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._envelope.response(
                "incomplete", output, usage=self._usage(), incomplete_details=details
            )
        return self._envelope.response("completed", output, usage=self._usage())

    def _on_start(self) -> Iterator[Json]:
        return self._envelope.first_events()

    def _on_open(self, block: Block) -> Iterator[Json]:
        if block.kind == "call" and self._origin(block).is_custom:
            self._custom_inputs[block.index] = CustomInput()
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def _on_text(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._event(block, "reasoning_text.delta", delta=text)
        elif block.kind == "text":
            yield self._event(block, "output_text.delta", delta=text, logprobs=[])
        elif block.index not in self._custom_inputs:
            yield self._event(block, "function_call_arguments.delta", delta=text)
        elif raw := self._custom_inputs[block.index].feed(text):
            yield self._event(block, "custom_tool_call_input.delta", delta=raw)

    def _on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._event(block, "reasoning_text.done", text=block.text)
        elif block.kind == "text":
            yield self._event(block, "output_text.done", text=block.text, logprobs=[])
        elif block.index not in self._custom_inputs:
            name = self._origin(block).name
            yield self._event(block, "function_call_arguments.done", name=name, arguments=block.text)
        else:
            custom_input = self._custom_inputs[block.index]
            if rest := custom_input.finish():
                yield self._event(block, "custom_tool_call_input.delta", delta=rest)
            yield self._event(block, "custom_tool_call_input.done", input=custom_input.text)
        if block.kind != "call":
            yield self._event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _on_finish(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _on_error(self, error: APIError) -> Iterator[Json]:
        yield self._envelope.failed_event(error, list(map(self._item, self._blocks)))

    def _event(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "completed" if block.complete else "incomplete"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        origin = self._origin(block)
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return item | {"type": "custom_tool_call", "input": self._custom_inputs[block.index].text}
        return item | {"type": "function_call", "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._envelope.unique}{block.index}"

    def _origin(self, block: Block) -> Origin:
        return self._origins.get(block.name) or Origin(block.name)

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": self._prompt_tokens + self._generated_tokens,
        }

    def _count_reasoning_tokens(self) -> int:
        """Parsers see only text. So each thought is looked up in the bytes of the output's tokens."""
        thoughts = [block.text.encode() for block in self._blocks if block.kind == "reasoning"]
        if not thoughts:
            return 0
        bytes_of = {token: self._facts.token_bytes(token) for token in set(self._token_ids)}
        pieces = [bytes_of[token] for token in self._token_ids]
        output = b"".join(pieces)
        starts = [0, *accumulate(map(len, pieces[:-1]))]
        count = 0
        end = 0
        for thought in thoughts:
            start = max(output.find(thought, end), end)  # it is not found if it had bytes that are not UTF-8
            end = start + len(thought)
            first_token = bisect_right(starts, start) - 1
            count += bisect_left(starts, end) - first_token
        return min(count, len(pieces))


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
