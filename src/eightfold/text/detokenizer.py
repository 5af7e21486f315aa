"""A completion's text, built a token at a time, and cut at the first stop string."""

from collections.abc import Sequence

from eightfold.config.sampling_params import SamplingParams
from eightfold.text.parsers.parser import OutputParser
from eightfold.text.parsers.reader import start_of_partial
from eightfold.text.parsers.syntax import PLAIN_TEXT, OutputSyntax
from eightfold.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT_TOKENS = 8
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
# Tokens that end inside a character are decoded again at every step, so only this many may pile up.
_MAX_HELD_TOKENS = 32


class StopStrings:
    """Finds stop strings in the answer. They do not count in a thought, nor in calls that must be valid."""

    def __init__(self, stops: Sequence[str], syntax: OutputSyntax) -> None:
        self._stops = stops
        self._parser = OutputParser(syntax)
        self._valid_calls = syntax.valid_calls
        self.in_answer = syntax.reasoning is None
        self._parsed = 0
        self._answer_start = 0  # or, until it begins, how far the thought is known to reach
        self._searched = 0

    @property
    def in_valid_calls(self) -> bool:
        return self._parser.in_valid_calls

    def find(self, text: str, may_stop: bool, finish_reason: str | None) -> tuple[int, str] | None:
        """The start of the first stop string that ends in the text's new part, and that string."""
        calls_may_begin = self._valid_calls and not self.in_valid_calls
        if not self.in_answer or calls_may_begin:
            self._parser.feed(text[self._parsed :], finish_reason)
            self._parsed = len(text)
            self._answer_start = self._parser.thought_length
            self.in_answer |= self._parser.answering
        if not self.in_answer or self.in_valid_calls:
            return None
        matches = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(self._searched - len(stop) + 1, self._answer_start))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        self._searched = len(text)
        return min(matches)[1:] if matches else None

    def settled_length(self, text: str) -> int:
        """How much of the text no stop string can still cut off."""
        if self.in_valid_calls or not self._stops:
            return len(text)
        if not self.in_answer:
            return self._answer_start
        return max(self._answer_start, min(start_of_partial(text, stop) for stop in self._stops))


class Detokenizer:
    """Incremental decoding.

    A token's text depends on its neighbours (leading spaces, split characters). So new tokens are decoded
    together with a few old ones, and the text of the old ones is then removed from the front.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        params: SamplingParams,
        syntax: OutputSyntax = PLAIN_TEXT,
    ) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._params = params
        self._marker_ids = syntax.marker_ids
        watches_calls = syntax.valid_calls and params.stop_token_ids
        self._stops = StopStrings(params.stop or (), syntax) if params.stop or watches_calls else None
        self._old: list[int] = []  # tokens that are decoded only as context
        # The old tokens' text. If they end inside a character, their text without it follows.
        self._old_texts: list[str] = []
        self._new: list[int] = []  # tokens whose text is not in `text` yet
        self._carried = False  # the old tokens end in a character that is not in the text yet
        self._start_from_prompt(prompt)

    @property
    def settled_text(self) -> str:
        """The text that is safe to stream. It lacks any suffix that could be the start of a stop string."""
        if not self._stops or (self._params.include_stop_str_in_output and self._stops.in_answer):
            return self.text
        return self.text[: self._stops.settled_length(self.text)]

    @property
    def in_valid_calls(self) -> bool:
        """Whether calls that must be valid have begun, so that no stop token may cut them short."""
        return self._stops is not None and self._stops.in_valid_calls

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any. The text then ends there."""
        if self._is_skipped(token):
            return None
        self._new.append(token)
        addition = self._addition()
        # What precedes an unfinished character is final, and may hold a stop string.
        stop = self._cut_at_stop(addition.rstrip(_UNFINISHED), may_stop)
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

    def flush(self, finish_reason: str = "stop") -> None:
        """Call it after the last token. An unfinished character becomes U+FFFD."""
        if self._new or self._carried:
            self.text += self._addition()
            self._clear_new()
        if self._stops and not self._stops.in_answer:  # the end may show that the text was no thought
            self._cut_at_stop("", may_stop=True, finish_reason=finish_reason)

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

    def _cut_at_stop(self, addition: str, may_stop: bool, finish_reason: str | None = None) -> str | None:
        """Ends the text at the first stop string that `addition` completes."""
        if not self._stops:
            return None
        text = self.text + addition
        found = self._stops.find(text, may_stop, finish_reason)
        if not found:
            return None
        start, stop = found
        self.text = text[:start] + stop if self._params.include_stop_str_in_output else text[:start]
        self._clear_new()
        return stop

    def _is_skipped(self, token: int) -> bool:
        is_special = token in self._tokenizer.special_ids
        return is_special and self._params.skip_special_tokens and token not in self._marker_ids

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if not self._is_skipped(token)])
