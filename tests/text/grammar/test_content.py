import pytest

from eightfold import StructuredOutputsParams
from eightfold.errors import RequestError
from eightfold.text.grammar.content import structured_output_rule
from tests.support.grammars import accepts, matcher_of

INDENTED_GBNF = """
    # A comment with a "quote, and start: in it
    root ::= "SELECT " column-name  # the first kind
        | "#|" [#|]
    column-name ::= "a" | "b"
"""
LARK_WITH_IMPORTS = """
?start: sum  // a comment with a }
sum: NUMBER ("+" NUMBER)*
%import common.NUMBER
%ignore " "
"""


def rule_of(grammar):
    return structured_output_rule(StructuredOutputsParams(grammar=grammar))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (INDENTED_GBNF, ["SELECT a", "#||"], ["SELECT c", ""]),
        ('root ::= "(" root ")" | "x"{2,3}', ["((xx))"], ["(xx", "x"]),
        (r'root ::= "\u00e9ab" [\u0041-\u0043] "\\u0041"', [r"éabB\u0041"], ["éabBA"]),
        (LARK_WITH_IMPORTS, ["1 + 2.5"], ["1 +"]),
        ('start: "::=" /[}]{2}/ %json {"const": "}"}', ['::=}}"}"'], ["::=}}"]),
    ],
)
def test_a_grammar_takes_its_own_sentences(grammar, good, bad):
    matcher = matcher_of(rule_of(grammar))
    assert [text for text in good + bad if accepts(matcher, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('sentence: "a"', "needs a rule `start"),
        ('start: "a" } | %lark { start: "b"', "not balanced"),
        ('start: "\ud800"', "not valid Unicode"),
        ('sentence ::= "a"', "No 'root' rule"),
        ("root ::= absent", "'absent' not found"),
        ('root ::= "a"\nother ::= ("b"', "at line 2"),
        (r'root ::= "\ud800"', "not a character"),
        ("root ::= " + "(" * 40 + '"a"' + ")" * 40, "nested too deeply"),
        ("root ::= " + "(" * 4000 + '"a"' + ")" * 4000, "nested too deeply"),
        ("root ::= " + '"a" ' * 20_000, "the limit is 65536"),
    ],
    ids=range(10),
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        rule_of(grammar)


def test_a_chain_of_gbnf_rules_is_converted_in_one_pass(monkeypatch):
    from llguidance.gbnf_to_lark import RuleRefNode

    visits = []
    is_terminal = RuleRefNode.is_terminal
    monkeypatch.setattr(RuleRefNode, "is_terminal", lambda node: visits.append(node) or is_terminal(node))
    chain = "".join(f"r{index} ::= r{index + 1}\n" for index in range(2000))
    rule_of(f'root ::= r0\n{chain}r2000 ::= "a"')
    assert len(visits) == 2000
