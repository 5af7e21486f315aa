"""The model as the HTTP process knows it: names, defaults and tokenizer."""

import time
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal

from eightfold.api.messages import Ready, Submission
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.errors import EightfoldError, RequestError
from eightfold.server import limits
from eightfold.server.errors import APIError
from eightfold.server.openai.protocol import Body, Conversation, Generation
from eightfold.server.options import ServerOptions
from eightfold.text.tokenizer import Tokenizer

_SAMPLING_FIELDS = [field.name for field in fields(SamplingParams) if field.name in Generation.model_fields]


class ServedModel:
    def __init__(self, model: str, options: ServerOptions, engine: Ready) -> None:
        self.root, self.options, self.engine, self.created = model, options, engine, int(time.time())
        self.names = options.served_model_name or [model]
        if shared := options.adapters.keys() & self.names:
            raise EightfoldError(f"An adapter has the model's own name, {shared.pop()!r}.")
        self.defaults = engine.sampling_defaults | options.override_generation_config
        self._tokenizer = Tokenizer(*engine.tokenizer) if engine.tokenizer else None
        self._tokens = None
        with suppress(RequestError):  # the engine says so to whoever asks for a format
            self._tokens = self.tokenizer.for_grammars(engine.vocabulary, [])

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("This server has no tokenizer, so it takes token ids only, and gives no text.")
        return self._tokenizer

    def adapter(self, body: Body) -> LoRARequest | None:
        if body.model and body.model not in (known := [*self.names, *self.options.adapters]):
            message = f"The model {body.model[:200]!r} does not exist. This server has {', '.join(known)}."
            raise APIError(404, message, "model")
        return self.options.adapters.get(body.model or "")

    def require_known(self, tokens: list[int], field: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.engine.vocabulary:
                last = self.engine.vocabulary - 1
                raise APIError(400, f"Token id {token} is outside the vocabulary (0 to {last}).", field)

    def token_bytes(self, token: int) -> bytes:
        """A token may hold only part of a character, and decoding it alone may drop its leading space."""
        if self._tokens is None or self._tokens.is_special_token(token):
            return self.tokenizer.piece(token).encode() if self._tokenizer else b""
        return self._tokens.decode_bytes([token])

    def special_rule(self, marker: str) -> str | None:
        """How a grammar spells a marker that no text matches, because it is a token set apart."""
        token = self.tokenizer.added_ids.get(marker)
        special = token is not None and self._tokens is not None and self._tokens.is_special_token(token)
        return f"<[{token}]>" if special else None

    def encode(self, body: Generation, text: str, special_tokens: bool) -> list[int]:
        """Tokenizes no more of a prompt than can be used."""
        keep, context = body.truncate_prompt_tokens, self.engine.context
        if not keep or keep > context:
            return self.tokenizer.encode(text, context, special_tokens)
        end: Literal["first", "last"] = "last" if body.truncation_side == "left" else "first"
        return self.tokenizer.encode_end(text, context if keep == -1 else keep, end, special_tokens)

    def render(self, body: Conversation) -> str:
        asked = dict(body.chat_template_kwargs)
        template = asked.pop("chat_template", None) or body.chat_template
        if template and not self.options.trust_request_chat_template:
            message = "A request may bring a chat template only with --trust-request-chat-template."
            raise APIError(400, message, "chat_template")
        opens_answer = body.add_generation_prompt
        given = {"tools": body.tools, "documents": body.documents, "reasoning_effort": body.reasoning_effort}
        arguments = {
            "add_generation_prompt": not body.continue_final_message
            if opens_answer is None
            else opens_answer,
            "continue_final_message": body.continue_final_message,
            **self.options.default_chat_template_kwargs,
            **({"enable_thinking": False} if body.reasoning_effort == "none" else {}),
            **{name: value for name, value in given.items() if value},
            **asked,
        }
        return self.tokenizer.render_chat(body.messages, template or self.options.chat_template, arguments)

    def submission(
        self, body: Generation, prompts: Iterable[list[int]], grammar: str | None, **sampling: Any
    ) -> Submission:
        """`sampling` has the fields that the route reads in a way of its own; None leaves a default."""
        body.require_short_words()
        lists = {name: getattr(body, name) or None for name in ("stop", "stop_token_ids", "bad_words")}
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS} | lists | sampling
        given = {name: value for name, value in given.items() if value is not None}
        keywords: dict[str, Any] = {"max_tokens": None} | self.defaults | given
        params = SamplingParams(**keywords)
        most = self.options.max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if most >= 0 and not 0 <= (getattr(params, name) or 0) <= most:
                raise APIError(400, f"This server gives 0 to {most} logprobs (--max-logprobs).", name)
        if grammar and self._tokenizer is None:
            raise RequestError("A format needs a tokenizer, and this server has none.")
        # A default is cut to what fits. What a client asks for is not.
        demanded = body.model_fields_set & {"max_tokens", "max_completion_tokens"} and "max_tokens" in given
        room = (params.max_tokens or 1) if demanded else 1
        fitted = (self._fitted(body, prompt, room) for prompt in prompts)
        return Submission(self._packed(fitted, params), params, self.adapter(body), grammar, body.cache_salt)

    def _packed(self, prompts: Iterable[list[int]], params: SamplingParams) -> "list[array[int]]":
        """Stops at the first prompt that passes a limit, so that the rest are never tokenized."""
        most_tokens = max(limits.MAX_PROMPT_TOKENS, self.engine.context)
        top = self.engine.vocabulary if params.prompt_logprobs == -1 else params.prompt_logprobs
        packed, tokens = [], 0
        for prompt in prompts:
            packed.append(array("i", prompt))
            tokens += len(prompt) * params.n
            if tokens > most_tokens:
                raise APIError(400, f"The prompts' tokens times n are over the limit of {most_tokens}.", "n")
            if top is not None and tokens * (top + 1) > limits.MAX_PROMPT_LOGPROBS:
                message = f"The answer would hold over {limits.MAX_PROMPT_LOGPROBS} logprobs of prompts."
                raise APIError(400, message, "prompt_logprobs")
        return packed

    def _fitted(self, body: Generation, prompt: list[int], room: int) -> list[int]:
        context = self.engine.context
        if keep := body.truncate_prompt_tokens:
            keep = max(context - room, 1) if keep == -1 else keep
            prompt = prompt[-keep:] if body.truncation_side == "left" else prompt[:keep]
        if len(prompt) + room > context:
            # Clients look for "maximum context length" to know that they should shorten the prompt.
            raise APIError(
                400,
                f"This model's maximum context length is {context} tokens, but the request needs "
                f"{len(prompt) + room}: {len(prompt)} for the prompt and {room} for the output.",
                "max_tokens" if len(prompt) < context else None,
            )
        return prompt
