"""Writes the content that a request demands as one expression of llguidance's Lark dialect."""

import json
import re

from eightfold.config.rules import parse_json
from eightfold.config.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from eightfold.errors import RequestError
from eightfold.text.grammar.gbnf import GBNF_START, MAX_GBNF_CHARACTERS, gbnf_to_lark
from eightfold.text.grammar.lark_syntax import LARK_SPECIAL_TOKEN, LARK_TEXT
from eightfold.text.grammar.rules import regex
from eightfold.text.schema import json_rule, normalize_schema


def structured_output_rule(params: StructuredOutputsParams) -> str:
    if params.json is not None:
        schema = parse_json("The JSON schema", params.json, RequestError)
        return json_rule(normalize_schema(schema, closed_objects=params.disable_additional_properties))
    if params.regex is not None:
        _check_text("The regular expression", params.regex, MAX_GRAMMAR_CHARACTERS)
        return regex(params.regex, ascii_digits=True)
    if params.choice is not None:
        return " | ".join(json.dumps(choice) for choice in params.choice)
    if params.grammar is not None:
        return _grammar_rule(params.grammar)
    return json_rule({"type": "object"})


def _grammar_rule(grammar: str) -> str:
    """A nested grammar has rule names of its own, so they cannot clash with those around it."""
    _check_text("The grammar", grammar, MAX_GRAMMAR_CHARACTERS)
    lark = grammar
    if GBNF_START.match(grammar):
        _check_text("The GBNF grammar", grammar, MAX_GBNF_CHARACTERS)
        lark = gbnf_to_lark(grammar)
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
