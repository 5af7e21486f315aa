"""`/v1/completions`."""

import codecs
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from eightfold.api.messages import Delta
from eightfold.engine.logprobs import Position
from eightfold.server.errors import APIError
from eightfold.server.json_reply import Json, lazy_if_long
from eightfold.server.openai.protocol import Completion
from eightfold.server.openai.response import Writer, finite
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar import Grammar, content_rule


class _Offsets:
    """Counts the characters of a text that comes as tokens' bytes."""

    def __init__(self) -> None:
        self._count, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, data: bytes) -> int:
        start, self._count = self._count, self._count + len(self._decoder.decode(data))
        return start

    def place_in(self, echo: str, data: bytes, special: bool) -> int:
        """A tokenizer may add tokens to a prompt, and a space before its first word."""
        start, piece = self._count, self._decoder.decode(data)
        if not echo.startswith(piece, start):
            piece = "" if special else piece.removeprefix(" ")
        self._count = min(start + len(piece), len(echo))
        return start


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    body: Completion

    def __init__(self, served: ServedModel, body: Completion) -> None:
        super().__init__(served, body)
        grammar = Grammar(served.special_rule)
        if rule := content_rule(body):
            grammar.allow_content(rule)
        # Evaluation harnesses score a text by asking for its echo and no more.
        self._echo_only = body.echo and body.max_tokens == 0
        echoed = body.logprobs if body.echo and body.prompt_logprobs is None else body.prompt_logprobs
        self.submission = served.submission(
            body,
            (self._token_ids(prompt) for prompt in body.prompts),
            grammar.text(),
            max_tokens=1 if self._echo_only else self._max_tokens(),
            logprobs=body.logprobs,
            prompt_logprobs=echoed,
        )
        self._echoes = list(map(self._echo, body.prompts, self.submission.prompts)) if body.echo else []
        self._offsets: dict[int, _Offsets] = defaultdict(_Offsets)

    def _max_tokens(self) -> int | None:
        asked, default = self.body.max_tokens, self.served.defaults.get("max_tokens")
        return (
            min(asked, default)
            if asked and default and "max_tokens" not in self.body.model_fields_set
            else asked
        )

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) and prompt:
            return self.served.encode(self.body, prompt, self.body.add_special_tokens)
        if prompt in ("", []):
            raise APIError(400, "The prompt is empty.", "prompt")
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise APIError(400, "prompt must be text, a list of token ids, or a list of either.", "prompt")
        self.served.require_known(prompt, "prompt")
        return prompt

    def _echo(self, prompt: Any, token_ids: Sequence[int]) -> str:
        if isinstance(prompt, str) and not self.body.truncate_prompt_tokens:
            return prompt
        if self.served.engine.tokenizer is None:
            return ""
        text = self.served.tokenizer.decode(list(token_ids))
        # A character that the prompt leaves unfinished is the output's to give.
        return text if self._echo_only else text.removesuffix("\ufffd")

    def choices(self, delta: Delta) -> list[Json]:
        if self._echo_only:
            delta = delta._replace(
                text="", token_ids=array("i"), logprobs=None, finish_reason="length", stop_reason=None
            )
        echo = self._echoes[delta.choice // self.body.n] if delta.start and self.body.echo else ""
        choice = {
            "index": delta.choice,
            "text": echo + delta.text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = lazy_if_long(delta.token_ids, len(delta.token_ids))
        return [choice | self.about_prompt(delta)]

    def _logprobs(self, delta: Delta) -> Json:
        echoed = self.prompt_of(delta.choice) if delta.start and self.body.echo else ()

        def positions() -> Iterator[Position | None]:
            if delta.start and echoed:
                yield None  # nothing predicts the first token
                yield from delta.start.prompt_logprobs or ()
            yield from delta.logprobs or ()

        scored = zip(chain(echoed, delta.token_ids), positions(), strict=True)
        columns = {
            "tokens": map(self.token_text, chain(echoed, delta.token_ids)),
            "token_logprobs": (found and finite(found[token]) for token, found in scored),
            "top_logprobs": (found and self._by_text(found) for found in positions()),
            "text_offset": self._text_offsets(delta),
        }
        length = len(echoed) + len(delta.token_ids)
        return {name: lazy_if_long(column, length) for name, column in columns.items()}

    def _text_offsets(self, delta: Delta) -> Iterator[int]:
        offsets, spell = self._offsets[delta.choice], self.served.token_bytes
        special = self.served.tokenizer.special_ids if self.served.engine.tokenizer else frozenset()
        if delta.start and self.body.echo:
            echo = self._echoes[delta.choice // self.body.n]
            for token in self.prompt_of(delta.choice):
                yield offsets.place_in(echo, spell(token), token in special)
        for token in delta.token_ids:
            hidden = self.submission.params.skip_special_tokens and token in special
            yield offsets.place(b"" if hidden else spell(token))

    def _by_text(self, found: Position) -> dict[str, float]:
        """Likeliest first. Where two tokens read alike, the likelier stands."""
        named: dict[str, float] = {}
        for token, score in sorted(found.items(), key=lambda item: item[1].rank):
            named.setdefault(self.token_text(token), finite(score))
        return named
