"""A completion's text, built a token at a time, and cut at the first stop string."""

from eightfold.config.sampling_params import SamplingParams
from eightfold.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT_TOKENS = 8
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
# Tokens that end inside a character are decoded again at every step, so only this many may pile up.
_MAX_HELD_TOKENS = 32


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest suffix of `text` that is an incomplete `marker` starts. `len(text)` if none is."""
    index = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while index >= 0:
        if marker.startswith(text[index:]):
            return index
        index = text.find(marker[0], index + 1)
    return len(text)


class Detokenizer:
    """Incremental decoding.

    A token's text depends on its neighbours (leading spaces, split characters). So new tokens are decoded
    together with a few old ones, and the text of the old ones is then removed from the front.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._params = params
        self._stops = list(params.stop or ())
        self._old: list[int] = []  # tokens that are decoded only as context
        # The old tokens' text. If they end inside a character, their text without it follows.
        self._old_texts: list[str] = []
        self._new: list[int] = []  # tokens whose text is not in `text` yet
        self._carried = False  # the old tokens end in a character that is not in the text yet
        self._start_from_prompt(prompt)

    @property
    def settled_text(self) -> str:
        """The text that is safe to stream. It lacks any suffix that could be the start of a stop string."""
        if not self._stops or self._params.include_stop_str_in_output:
            return self.text
        end = min(start_of_partial(self.text, stop) for stop in self._stops)
        return self.text[:end]

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any. The text then ends there."""
        if self._params.skip_special_tokens and token in self._tokenizer.special_ids:
            return None
        self._new.append(token)
        addition = self._addition()
        # What precedes an unfinished character is final, and may hold a stop string.
        if may_stop:
            stop = self._cut_at_stop(addition.rstrip(_UNFINISHED))
            if stop:
                return stop
        if addition and not addition.endswith(_UNFINISHED):
            self.text += addition
            context = self._decode(self._new)
            completes_the_prompts_character = context.startswith(_UNFINISHED) and len(self._old_texts) > 1
            if completes_the_prompts_character:
                self._old += self._new
                context = self._decode(self._old)
            else:
                self._old = self._new
            self._old_texts = [context]
            self._clear_new()
        elif len(self._new) == _MAX_HELD_TOKENS:
            self.text += addition.removesuffix(_UNFINISHED)
            self._old = self._new[-_CONTEXT_TOKENS:]
            self._new = []
            self._carried = True
            self._old_texts = [self._decode(self._old).removesuffix(_UNFINISHED)]
        return None

    def flush(self) -> None:
        """Call it after the last token. An unfinished character becomes U+FFFD."""
        if self._new or self._carried:
            self.text += self._addition()
            self._clear_new()

    def _clear_new(self) -> None:
        self._new = []
        self._carried = False

    def _start_from_prompt(self, prompt: list[int]) -> None:
        # The context must not begin inside a character, or some decoders turn all of it into U+FFFD.
        endings = [prompt[-size:] for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _LONGEST_CHARACTER)]
        self._old = next(filter(self._starts_a_character, endings), endings[0])
        # It may end inside one. Whether or not the output completes it, the prompt is not echoed.
        self._old_texts = [self._decode(self._old)]
        while self._old_texts[-1].endswith(_UNFINISHED) and len(self._old_texts) < _LONGEST_CHARACTER:
            self._old_texts.append(self._decode(self._old[: -len(self._old_texts)]))

    def _starts_a_character(self, tokens: list[int]) -> bool:
        beginnings = (self._decode(tokens[: size + 1]) for size in range(_LONGEST_CHARACTER))
        return any(not text.startswith(_UNFINISHED) for text in beginnings)

    def _addition(self) -> str:
        whole = self._decode(self._old + self._new)
        for old in self._old_texts:
            if whole.startswith(old):
                return whole[len(old) :]
        # After one invalid byte, some decoders turn the whole run of bytes before it into U+FFFD.
        return self._decode(self._new)

    def _cut_at_stop(self, addition: str) -> str | None:
        """Ends the text at the first stop string that `addition` completes."""
        if not self._stops:
            return None
        text = self.text + addition
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(len(self.text) - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        end, start, stop = min(matches)
        self.text = text[:end] if self._params.include_stop_str_in_output else text[:start]
        self._clear_new()
        return stop

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._params.skip_special_tokens)
