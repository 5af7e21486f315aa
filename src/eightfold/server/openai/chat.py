"""`/v1/chat/completions`."""

from collections import Counter

from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import Logprob, TokenLogprobs
from eightfold.server.chat_request import ChatRequest, read_chat_request
from eightfold.server.json_reply import Json, lazy_if_long
from eightfold.server.openai.writer import ChoicesWriter, finite, likeliest_first
from eightfold.server.protocol import ChatBody, Tool
from eightfold.server.served_model import ServedModel
from eightfold.text.parsers.events import Arguments, CallEnd, CallStart, Content, Reasoning


def read_chat(model: ServedModel, body: ChatBody) -> "ChatWriter":
    return ChatWriter(model, body, read_chat_request(model, body))


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, request: ChatRequest) -> None:
        super().__init__(model, body, request.submission)
        self._parsers = request.parsers
        self._call_counts: Counter[int] = Counter()  # by choice
        self._choices_with_a_complete_call: set[int] = set()
        self._include_reasoning = body.include_reasoning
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
        if finish_reason == "stop" and delta.choice in self._choices_with_a_complete_call:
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
        reasoning = ""
        content = self._echo if delta.prefill else ""
        calls: dict[int, Json] = {}  # by index
        for event in self._parsers[delta.choice].feed(delta.text, delta.finish_reason):
            match event:
                case Reasoning(text):
                    reasoning += text
                case Content(text):
                    content += text
                case CallStart(call_id, name):
                    function = {"name": name, "arguments": ""}
                    index = self._call_counts[delta.choice]
                    calls[index] = {"id": call_id, "type": "function", "function": function}
                    self._call_counts[delta.choice] += 1
                case Arguments(text):
                    index = self._call_counts[delta.choice] - 1
                    call = calls.setdefault(index, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case CallEnd(complete=True):
                    self._choices_with_a_complete_call.add(delta.choice)

        message: Json = {}
        if reasoning and self._include_reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # its name in older clients
        if content:
            message["content"] = content
        if calls and self.stream:
            message["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        elif calls:
            message["tool_calls"] = list(calls.values())
        return message

    def _position(self, token: int, position: TokenLogprobs) -> Json:
        top = likeliest_first(position)[: self.submission.params.logprobs]
        top_logprobs = [self._logprob(other, logprob) for other, logprob in top]
        return self._logprob(token, position[token]) | {"top_logprobs": top_logprobs}

    def _logprob(self, token: int, logprob: Logprob) -> Json:
        data = list(self._facts.token_bytes(token))
        return {"token": self._token_text(token), "logprob": finite(logprob), "bytes": data}
