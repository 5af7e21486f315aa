"""Errors, in OpenAI's shape."""

from typing import Any

from eightfold.api.async_llm import EngineStoppedError
from eightfold.console import log
from eightfold.errors import ModelError, RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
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
        if isinstance(error, EngineStoppedError):
            return APIError(503, str(error))
        log.error("A request failed.", exc_info=error)
        return APIError(500, "The server failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}
