"""`/v1/completions`."""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from eightfold.api.messages import Submission
from eightfold.engine.delta import Delta
from eightfold.engine.logprobs import TokenLogprobs
from eightfold.errors import RequestError
from eightfold.server import limits
from eightfold.server.json_reply import Json, lazy_if_long
from eightfold.server.openai.writer import ChoicesWriter, finite, likeliest_first
from eightfold.server.protocol import CompletionBody
from eightfold.server.request import (
    make_submission,
    read_content_rule,
    read_sampling_params,
    read_truncation,
)
from eightfold.server.served_model import ServedModel
from eightfold.text.grammar.output import OutputFormat
from eightfold.text.prepare import prepare


def read_completion(model: ServedModel, body: CompletionBody) -> "CompletionWriter":
    sources = _split_prompts(body)
    output_format = OutputFormat(read_content_rule(body))
    prompt_logprobs = body.prompt_logprobs
    if body.echo and prompt_logprobs is None:
        prompt_logprobs = body.logprobs
    params = read_sampling_params(
        model,
        body,
        max_tokens=_max_tokens(model, body),
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    prompts = (
        prepare(
            model.facts,
            _text_or_token_ids(source),
            output_format=output_format,
            add_special_tokens=body.add_special_tokens,
            truncation=read_truncation(model, body),
        )
        for source in sources
    )
    submission = make_submission(model, body, prompts, params)
    echoes = []
    if body.echo:
        for source, token_ids in zip(sources, submission.prompts, strict=True):
            echoes.append(_echo(model, body, source, token_ids))
    return CompletionWriter(model, body, submission, echoes)


def _split_prompts(body: CompletionBody) -> list[Any]:
    is_batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts: list[Any] = body.prompt if is_batch else [body.prompt]
    choices = len(prompts) * body.n
    if choices > limits.MAX_CHOICES:
        message = f"The prompts times n come to {choices}, and the limit is {limits.MAX_CHOICES}."
        raise RequestError(message, "prompt")
    return prompts


def _text_or_token_ids(prompt: object) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        return prompt
    raise RequestError("prompt must be text, a list of token ids, or a list of either.", "prompt")


def _max_tokens(model: ServedModel, body: CompletionBody) -> int | None:
    if body.echo_only:
        return 1  # the engine's minimum. The token is discarded
    if "max_tokens" in body.model_fields_set:
        return body.max_tokens
    # OpenAI's default applies, unless the model's own is lower.
    return min(filter(None, [body.max_tokens, model.sampling_defaults.get("max_tokens")]))


def _echo(model: ServedModel, body: CompletionBody, source: object, token_ids: Sequence[int]) -> str:
    if isinstance(source, str) and not body.truncate_prompt_tokens:
        return source
    if model.facts.tokenizer is None:
        return ""
    text = model.facts.tokenizer.decode(list(token_ids))
    # If the prompt ends inside a character, the output's text will have that character.
    return text if body.echo_only else text.removesuffix("\ufffd")


class _TextOffsets:
    """Finds each token's `text_offset` in a choice's text, from the tokens' bytes."""

    def __init__(self) -> None:
        self._characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_output_token(self, data: bytes) -> int:
        start = self._characters
        self._characters += len(self._decoder.decode(data))
        return start

    def add_prompt_token(self, echo: str, data: bytes, is_special: bool) -> int:
        """The tokenizer may have added what `echo` lacks: special tokens, and a leading space."""
        start = self._characters
        piece = self._decoder.decode(data)
        if not echo.startswith(piece, start):
            piece = "" if is_special else piece.removeprefix(" ")
        self._characters = min(start + len(piece), len(echo))
        return start


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, model: ServedModel, body: CompletionBody, submission: Submission, echoes: list[str]
    ) -> None:
        """`echoes` has each prompt's text, or is empty if no echo was asked for."""
        super().__init__(model, body, submission)
        self._echoes = echoes
        self._echo_only = body.echo_only
        self._offsets: dict[int, _TextOffsets] = defaultdict(_TextOffsets)  # by choice

    def _choices(self, delta: Delta) -> list[Json]:
        if self._echo_only:
            delta = delta._replace(
                text="", token_ids=[], logprobs=None, finish_reason="length", stop_reason=None
            )
        echo = ""
        echoed_tokens: Sequence[int] = ()
        if delta.prefill and self._echoes:
            echo = self._echoes[delta.choice // self.submission.params.n]
            echoed_tokens = self.submission.prompt_of(delta.choice)
        logprobs = None
        if self.submission.params.logprobs is not None:
            logprobs = self._logprobs(delta, echo, echoed_tokens)
        choice = {
            "index": delta.choice,
            "text": echo + delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._return_token_ids:
            choice["token_ids"] = lazy_if_long(delta.token_ids, len(delta.token_ids))
        return [choice | self._prompt_fields(delta)]

    def _logprobs(self, delta: Delta, echo: str, echoed_tokens: Sequence[int]) -> Json:
        def tokens() -> Iterator[int]:
            return chain(echoed_tokens, delta.token_ids)

        def positions() -> Iterator[TokenLogprobs | None]:
            if delta.prefill and echoed_tokens:
                yield None  # nothing predicts the first token
                yield from delta.prefill.prompt_logprobs or ()
            yield from delta.logprobs or ()

        columns = {
            "tokens": map(self._token_text, tokens()),
            "token_logprobs": (
                finite(position[token]) if position else None
                for token, position in zip(tokens(), positions(), strict=True)
            ),
            "top_logprobs": (self._top_logprobs(position) if position else None for position in positions()),
            "text_offset": self._text_offsets(delta, echo, echoed_tokens),
        }
        length = len(echoed_tokens) + len(delta.token_ids)
        return {name: lazy_if_long(column, length) for name, column in columns.items()}

    def _text_offsets(self, delta: Delta, echo: str, echoed_tokens: Sequence[int]) -> Iterator[int]:
        offsets = self._offsets[delta.choice]
        special_ids = self._facts.tokenizer.special_ids if self._facts.tokenizer else frozenset()
        for token in echoed_tokens:
            yield offsets.add_prompt_token(echo, self._facts.token_bytes(token), token in special_ids)
        for token in delta.token_ids:
            is_skipped = self.submission.params.skip_special_tokens and token in special_ids
            yield offsets.add_output_token(b"" if is_skipped else self._facts.token_bytes(token))

    def _top_logprobs(self, position: TokenLogprobs) -> dict[str, float]:
        """Likeliest first. If two tokens have the same text, the likelier one is kept."""
        by_text: dict[str, float] = {}
        for token, logprob in likeliest_first(position):
            by_text.setdefault(self._token_text(token), finite(logprob))
        return by_text
