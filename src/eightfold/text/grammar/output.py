"""The grammar of a whole output: a free thought, and then content or calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eightfold.errors import RequestError
from eightfold.text.grammar.arguments import arguments_rule
from eightfold.text.grammar.rules import ANY_TEXT, Rules, any_of, text, without
from eightfold.text.model_facts import ModelFacts
from eightfold.text.parsers import harmony
from eightfold.text.parsers.calls import name_pattern
from eightfold.text.parsers.formats import DEFAULT_TOOL_PARSER, HARMONY_REASONING, TOOL_FORMATS
from eightfold.text.parsers.layout import CALL_ID, Layout, ReasoningFormat, Thinking, ToolFormat
from eightfold.text.parsers.literals import escape
from eightfold.text.parsers.parameter_types import Types
from eightfold.text.parsers.syntax import OutputSyntax

_NEWLINES = r"/\n{1,2}/?"  # some families write these around a thought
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

    @property
    def promises_valid_calls(self) -> bool:
        return self.call_required or any(function.strict for function in self.functions)

    @property
    def enforced(self) -> bool:
        """Whether a grammar is needed. If not, the model writes freely and the parser finds any calls."""
        return bool(self.content_rule) or self.promises_valid_calls

    @property
    def calls_in_content(self) -> bool:
        """Text that fits a regex or a choice may hold calls. The strings of a JSON answer are only data."""
        return not self.call_required and not (self.content_rule or "").startswith("%json")

    @property
    def free_content(self) -> bool:
        return not self.content_rule and not self.call_required


def build_grammar(facts: ModelFacts, output_format: OutputFormat, syntax: OutputSyntax) -> str:
    """A parser of `syntax` reads each output of the grammar as valid content or valid calls.

    The exception is a content rule that itself allows the text of a call. That call is not checked.
    """
    if facts.tokenizer is None:
        raise RequestError("An output format needs a tokenizer, and none is loaded.")
    rules = Rules(facts)
    answer_start = ""
    if syntax.reasoning and syntax.thinking is not Thinking.OVER:
        answer_start = rules.marker(syntax.reasoning.answer_start)
    answers = []
    if output_format.content_rule and not output_format.call_required:
        answers.append(f"{answer_start} {rules.add(output_format.content_rule)}")
    if output_format.functions:
        answers += _answers_with_calls(rules, output_format, syntax, answer_start)
    return rules.grammar(f"{_thought(rules, syntax)} {any_of(answers)}")


def _thought(rules: Rules, syntax: OutputSyntax) -> str:
    reasoning = syntax.reasoning
    if reasoning is None or syntax.thinking is Thinking.OVER:
        return ""
    ends = harmony.BODY_ENDS if reasoning == HARMONY_REASONING else [reasoning.end]
    after_start = f"{rules.text_then(without(ANY_TEXT, ends), reasoning.end)} {_NEWLINES}"
    if syntax.thinking is Thinking.OPEN:
        return after_start
    return f"({_NEWLINES} {rules.marker(reasoning.start)} {after_start})?"


def _answers_with_calls(
    rules: Rules, output_format: OutputFormat, syntax: OutputSyntax, answer_start: str
) -> list[str]:
    layout = syntax.tool_format.layouts[0]
    calls = []
    for function in output_format.functions:
        is_checked = function.strict or not output_format.free_content
        parameters = (function.parameters or _NO_PARAMETERS) if is_checked else {}
        calls.append(_call(rules, layout, function.name, parameters, syntax.functions[function.name]))
    call = rules.add(f"{any_of(calls)} {rules.marker(layout.end)}")
    more_calls = ""
    if output_format.several_calls and layout.separator is not None:
        more_calls = f"({rules.marker(layout.separator + layout.start)} {call})*"
    after_lead = rules.add(f"{call} {more_calls} {rules.marker(layout.closing)}")
    lead = layout.opening + layout.start
    calls_alone = f"{_NEWLINES} {rules.marker(lead)} {after_lead}"

    if not output_format.free_content:
        return [calls_alone]
    if answer_start:  # Harmony, where content and calls are messages of their own
        return [calls_alone, f"{answer_start} {rules.terminal(without(ANY_TEXT, harmony.BODY_ENDS))}"]
    if layout.leading:
        starts_like_a_call = rf"/\s*/ {text(layout.trigger)} {ANY_TEXT}"
        return [calls_alone, rules.terminal(f"{ANY_TEXT} & ~({starts_like_a_call})")]
    content = without(ANY_TEXT, [layout.trigger])
    return [rules.terminal(content), f"{rules.text_then(content, lead.lstrip())} {after_lead}"]


def _call(
    rules: Rules, layout: Layout, name: str, parameters: dict[str, Any], types: Mapping[str, Types]
) -> str:
    """The expression for what lies between a call's start and end markers."""
    arguments = arguments_rule(rules, layout, name, parameters, types)
    if layout.arguments_key:
        # Split at JSON's token boundaries. Otherwise the greedy lexer cannot tell a call from a JSON answer.
        head = ["{", '"name"', ": ", f'"{escape(name)}"', ", ", f'"{layout.arguments_key}"', ": "]
        return f"{' '.join(map(text, head))} {arguments} {text('}')}"
    if not name_pattern(layout).fullmatch(name):
        raise RequestError(
            f"This model's format cannot hold the function name {name[:80]!r}. Use letters, digits, _ and -.",
            "tools",
        )
    name_end = f" {_CALL_ID} ".join(map(rules.marker, layout.name_end.split(CALL_ID)))
    return f"{text(name)} {name_end} {arguments}"
