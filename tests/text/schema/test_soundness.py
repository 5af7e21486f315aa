"""Random schemas and patterns: whatever their grammars accept must be valid."""

import copy
import itertools
import json
import random
import re

import pytest

from eightfold.errors import RequestError
from eightfold.text.schema import json_rule, normalize_schema
from eightfold.text.schema.reader import KEYWORDS
from tests.support.grammars import accepts
from tests.support.schemas import is_valid, matcher_for, samples

pytestmark = pytest.mark.slow

KEYS = ["a", "b", "c", "ab"]
NUMBERS = [-10, -1.5, -1, -0.25, 0, 0.05, 0.5, 1, 1.25, 2, 3, 10, 99.9]
CONSTANTS = [None, True, False, 0, 1, 1.5, -1, "", "a", "ab", "b1", [], [1], ["a", 1], {}, {"a": 1}]
PATTERNS = ["^a", "b$", "^[ab]+$", r"\d", "^(?!a)", "^(a|b)$", "^.$", "^(?=.*a).{2,}$", ""]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def random_schema(rng, depth, may_refer=False):
    """A reference stands only inside an array or an object, so validation always ends."""
    if rng.random() < 0.08:
        return rng.random() < 0.6
    if may_refer and rng.random() < 0.12:
        return {"$ref": rng.choice(["#", "#/$defs/shared"])}

    def inner():
        return random_schema(rng, depth - 1, may_refer=True)

    def same():
        return random_schema(rng, depth - 1, may_refer)

    def some(population):
        return rng.sample(population, rng.randint(1, 3))

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), some(TYPES)]),
        "enum": lambda: some(CONSTANTS) + some(CONSTANTS),
        "const": lambda: rng.choice(CONSTANTS),
        "minimum maximum exclusiveMinimum exclusiveMaximum": lambda: rng.choice(NUMBERS),
        "multipleOf": lambda: rng.choice([0.07, 0.1, 0.25, 2, 3]),
        "minLength maxLength minItems maxItems minProperties maxProperties": lambda: rng.randint(0, 2),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some(KEYS)[:2],
        "uniqueItems": lambda: rng.random() < 0.2,
        "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS)},
    }
    if depth:
        makers |= {
            "items contains additionalProperties unevaluatedProperties unevaluatedItems": inner,
            "prefixItems": lambda: [inner() for _ in some(KEYS)],
            "properties properties properties": lambda: {key: inner() for key in some(KEYS)},
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS[:-1])},
            "allOf anyOf oneOf oneOf": lambda: [same() for _ in some(KEYS)],
            "not not if propertyNames": same,
            "dependentSchemas": lambda: {rng.choice(KEYS): same()},
        }
    keywords = [(keyword, make) for names, make in makers.items() for keyword in names.split()]
    schema = {keyword: make() for keyword, make in rng.sample(keywords, rng.randint(1, 4))}
    if rng.random() < 0.4:
        schema["type"] = rng.choice(TYPES)
    if "if" in schema:
        schema |= {"then": same(), "else": same()}
    if "contains" in schema and rng.random() < 0.4:
        schema[rng.choice(["minContains", "maxContains"])] = rng.randint(0, 2)
    return schema


def random_value(rng, depth):
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(CONSTANTS + NUMBERS)


def check_random_schema(seed):
    """Returns how many texts the grammar accepted."""
    rng = random.Random(seed)
    schema = {"allOf": [random_schema(rng, 3)], "$defs": {"shared": random_schema(rng, 2)}}
    if rng.random() < 0.2:
        schema["$schema"] = DRAFT_7
    try:
        matcher = matcher_for(schema)
    except RequestError:
        return 0
    guesses = {json.dumps(random_value(rng, 2)) for _ in range(40)}
    accepted = samples(matcher, 6, seed) | {text for text in guesses if accepts(matcher, text)}
    for text in accepted:
        assert is_valid(schema, text), (seed, json.dumps(schema), text)
    return len(accepted)


