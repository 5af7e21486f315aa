"""The errors that a user can cause."""

import difflib
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class EightfoldError(Exception):
    """A problem with the user's input or machine. The message gives the cause and the remedy."""


class RequestError(EightfoldError, ValueError):
    """One request cannot be served. It is a ValueError because that is what vLLM's callers catch."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is at fault, if it is known


class ModelError(RequestError):
    """One request failed because of the model, as when its logits are not finite."""


class Blockers:
    """Collects the errors that stop a start, so that the user learns of them all at once.

    Each has a topic, such as "flags" or "fit". `topic in blockers` tells whether one was found.
    """

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, EightfoldError]] = {}  # by message, so that none is repeated

    def __len__(self) -> int:
        return len(self._found)

    def __contains__(self, topic: str) -> bool:
        return any(topic == found for found, _ in self._found.values())

    def add(self, topic: str, error: EightfoldError) -> None:
        self._found.setdefault(str(error), (topic, error))

    def attempt(
        self, topic: str, step: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _T | None:
        """The step's result, or None if it raised a blocker."""
        try:
            return step(*args, **kwargs)
        except EightfoldError as error:
            self.add(topic, error)
            return None

    def raise_if_any(self) -> None:
        found = list(self._found.values())
        if len(found) == 1:
            raise found[0][1]
        if found:
            lines = [f"  {number}. [{topic}] {error}" for number, (topic, error) in enumerate(found, start=1)]
            raise EightfoldError("\n".join([f"{len(found)} problems stop this start:", *lines]))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name; empty if nothing is close.

    A name is close if it is the only one that starts so, or if few characters differ. A ratio would not do:
    unrelated flags share long parts, such as "-parallel-size".
    """
    length = len(name.lstrip("-"))
    if length < 3:
        return ""
    known = list(known)
    close = [candidate for candidate in known if candidate.startswith(name)]
    if len(close) != 1:
        allowed = min(max(length // 4, 1), 3)
        similar = difflib.get_close_matches(name, known)
        close = [candidate for candidate in similar if _differing_characters(name, candidate) <= allowed]
    return f" Did you mean {close[0]!r}?" if close else ""


def _differing_characters(first: str, second: str) -> int:
    shared = sum(block.size for block in difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    return max(len(first), len(second)) - shared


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
