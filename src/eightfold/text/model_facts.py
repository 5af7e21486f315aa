"""What is needed of a model to prepare and check a request. It takes no weights and no GPU."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from eightfold.errors import RequestError, one_line
from eightfold.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


@dataclass
class ModelFacts:
    vocabulary: int
    context: int
    eos_ids: frozenset[int]
    tokenizer: Tokenizer | None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                "Text needs a tokenizer, and none is loaded: the model has none, or skip_tokenizer_init is "
                "set. Name one with the tokenizer option, or send token ids."
            )
        return self.tokenizer

    def check_token_ids(self, token_ids: Collection[int] | None, param: str) -> None:
        """`param` is the request's field that holds them."""
        if not token_ids:
            return
        where = "the prompt" if param == "prompt" else param
        for token in (min(token_ids), max(token_ids)):
            if not 0 <= token < self.vocabulary:
                message = (
                    f"Token id {token} in {where} is outside the vocabulary (0 to {self.vocabulary - 1})."
                )
                raise RequestError(message, param)

    def load_grammar_tokenizer(self) -> "LLTokenizer":
        """llguidance's view of the tokenizer, which knows each token's bytes. It takes up to a second."""
        from llguidance.hf import from_tokenizer

        backend = self.require_tokenizer().backend
        try:
            return from_tokenizer(backend, max(self.vocabulary, len(backend)), sorted(self.eos_ids) or None)
        except ValueError as error:
            raise RequestError(f"No format can be enforced with this tokenizer: {one_line(error)}") from error

    @cached_property
    def grammar_tokenizer(self) -> "LLTokenizer | None":
        """None if there is no tokenizer, or llguidance cannot read it."""
        try:
            return self.load_grammar_tokenizer()
        except RequestError:
            return None

    def token_bytes(self, token: int) -> bytes:
        """Decoding a token alone would lose a partial character, and may drop a leading space."""
        if self.tokenizer is None:
            return b""
        if self.grammar_tokenizer is None or self.grammar_tokenizer.is_special_token(token):
            return self.tokenizer.piece(token).encode()
        return self.grammar_tokenizer.decode_bytes([token])

    def special_token_rule(self, marker: str) -> str | None:
        """The grammar rule for a marker that is a special token, which no text matches. None for others."""
        token = self.require_tokenizer().added_ids.get(marker)
        if token is None or self.grammar_tokenizer is None:
            return None
        return f"<[{token}]>" if self.grammar_tokenizer.is_special_token(token) else None
