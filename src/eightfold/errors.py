"""The errors that a user can cause."""

import difflib
from collections.abc import Iterable


class EightfoldError(Exception):
    """A problem with the user's input or machine. The message gives the cause and the remedy."""


class RequestError(EightfoldError, ValueError):
    """One request cannot be served. It is a ValueError because that is what vLLM's callers catch."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is at fault, if it is known


class ModelError(RequestError):
    """One request failed because of the model, as when its logits are not finite."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name; empty if nothing is close."""
    known = list(known)
    completions = [candidate for candidate in known if candidate.startswith(name)]
    close = completions if len(completions) == 1 else difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def one_line(error: BaseException | str) -> str:
    """Another library's exception, short enough to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def summarize(error: BaseException) -> str:
    """A kernel's exception in one line. Compilers wrap the real error in others that quote source code."""
    while error.__cause__ is not None:
        error = error.__cause__
    compiler_message = getattr(error, "error_message", None)
    text = one_line(compiler_message if isinstance(compiler_message, str) else error)
    return f"{type(error).__name__}: {text}" if str(error).strip() else type(error).__name__
