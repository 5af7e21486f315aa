"""A completion's text, built a token at a time, and cut at the first stop string."""

from eightfold.config.sampling_params import SamplingParams
from eightfold.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT_TOKENS = 8
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_LONGEST_WAIT = 32  # tokens that all end inside a character. Each one more would make every step slower


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` starts that more text could make into `marker`."""
    index = max(len(text) - len(marker), -1)
    while (index := text.find(marker[0], index + 1)) >= 0:
        if marker.startswith(text[index:]):
            return index
    return len(text)


class Detokenizer:
    """A token's text depends on its neighbours (leading spaces, split characters). So new tokens are
    decoded behind a few old ones, and what the old ones alone give is taken off the front."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.text = ""
        self._tokenizer, self._params = tokenizer, params
        self._stops = list(params.stop or ())
        self._old: list[int] = []
        self._old_texts: list[str] = []  # what the old tokens decode to, the longest reading first
        self._new: list[int] = []
        self._carried = False  # the old tokens end in a character that is not in the text yet
        self._start_from_prompt(prompt)

    @property
    def settled_text(self) -> str:
        """The text without any ending that might yet turn out to begin a stop string. Safe to stream."""
        if self._params.include_stop_str_in_output:
            return self.text
        return self.text[: min((start_of_partial(self.text, stop) for stop in self._stops), default=None)]

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any. The text then ends there."""
        if self._params.skip_special_tokens and token in self._tokenizer.special_ids:
            return None
        self._new.append(token)
        addition = self._addition()
        # What precedes an unfinished character is final, and may hold a stop string.
        if may_stop and (stop := self._cut(addition.rstrip(_UNFINISHED))):
            return stop
        if addition and not addition.endswith(_UNFINISHED):
            self.text += addition
            context = self._decode(self._new)
            if context.startswith(_UNFINISHED) and len(self._old_texts) > 1:  # it ends the prompt's character
                self._old += self._new
                context = self._decode(self._old)
            else:
                self._old = self._new
            self._old_texts, self._new, self._carried = [context], [], False
        elif len(self._new) == _LONGEST_WAIT:
            self.text += addition.removesuffix(_UNFINISHED)
            self._old, self._new, self._carried = self._new[-_CONTEXT_TOKENS:], [], True
            self._old_texts = [self._decode(self._old).removesuffix(_UNFINISHED)]
        return None

    def flush(self) -> None:
        """At the end: shows an unfinished character for what it is."""
        if self._new or self._carried:
            self.text += self._addition()
            self._new, self._carried = [], False

    def _start_from_prompt(self, prompt: list[int]) -> None:
        # The context must not begin inside a character, which some decoders answer by spoiling all of it.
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
        # One bad byte makes some decoders spoil the whole run of bytes before it.
        return self._decode(self._new)

    def _cut(self, addition: str) -> str | None:
        """Ends the text at the first stop string that `addition` completes."""
        if not self._stops:
            return None
        text = self.text + addition
        found = [(text.find(stop, max(len(self.text) - len(stop) + 1, 0)), stop) for stop in self._stops]
        if not (hits := [(index + len(stop), index, stop) for index, stop in found if index >= 0]):
            return None
        end, start, stop = min(hits)
        self.text = text[: end if self._params.include_stop_str_in_output else start]
        self._new, self._carried = [], False
        return stop

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._params.skip_special_tokens)
