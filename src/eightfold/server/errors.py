"""Errors, in OpenAI's shape and in Anthropic's."""

import re
from typing import Any

from eightfold.api.engine_client import EngineStoppedError, ReplicaLostError
from eightfold.console import log
from eightfold.errors import ModelError, RequestError

_OPENAI_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 500: "api_error", 503: "api_error"}
_ANTHROPIC_PATH = re.compile(r"/v1/messages(/|$)")  # it may follow --root-path
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ContextLengthError(RequestError):
    """A prompt, with the output that it asks for, does not fit in the context."""

    def __init__(self, prompt_tokens: int, output_tokens: int, context: int) -> None:
        needed = prompt_tokens + output_tokens
        # Clients look for "maximum context length" to know that they should shorten the prompt.
        super().__init__(
            f"This model's maximum context length is {context} tokens, but the request needs "
            f"{needed}: {prompt_tokens} for the prompt and {output_tokens} for the output.",
            "max_tokens" if prompt_tokens < context else None,
        )
        self.prompt_tokens = prompt_tokens


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = _HEADERS.get(status)

    @staticmethod
    def of(error: Exception) -> "APIError":
        """Gives any exception its HTTP status. An unexpected one is logged, and its text is not sent."""
        if isinstance(error, APIError):
            return error
        if isinstance(error, ModelError):
            return APIError(500, str(error))
        if isinstance(error, RequestError):
            return APIError(400, str(error), error.param)
        if isinstance(error, EngineStoppedError | ReplicaLostError):
            return APIError(503, str(error))
        log.error("A request failed.", exc_info=error)
        return APIError(500, "The server failed on this request. Its log has the cause.")

    def body(self, path: str) -> dict[str, Any]:
        """In the shape of the API to which the request's path belongs."""
        return self.anthropic_body() if _ANTHROPIC_PATH.search(path) else self.openai_body()

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        code = self.code or self.status
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}
