"""Reasoning as Qwen3 and DeepSeek-R1 write it: `<think>reasoning</think>content`."""

import json
from enum import Enum, auto

from eightfold.text.detokenizer import start_of_partial
from eightfold.text.model_facts import ModelFacts

THINK_START = "<think>"
THINK_END = "</think>"


class Thinking(Enum):
    """Where a prompt leaves the model."""

    MAY_OPEN = auto()  # the output may start with <think>
    OPEN = auto()  # the chat template has written <think>
    OVER = auto()  # the chat template has written </think>, or no reasoning is expected


def thinking_after(prompt: str) -> Thinking:
    prompt = prompt.rstrip()
    if prompt.endswith(THINK_START):
        return Thinking.OPEN
    if prompt.endswith(THINK_END):
        return Thinking.OVER
    return Thinking.MAY_OPEN


def reasoning_grammar(facts: ModelFacts, thinking: Thinking) -> tuple[str, dict[str, str]]:
    """Returns the Lark expression that goes before the answer, and the rules that it uses."""
    from llguidance import regex_to_lark

    if thinking is Thinking.OVER:
        return "", {}
    end_token = facts.special_token_rule(THINK_END)
    if end_token:
        rules = {"thought": rf"/(?s:.*)/ {end_token}"}
    else:
        rules = {"thought[lazy]": rf"/(?s:.*){regex_to_lark(THINK_END, '')}/"}
    after_start = r"thought /\n{1,2}/?"
    if thinking is Thinking.OPEN:
        return after_start, rules
    start = facts.special_token_rule(THINK_START) or json.dumps(THINK_START)
    return f"({start} {after_start})?", rules


class _State(Enum):
    START = auto()
    REASONING = auto()
    NEWLINES = auto()  # those after </think> are dropped, because chat templates put them back
    CONTENT = auto()


class ReasoningParser:
    """If the output `starts_in_reasoning`, <think> is optional."""

    def __init__(self, starts_in_reasoning: bool) -> None:
        self._starts_in_reasoning = starts_in_reasoning
        self._state = _State.START
        self._held = ""  # text that may be the start of a tag

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Returns new reasoning and new content."""
        text = self._held + text
        self._held = ""
        reasoning = ""
        if self._state is _State.START:
            opening = text.lstrip()
            if opening.startswith(THINK_START):
                self._state = _State.REASONING
                text = opening.removeprefix(THINK_START)
            elif THINK_START.startswith(opening) and not last:
                self._held = text
                return "", ""
            else:
                self._state = _State.REASONING if self._starts_in_reasoning else _State.CONTENT
        if self._state is _State.REASONING:
            reasoning, end_tag, text = text.partition(THINK_END)
            if end_tag:
                self._state = _State.NEWLINES
            elif not last:
                cut = start_of_partial(reasoning, THINK_END)
                self._held = reasoning[cut:]
                reasoning = reasoning[:cut]
        if self._state is _State.NEWLINES:
            text = text.lstrip("\n")
            if text:
                self._state = _State.CONTENT
        return reasoning, text