def test_no_invalid_instance_is_accepted():
    counts = [check_random_schema(seed) for seed in range(400)]
    assert sum(map(bool, counts)) > 250


def check_damaged_schema(seed):
    rng = random.Random(seed)
    schema = copy.deepcopy({"allOf": [random_schema(rng, 2)], "$defs": {"shared": random_schema(rng, 1)}})
    junk = [
        *CONSTANTS,
        1e400,
        -1e400,
        float("nan"),
        2**70,
        "\ud800",
        "#/allOf/9",
        "#/allOf",
        "http://[",
        [[]],
    ]
    junk += ["".join(rng.choices("\\[](){}^$*+?|-,:<=!.a1upx", k=rng.randint(1, 6))) for _ in range(8)]
    keywords = [*sorted(KEYWORDS), "$id", "$anchor", "$schema", "then", "additionalItems", "minContains"]
    for _ in range(2):
        damaged = schema
        while inner := [each for each in children_of(damaged) if rng.random() < 0.7]:
            damaged = rng.choice(inner)
        if isinstance(damaged, dict):
            damaged[rng.choice([*keywords, *["pattern"] * 8])] = copy.deepcopy(rng.choice(junk))
    try:
        return bool(json_rule(normalize_schema(schema)))
    except RequestError as error:
        assert str(error).startswith("The JSON schema cannot be enforced: ")
        return False


def children_of(value):
    members = value.values() if isinstance(value, dict) else value
    return [each for each in members if isinstance(each, dict | list)]


def test_a_damaged_schema_is_served_or_refused():
    assert 100 < sum(map(check_damaged_schema, range(1000))) < 900


def random_pattern(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(["a", "b", "1", ".", "[ab]", "[^a]", '[^"]', r"\\", r"\d", r"\W", "$"])
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    forms = [first + second, f"({first}|{second})", f"(?:{first}){count}", f"(?:^{first}|{second})"]
    return rng.choice([*forms, first + second, f"(?={first}){second}", f"(?!{first}){second}"])


TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product('ab1"\\', repeat=size)]


def check_random_pattern(seed):
    """On these texts all dialects agree, so the grammar must take exactly what Python's `re` does."""
    rng = random.Random(seed)
    pattern = rng.choice(["^", ""]) + random_pattern(rng, 3) + rng.choice(["$", ""])
    is_forbidden = rng.random() < 0.3
    keywords = {"not": {"pattern": pattern}} if is_forbidden else {"pattern": pattern}
    try:
        matcher = matcher_for({"type": "string", **keywords})
    except RequestError as error:
        if "no value" in str(error):
            assert all(bool(re.search(pattern, text)) == is_forbidden for text in TEXTS), pattern
        return False
    for text in rng.sample(TEXTS, 60):
        assert accepts(matcher, json.dumps(text)) == (bool(re.search(pattern, text)) != is_forbidden), (
            pattern,
            text,
        )
    for text in samples(matcher, 4, seed):
        if len(text) < 16:  # on a longer one, `re` may backtrack for minutes
            assert bool(re.search(pattern, json.loads(text))) != is_forbidden, (pattern, text)
    return True


def test_a_pattern_keeps_its_meaning():
    assert sum(map(check_random_pattern, range(200))) > 140


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_no_number_outside_a_range_is_accepted(kind):
    ends = [-1e300, -(2**63), -1.5, -1, -0.5, 0, 1e-30, 0.25, 1, 1.5, 2**53 + 1, 2**63 - 1]
    texts = {
        "-0",
        "-0.0",
        "0.0",
        "1.0",
        "-1.0",
        *(str(int(end) + step) for end in ends[1:] for step in (-1, 0, 1)),
    }
    texts |= {str(end) for end in ends}
    served = 0
    for (low, high), above, below in itertools.product(
        itertools.combinations(ends, 2), ["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]
    ):
        schema = {"type": kind, above: low, below: high}
        try:
            matcher = matcher_for(schema)
        except RequestError:
            continue
        served += 1
        assert all(is_valid(schema, text) for text in texts if accepts(matcher, text)), schema
    assert served > 200
