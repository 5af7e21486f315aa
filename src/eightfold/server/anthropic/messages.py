"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator

from eightfold.errors import RequestError
from eightfold.server.anthropic.messages_body import CountTokensBody, MessagesBody
from eightfold.server.blocks import Block, BlockWriter
from eightfold.server.chat_request import ChatRequest, read_chat_request
from eightfold.server.errors import APIError, ContextLengthError
from eightfold.server.json_reply import EncodedJson, Json
from eightfold.server.request import read_conversation
from eightfold.server.served_model import ServedModel
from eightfold.server.tokenize import read_tokens
from eightfold.server.translation import TranslatedChatBody, naming_fields
from eightfold.text.tokenizer import TextTooLongError

_CLIENT_NAMES = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}
_DELTAS = {  # for each kind of block, the type of its deltas and their field
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop a thought that has no signature. Nothing checks it


def read_messages(model: ServedModel, body: MessagesBody) -> "MessagesWriter":
    context = model.facts.context
    fields = body.chat_fields() | {"max_tokens": min(body.max_tokens, context)}
    if body.stop_sequences:
        fields["stop"] = body.stop_sequences
    try:
        with naming_fields(_CLIENT_NAMES):
            request = read_chat_request(model, TranslatedChatBody.from_fields(fields))
    # Claude Code compacts the conversation when it reads these words.
    except ContextLengthError as error:
        message = f"prompt is too long: {error.prompt_tokens} tokens > {context - 1} maximum"
        raise RequestError(message) from None
    except TextTooLongError as error:
        raise RequestError(f"prompt is too long. {error}") from None
    return MessagesWriter(model, body, request)


def count_tokens(model: ServedModel, body: CountTokensBody) -> Json:
    with naming_fields(_CLIENT_NAMES):
        conversation = read_conversation(model, TranslatedChatBody.from_fields(body.chat_fields()))
        return {"input_tokens": len(read_tokens(model, conversation, "count_tokens"))}


class MessagesWriter(BlockWriter):
    def __init__(self, model: ServedModel, body: MessagesBody, request: ChatRequest) -> None:
        # Some models think although they are told not to. A client that told them so expects no thought.
        super().__init__(request, body.stream, include_reasoning=body.enable_thinking is not False)
        self._header = {
            "id": f"msg_{body.reply_id}",
            "type": "message",
            "role": "assistant",
            "model": body.model or model.names[0],
        }

    def _whole(self) -> Json:
        content = list(map(_content_block, self._blocks))
        return {**self._header, "content": content, **self._stop_fields(), "usage": self._usage()}

    def _on_start(self) -> Iterator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._header, **unfinished, "usage": self._usage()}}

    def _on_open(self, block: Block) -> Iterator[Json]:
        content = _content_block(block)
        if block.kind == "reasoning":
            content["signature"] = ""  # it comes in the last delta
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _on_text(self, block: Block, text: str) -> Iterator[Json]:
        delta_type, field = _DELTAS[block.kind]
        yield _delta_event(block, {"type": delta_type, field: text})

    def _on_close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _on_finish(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _on_error(self, error: APIError) -> Iterator[Json]:
        yield error.anthropic_body()

    def _stop_fields(self) -> Json:
        if self._finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" and block.complete for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self._stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._generated_tokens,
        }


def _content_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _call_input(block)}


def _call_input(block: Block) -> EncodedJson:
    """A broken call has no input, since a tool should not run on a part of its arguments."""
    return EncodedJson(block.text if block.complete and block.text else "{}")


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
