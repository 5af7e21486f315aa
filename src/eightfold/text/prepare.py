"""`prepare` turns what a user sent into what the engine takes. `LLM`, the CLI and the server all call it."""

from typing import NamedTuple

from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS
from eightfold.errors import RequestError
from eightfold.text.chat import Conversation, render_chat
from eightfold.text.grammar import OutputFormat, build_grammar
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.think import Thinking, thinking_after
from eightfold.text.tokenizer import End


class Truncation(NamedTuple):
    """Keeps only the first or the last `tokens` tokens of a prompt."""

    tokens: int
    end: End

    def apply(self, token_ids: list[int]) -> list[int]:
        return token_ids[: self.tokens] if self.end == "first" else token_ids[-self.tokens :]


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None  # before truncation
    grammar: str | None = None  # in llguidance's Lark dialect. None if the output may be anything
    starts_in_reasoning: bool = False  # the output is reasoning from its first token on


def prepare(
    facts: ModelFacts,
    source: str | list[int] | Conversation,
    *,
    output_format: OutputFormat | None = None,
    reasoning_parser: str | None = None,
    add_special_tokens: bool | None = None,
    truncation: Truncation | None = None,
    max_tokens: int | None = None,
    allow_empty: bool = False,
) -> Prompt:
    """Renders the chat template, builds the grammar and tokenizes. Raises RequestError for bad input.

    By default, special tokens are added to text but not to a conversation, whose template writes them.
    A text far over `max_tokens`, which defaults to the context, raises TextTooLongError.
    """
    if add_special_tokens is None:
        add_special_tokens = not isinstance(source, Conversation)
    continues_message = False
    if isinstance(source, Conversation):
        continues_message = bool(source.template_kwargs.get("continue_final_message"))
        source = render_chat(facts.require_tokenizer(), source)
    elif not source and not allow_empty:  # checked now, because the tokenizer may add a start token
        raise RequestError("The prompt is empty.", "prompt")

    text = source if isinstance(source, str) else None
    thinking = thinking_after(text or "") if reasoning_parser else Thinking.OVER
    grammar = build_grammar(facts, output_format, thinking) if output_format else None
    if grammar and len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"The schemas have {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}."
        )
    starts_in_reasoning = thinking is Thinking.OPEN
    if reasoning_parser == "deepseek_r1" and thinking is Thinking.MAY_OPEN:
        # R1 always thinks first, and may leave out <think>. A grammar makes it write the tag.
        starts_in_reasoning = grammar is None and not continues_message

    if isinstance(source, str):
        token_ids = _tokenize(facts, source, add_special_tokens, truncation, max_tokens or facts.context)
    else:
        facts.check_token_ids(source, "prompt")
        token_ids = source
    if truncation:
        token_ids = truncation.apply(token_ids)
    return Prompt(token_ids, text, grammar, starts_in_reasoning)


def _tokenize(
    facts: ModelFacts, text: str, add_special_tokens: bool, truncation: Truncation | None, max_tokens: int
) -> list[int]:
    """Tokenizes no more of the text than can be used."""
    tokenizer = facts.require_tokenizer()
    if truncation and truncation.tokens <= max_tokens:
        return tokenizer.encode_end(text, truncation.tokens, truncation.end, add_special_tokens)
    return tokenizer.encode(text, max_tokens, add_special_tokens)
