"""The grammar of a whole output: a free thought, and then content or calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eightfold.errors import RequestError
from eightfold.text.grammar.arguments import arguments_rule
from eightfold.text.grammar.rules import ANY_BYTES, ANY_TEXT, Rules, any_of, text, without
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers import harmony
from eightfold.text.parsers.calls import name_pattern
from eightfold.text.parsers.formats import DEFAULT_TOOL_PARSER, HARMONY_REASONING, TOOL_FORMATS
from eightfold.text.parsers.layout import CALL_ID, Layout, ReasoningFormat, Thinking, ToolFormat
from eightfold.text.parsers.literals import escape
from eightfold.text.parsers.parameter_types import Types
from eightfold.text.parsers.syntax import OutputSyntax

_NEWLINES = r"/\n{1,2}/?"  # some families write these around a thought
_SPACE = r"/[\s\x1c-\x1f]*/"  # what the parser skips. Python's \s has four characters that Rust's lacks
_CALL_ID = "/[0-9A-Za-z]{1,9}/"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    strict: bool = False


@dataclass
class OutputFormat:
    """What a request wants of its output, and how the model writes thoughts and calls."""

    content_rule: str | None = None  # from `structured_output_rule`
    functions: Sequence[Function] = ()
    call_required: bool = False  # if not, the model picks between content and calls
    several_calls: bool = False
    tool_format: ToolFormat = TOOL_FORMATS[DEFAULT_TOOL_PARSER]
    reasoning: ReasoningFormat | None = None
    # The prompt shows a strict function. If that is not among `functions`, a grammar must forbid its calls.
    has_strict_tool: bool = False

    @property
    def promises_valid_calls(self) -> bool:
        is_strict = self.has_strict_tool or any(function.strict for function in self.functions)
        return self.call_required or (is_strict and bool(self.functions))

    @property
    def enforced(self) -> bool:
        """Whether a grammar is needed. If not, the model writes freely and the parser finds any calls."""
        return bool(self.content_rule) or self.promises_valid_calls

    @property
    def calls_in_content(self) -> bool:
        """Text that fits a regex or a choice may hold calls, unless calls must be valid.

        The strings of a JSON answer are only data.
        """
        return self.free_content or not (self.promises_valid_calls or self.json_content)

    @property
    def json_content(self) -> bool:
        return (self.content_rule or "").startswith("%json")

    @property
    def free_content(self) -> bool:
        return not self.content_rule and not self.call_required


def build_grammar(facts: ModelFacts, output_format: OutputFormat, syntax: OutputSyntax) -> str:
    """A parser of `syntax` reads each output of the grammar as valid content or valid calls.

    Only where no valid call is promised may content that fits its rule also hold calls, which are unchecked.
    """
    if facts.tokenizer is None:
        raise RequestError("An output format needs a tokenizer, and none is loaded.")
    rules = Rules(facts)
    answer_start = ""
    if syntax.reasoning and syntax.thinking is not Thinking.OVER:
        answer_start = rules.marker(syntax.reasoning.answer_start)
    answers = []
    if output_format.content_rule and not output_format.call_required:
        content = output_format.content_rule
        if _needs_guard(output_format):
            content = _guarded_content(rules, content, syntax)
        answers.append(f"{answer_start} {rules.add(content)}")
    if output_format.functions:
        answers += _answers_with_calls(rules, output_format, syntax, answer_start)
    return rules.grammar(f"{_thought(rules, syntax)} {any_of(answers)}")


def _needs_guard(output_format: OutputFormat) -> bool:
    """Whether content that fits its rule could pass for a call that must be valid.

    JSON cannot: see `_call`. Nor can Harmony's content, which has a header of its own.
    """
    if output_format.call_required or not output_format.content_rule or output_format.json_content:
        return False
    return output_format.promises_valid_calls and output_format.reasoning != HARMONY_REASONING


def _guarded_content(rules: Rules, content_rule: str, syntax: OutputSyntax) -> str:
    if content_rule.startswith("%lark"):  # only a terminal can be intersected with another
        raise RequestError(
            'With tool_choice "auto", a strict function cannot be combined with a grammar, whose text could '
            "pass for a call. Use a JSON schema, a regex or a choice, or leave out strict.",
            "tools",
        )
    return rules.terminal(_not_starting_with(content_rule, [*syntax.call_starts, *_thought_starts(syntax)]))


def _thought_starts(syntax: OutputSyntax) -> list[str]:
    """Content must not begin like a thought, or the parser would look for the answer in the wrong place."""
    return [syntax.reasoning.start.rstrip()] if syntax.reasoning else []


def _not_starting_with(terminal: str, starts: Sequence[str]) -> str:
    if not starts:
        return terminal
    return f"(({terminal}) & ~({_SPACE} {any_of(map(text, starts))} {ANY_BYTES}))"


def _thought(rules: Rules, syntax: OutputSyntax) -> str:
    reasoning = syntax.reasoning
    if reasoning is None or syntax.thinking is Thinking.OVER:
        return ""
    ends = harmony.BODY_ENDS if reasoning == HARMONY_REASONING else [reasoning.end]
    after_start = f"{rules.text_then(without(ANY_TEXT, ends), reasoning.end)} {_NEWLINES}"
    if syntax.thinking is Thinking.OPEN:
        return after_start
    return f"({rules.text_then(_NEWLINES, reasoning.start)} {after_start})?"


def _answers_with_calls(
    rules: Rules, output_format: OutputFormat, syntax: OutputSyntax, answer_start: str
) -> list[str]:
    layout = syntax.tool_format.layouts[0]
    calls = []
    for function in output_format.functions:
        is_checked = function.strict or not output_format.free_content
        parameters = (function.parameters or _NO_PARAMETERS) if is_checked else {}
        calls.append(_call(rules, layout, function.name, parameters, syntax.functions[function.name]))
    end = rules.marker(layout.end)
    call = rules.add(f"{any_of(f'{head} {rest}' for head, rest in calls)} {end}")
    more_calls = ""
    if output_format.several_calls and layout.separator is not None:
        more_calls = f"({rules.marker(layout.separator + layout.start)} {call})*"
    after_call = f"{more_calls} {rules.marker(layout.closing)}"
    after_lead = rules.add(f"{call} {after_call}")
    lead = layout.opening + layout.start
    calls_alone = f"{_NEWLINES} {rules.marker(lead)} {after_lead}"

    # Guarded content may match all but the end of a call's start. One terminal must span that start, or the
    # greedy lexer would leave no way into a call.
    if _needs_guard(output_format) and layout.ambiguous:
        firsts = [f"{rules.terminal(f'{_NEWLINES} {text(lead)} {head}')} {rest}" for head, rest in calls]
        return [f"{any_of(firsts)} {end} {after_call}"]
    if _needs_guard(output_format):
        return [f"{rules.text_then(_NEWLINES, lead)} {after_lead}"]
    if not output_format.free_content:
        return [calls_alone]
    if syntax.reasoning == HARMONY_REASONING:  # content and calls are messages of their own
        message = f"{answer_start} {rules.terminal(without(ANY_TEXT, harmony.BODY_ENDS))}"
        return [calls_alone, message] if answer_start else [message]
    if layout.leading:
        content = _not_starting_with(ANY_TEXT, [layout.trigger, *_thought_starts(syntax)])
        return [calls_alone, rules.terminal(content)]
    content = _not_starting_with(without(ANY_TEXT, [layout.trigger]), _thought_starts(syntax))
    return [rules.terminal(content), f"{rules.text_then(content, lead.lstrip())} {after_lead}"]


def _call(
    rules: Rules, layout: Layout, name: str, parameters: dict[str, Any], types: Mapping[str, Types]
) -> tuple[str, str]:
    """The expressions for what lies between a call's start and end markers: its head, and the rest."""
    if layout.ambiguous and not layout.arguments_key:  # the parenthesis is part of `call_start`
        bare_arguments = replace(layout.arguments, opening="")
        layout = replace(layout, name_end=layout.arguments.opening, arguments=bare_arguments)
    arguments = arguments_rule(rules, layout, name, parameters, types)
    if layout.arguments_key:
        # Split at JSON's token boundaries. Otherwise the greedy lexer cannot tell a call from a JSON answer.
        # The last piece spans two of JSON's tokens on purpose: once it is written, only the call can go on.
        head = ["{", '"name"', ": ", f'"{escape(name)}"', ", ", f'"{layout.arguments_key}": ']
        return " ".join(map(text, head)), f"{arguments} {text('}')}"
    if not name_pattern(layout).fullmatch(name):
        raise RequestError(
            f"This model's format cannot hold the function name {name[:80]!r}. Use letters, digits, _ and -.",
            "tools",
        )
    name_end = f" {_CALL_ID} ".join(map(rules.marker, layout.name_end.split(CALL_ID)))
    return f"{text(name)} {name_end}", arguments
