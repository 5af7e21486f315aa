"""What every generating route's writer has: it turns a request's deltas into JSON or server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from eightfold.api.messages import Submission
from eightfold.engine.delta import Delta
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, json_pieces

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Writer(ABC):
    """A writer lives until its response is sent. So it must not keep the body, which can be large."""

    def __init__(self, submission: Submission, stream: bool) -> None:
        self.submission = submission
        self.stream = stream
        self._prompt_tokens = sum(map(len, submission.prompts))
        self._generated_tokens = 0
        self._cached_tokens = 0

    @abstractmethod
    def response(self, deltas: list[Delta]) -> Json:
        """The unstreamed response, from one delta for each choice."""

    @abstractmethod
    def events(self, deltas: list[Delta]) -> Iterator[str]:
        """The next text of a stream."""

    @abstractmethod
    def last_events(self, error: APIError | None) -> Iterator[str]:
        """The text that ends a stream, which has failed if there is an `error`."""

    def _count(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._generated_tokens += len(delta.token_ids)
            if delta.prefill and delta.choice % self.submission.params.n == 0:  # once for each prompt
                self._cached_tokens += delta.prefill.cached_tokens


def server_sent_event(data: Json, name: str | None = None) -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_pieces(data)
    yield "\n\n"
