"""Converts a GBNF grammar to Lark, with llguidance's converter."""

import re
from typing import TYPE_CHECKING

from eightfold.errors import RequestError, one_line

if TYPE_CHECKING:
    from llguidance.gbnf_to_lark import ASTNode, RuleNode

_GBNF_TEXT = r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?'  # a string or a class of characters
GBNF_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
MAX_GBNF_CHARACTERS = 64 * 2**10  # the converter is written in Python
_MAX_GBNF_NESTING = 30


def gbnf_to_lark(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser, resolve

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
