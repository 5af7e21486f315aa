"""What the writers of chat and completions share. Each adds its own way of writing a choice."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar

from eightfold.api.messages import Submission
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import Logprob, TokenLogprobs
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, LazyList, lazy_if_long
from eightfold.server.protocol import GenerationBody, StreamOptions
from eightfold.server.served_model import ServedModel
from eightfold.server.writer import Writer, server_sent_event

_MIN_LOGPROB = -9999.0  # JSON has no -inf


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, submission: Submission) -> None:
        super().__init__(submission, body.stream)
        self._facts = model.facts
        self._return_token_ids = body.return_token_ids
        self._return_prompt_logprobs = body.prompt_logprobs is not None
        self._tokens_as_ids = body.return_tokens_as_token_ids
        if self._tokens_as_ids is None:
            self._tokens_as_ids = model.options.return_tokens_as_token_ids
        self._header = {
            "id": f"{self.id_prefix}-{body.reply_id}",
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }

        stream_options = body.stream_options or StreamOptions()
        self._usage_at_end = model.options.enable_force_include_usage or stream_options.include_usage
        self._usage_in_each_chunk = self._usage_at_end and stream_options.continuous_usage_stats
        self._usage_details = model.options.enable_prompt_tokens_details
        self._output_is_discarded = body.requested_tokens == 0

    def response(self, deltas: list[Delta]) -> Json:
        self._count(deltas)
        deltas = sorted(deltas, key=lambda delta: delta.choice)
        choices = LazyList(chain.from_iterable(map(self._choices, deltas)), batch=1)
        return {**self._header, **self._first_fields(deltas[0]), "choices": choices, "usage": self._usage()}

    def events(self, deltas: list[Delta]) -> Iterator[str]:
        first_fields = self._first_fields(deltas[0]) if self._generated_tokens == 0 else {}
        self._count(deltas)
        usage = {"usage": self._usage()} if self._usage_in_each_chunk else {}
        for delta in deltas:
            for choice in self._choices(delta):
                yield from server_sent_event({**self._header, "choices": [choice], **usage, **first_fields})
                first_fields = {}

    def last_events(self, error: APIError | None) -> Iterator[str]:
        if error:
            yield from server_sent_event(error.openai_body())
        elif self._usage_at_end:
            yield from server_sent_event({**self._header, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    @abstractmethod
    def _choices(self, delta: Delta) -> list[Json]:
        """In a stream, each choice becomes a chunk. Otherwise there is exactly one."""

    def _first_fields(self, first: Delta) -> Json:
        """Extra fields of the unstreamed response, or of a stream's first chunk."""
        return {}

    def _token_text(self, token: int) -> str:
        data = self._facts.token_bytes(token)
        if self._tokens_as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _prompt_fields(self, delta: Delta) -> Json:
        """vLLM's `prompt_token_ids` and `prompt_logprobs`, if they were asked for."""
        fields: Json = {}
        if not delta.prefill:
            return fields
        prompt = self.submission.prompt_of(delta.choice)
        if self._return_token_ids:
            fields["prompt_token_ids"] = lazy_if_long(prompt, len(prompt))
        if self._return_prompt_logprobs and delta.prefill.prompt_logprobs is not None:
            positions = map(self._prompt_position, delta.prefill.prompt_logprobs)
            fields["prompt_logprobs"] = lazy_if_long(chain([None], positions), len(prompt))
        return fields

    def _prompt_position(self, position: TokenLogprobs) -> dict[int, Json]:
        tokenizer = self._facts.tokenizer
        return {
            token: {
                "logprob": finite(logprob),
                "rank": logprob.rank,
                "decoded_token": tokenizer.piece(token) if tokenizer else None,
            }
            for token, logprob in position.items()
        }

    def _usage(self) -> Json:
        prompt = self._prompt_tokens
        output = 0 if self._output_is_discarded else self._generated_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if self._usage_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        return usage


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _MIN_LOGPROB)


def likeliest_first(position: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: item[1].rank)
