"""What is needed of a model to prepare and check a request. It takes no weights and no GPU."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from eightfold.errors import RequestError, one_line
from eightfold.text.chat_template import ChatTemplate
from eightfold.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_KEPT_TEMPLATES = 8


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

    @cached_property
    def grammar_vocabulary(self) -> int:
        """A tokenizer may have tokens that the model lacks, and llguidance must know them all."""
        return max(self.vocabulary, len(self.require_tokenizer().backend))

    def load_grammar_tokenizer(self) -> "LLTokenizer":
        """llguidance's view of the tokenizer, which knows each token's bytes. It takes up to a second."""
        from llguidance.hf import from_tokenizer

        backend = self.require_tokenizer().backend
        try:
            return from_tokenizer(backend, self.grammar_vocabulary, sorted(self.eos_ids) or None)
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

    def split_special_tokens(self, marker: str) -> list[str | int]:
        """Cuts a marker into text, and the ids of the special tokens that no text of a grammar matches."""
        pieces: list[str | int] = []
        for piece in filter(None, self._added_token_pattern.split(marker)):
            token = self.require_tokenizer().added_ids.get(piece)
            if (
                token is not None
                and self.grammar_tokenizer
                and self.grammar_tokenizer.is_special_token(token)
            ):
                pieces.append(token)
            elif pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
        return pieces

    def special_ids_in(self, markers: Iterable[str]) -> frozenset[int]:
        """The tokens in the markers that `skip_special_tokens` would drop."""
        tokenizer = self.require_tokenizer()
        found = {token for marker in markers for token in self._added_token_pattern.findall(marker)}
        return tokenizer.special_ids.intersection(tokenizer.added_ids[token] for token in found)

    @cached_property
    def _added_token_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.require_tokenizer().added_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def chat_template(self) -> Callable[[str | None], ChatTemplate]:
        """Takes a template's text, or None for the model's own. What was learnt of a template is kept."""
        return lru_cache(_KEPT_TEMPLATES)(partial(ChatTemplate, self.require_tokenizer()))
