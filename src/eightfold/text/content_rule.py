"""Writes the content that a request demands as one expression of llguidance's Lark dialect."""

import json
import re
from typing import TYPE_CHECKING

from eightfold.config.rules import parse_json
from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from eightfold.errors import RequestError, one_line
from eightfold.text.lark_syntax import LARK_SPECIAL_TOKEN, LARK_TEXT
from eightfold.text.schema import json_rule, normalize_schema

if TYPE_CHECKING:
    from llguidance.gbnf_to_lark import ASTNode, RuleNode

_GBNF_TEXT = r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?'  # a string or a class of characters
_GBNF_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
_MAX_GBNF_CHARACTERS = 64 * 2**10  # the converter is written in Python
_MAX_GBNF_NESTING = 30


def structured_output_rule(params: StructuredOutputsParams) -> str:
    if params.json is not None:
        schema = parse_json("The JSON schema", params.json, RequestError)
        return json_rule(normalize_schema(schema, closed_objects=params.disable_additional_properties))
    if params.regex is not None:
        return _regex_rule(params.regex)
    if params.choice is not None:
        return " | ".join(json.dumps(choice) for choice in params.choice)
    if params.grammar is not None:
        return _grammar_rule(params.grammar)
    return json_rule({"type": "object"})


def _regex_rule(regex: str) -> str:
    from llguidance import regex_to_lark

    _check_text("The regular expression", regex, MAX_GRAMMAR_CHARACTERS)
    return f"/{regex_to_lark(regex, 'd')}/"


def _grammar_rule(grammar: str) -> str:
    """A nested grammar has rule names of its own, so they cannot clash with those around it."""
    _check_text("The grammar", grammar, MAX_GRAMMAR_CHARACTERS)
    lark = _gbnf_to_lark(grammar) if _GBNF_START.match(grammar) else grammar
    syntax = re.sub(f"{LARK_TEXT}|{LARK_SPECIAL_TOKEN}", "", lark)
    if not re.search(r"(?m)^[ \t]*+[?!]?start\b", syntax):
        raise RequestError("The grammar needs a rule `start: ...` in Lark, or `root ::= ...` in GBNF.")
    depth = 0
    for brace in re.findall("[{}]", syntax):
        depth += 1 if brace == "{" else -1
        if depth < 0:  # it would close the nested grammar
            break
    if depth:
        raise RequestError("The grammar's braces or quotes are not balanced.")
    return f"%lark {{\n{lark}\n}}"


def _check_text(name: str, text: str, max_characters: int) -> None:
    if len(text) > max_characters:
        raise RequestError(f"{name} has {len(text)} characters, and the limit is {max_characters}.")
    try:
        text.encode()
    except UnicodeError as error:
        raise RequestError(f"{name} is not valid Unicode.") from error


def _gbnf_to_lark(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser, resolve

    _check_text("The GBNF grammar", gbnf, _MAX_GBNF_CHARACTERS)
    try:
        rules = _dependencies_first(GrammarParser().parse(_simplify_gbnf(gbnf)))
        resolve(rules)
        return "\n".join(map(str, rules.values()))
    except RecursionError as error:
        raise RequestError("The GBNF grammar is nested too deeply.") from error
    except Exception as error:  # the converter raises plain exceptions
        raise RequestError(f"The GBNF grammar is not valid: {one_line(error)}") from error


def _simplify_gbnf(gbnf: str) -> str:
    """The converter misreads escapes such as \\u00e9, and a rule that goes on with `|` on the next line."""

    def unescape(escape: re.Match[str]) -> str:
        digits = escape[1] or escape[2]
        if digits is None:
            return escape[0]
        code = int(digits, 16)
        if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
            raise ValueError(f"{escape[0]} is not a character.")
        return chr(code) if code > 0x7F else f"\\x{code:02x}"

    gbnf = re.sub(rf"({_GBNF_TEXT})|#[^\n]*", lambda found: found[1] or "", gbnf)
    gbnf = re.sub(rf"({_GBNF_TEXT})|\s++\||(\s+)", lambda found: found[1] or found[2] or " |", gbnf)
    return re.sub(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", unescape, gbnf)


def _dependencies_first(rules: "dict[str, RuleNode]") -> "dict[str, RuleNode]":
    """In this order the converter needs one pass over the rules. In another, it may need one for each."""
    ordered = {}
    seen = set()
    pending = [(name, False) for name in rules]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            ordered[name] = rules[name]
        elif name in rules and name not in seen:
            seen.add(name)
            pending.append((name, True))
            pending += [(used, False) for used in _rules_used(rules[name], depth=0)]
    return ordered


def _rules_used(node: "ASTNode", depth: int) -> list[str]:
    from llguidance.gbnf_to_lark import AlternativeNode, RuleRefNode

    if isinstance(node, RuleRefNode):
        return [node.name]
    depth += isinstance(node, AlternativeNode)
    if depth > _MAX_GBNF_NESTING:
        raise RecursionError
    return [name for child in node.children() for name in _rules_used(child, depth)]
