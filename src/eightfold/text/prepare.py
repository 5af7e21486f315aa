"""`prepare` turns what a user sent into what the engine takes. `LLM`, the CLI and the server all call it."""

from dataclasses import replace
from typing import NamedTuple

from eightfold.errors import RequestError
from eightfold.text.chat import Conversation, RenderedChat, render_chat
from eightfold.text.grammar.output import OutputFormat, build_grammar
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers.layout import ReasoningFormat, Thinking
from eightfold.text.parsers.parameter_types import parameter_types
from eightfold.text.parsers.syntax import PLAIN_TEXT, OutputSyntax, markers_of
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
    syntax: OutputSyntax = PLAIN_TEXT  # for the parser of its output


def prepare(
    facts: ModelFacts,
    source: str | list[int] | Conversation,
    *,
    output_format: OutputFormat | None = None,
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
    chat = RenderedChat(source if isinstance(source, str) else "")  # a text may also open a thought
    if isinstance(source, Conversation):
        chat = render_chat(facts, source)
        source = chat.text
    elif not source and not allow_empty:  # checked now, because the tokenizer may add a start token
        raise RequestError("The prompt is empty.", "prompt")

    output_format = output_format or OutputFormat()
    syntax = _output_syntax(facts, output_format, chat)
    grammar = build_grammar(facts, output_format, syntax) if output_format.enforced else None

    text = source if isinstance(source, str) else None
    if isinstance(source, str):
        token_ids = _tokenize(facts, source, add_special_tokens, truncation, max_tokens or facts.context)
    else:
        facts.check_token_ids(source, "prompt")
        token_ids = source
    if truncation:
        token_ids = truncation.apply(token_ids)
    return Prompt(token_ids, text, grammar, syntax)


def _output_syntax(facts: ModelFacts, output_format: OutputFormat, chat: RenderedChat) -> OutputSyntax:
    reasoning = output_format.reasoning
    if not reasoning and not output_format.functions:
        return PLAIN_TEXT
    thinking = _thinking_after(chat, reasoning) if reasoning else Thinking.OVER
    tool_format = output_format.tool_format
    if output_format.promises_valid_calls:  # the parser must find only what the grammar checks
        tool_format = replace(tool_format, layouts=tool_format.layouts[:1])
    if output_format.enforced and thinking is Thinking.UNMARKED:  # a grammar demands the start marker
        thinking = Thinking.MAY_OPEN
    functions = {
        function.name: parameter_types(function.parameters) if tool_format.is_tagged else {}
        for function in output_format.functions
    }
    syntax = OutputSyntax(
        reasoning=reasoning,
        thinking=thinking,
        tool_format=tool_format,
        functions=functions,
        several_calls=output_format.several_calls,
        earlier_calls=chat.calls,
        calls_in_thought=not output_format.enforced,
        calls_in_content=output_format.calls_in_content,
        valid_calls=output_format.promises_valid_calls,
    )
    return replace(syntax, marker_ids=facts.special_ids_in(markers_of(syntax)))


def _thinking_after(chat: RenderedChat, reasoning: ReasoningFormat) -> Thinking:
    """Only the prompt's end tells. A template's switches do not, and nor do markers in earlier turns."""
    start = reasoning.start.rstrip()
    if chat.continued.strip():
        is_open = chat.continued.rfind(start) > chat.continued.rfind(reasoning.end)
        return Thinking.OPEN if is_open else Thinking.OVER
    prompt = chat.text.rstrip()
    if prompt.endswith(start):
        return Thinking.OPEN
    if prompt.endswith(reasoning.answer_start or reasoning.end):
        return Thinking.OVER
    # After a tool's result, the turn goes on. Its thought is then over, unless the model opens another.
    return Thinking.UNMARKED if reasoning.start_is_optional and not chat.after_result else Thinking.MAY_OPEN


def _tokenize(
    facts: ModelFacts, text: str, add_special_tokens: bool, truncation: Truncation | None, max_tokens: int
) -> list[int]:
    """Tokenizes no more of the text than can be used."""
    tokenizer = facts.require_tokenizer()
    if truncation and truncation.tokens <= max_tokens:
        return tokenizer.encode_end(text, truncation.tokens, truncation.end, add_special_tokens)
    return tokenizer.encode(text, max_tokens, add_special_tokens)
