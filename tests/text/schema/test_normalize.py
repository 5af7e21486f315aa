import json

import pytest

from eightfold.errors import RequestError
from eightfold.text.schema import Budget, normalize_schema
from tests.support.grammars import accepts
from tests.support.schemas import is_valid, matcher_for, samples

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def closed(schema):
    return schema | {"additionalProperties": False}


def matching(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def pet(kind):
    """Pydantic leaves a tag with a default out of `required`."""
    return an_object([kind], kind={"const": kind, "default": kind}, **{kind: INTEGER})


# A schema, values that must be accepted, and values that must not.
SERVED = {
    "record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{"a": 1, "b": 2}],
        [{"a": "b"}],
    ),
    "record with listed keys": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [{}, {"b": 1}],
        [{"c": 1}],
    ),
    "catchall": (
        an_object("a", a=STRING) | {"additionalProperties": INTEGER},
        [{"a": "", "ab": 1}],
        [{"a": 1}],
    ),
    "zod's own format": (matching("^ab.*", format="starts_with"), ["abc"], ["cab"]),
    "zod's optional": ({"anyOf": [{"anyOf": [{"not": {}}, STRING]}, {"type": "null"}]}, ["a", None], [1]),
    "zod's tuple": (
        DRAFT_7 | {"type": "array", "items": [STRING], "additionalItems": INTEGER},
        [["a", 1, 2]],
        [["a", "b"]],
    ),
    "zod's float": ({"type": "number", "minimum": -1.797e308, "maximum": 1.797e308}, [-1.5, 10**15], ["a"]),
    "no leading or double dot": (
        matching(
            r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            format="email",
        ),
        ["a.b@example.com"],
        [".a@example.com", "a..b@example.com"],
    ),
    "decimal": (
        matching(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)$"),
        ["-12.50", "7"],
        ["", "-", "1234", "1.234"],
    ),
    "duration": (
        matching(r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$", format="duration"),
        ["P2W", "P1DT2H"],
        ["P", "P1DT"],
    ),
    "host name": (matching(r"^(?=.{1,253}\.?$)[a-z]{1,63}(\.[a-z]{1,63})*$"), ["a.b"], ["a." * 130 + "a"]),
    "password": (matching(r"^(?=.*[A-Z])(?=.*\d)(?=.*\W).{8,64}$"), ["abc1Def!"], ["abc1Defé", "aB1!"]),
    "not 00": (matching("^(?!00)[0-9]{4}$"), ["0100"], ["0012"]),
    "without a word": (matching("^((?!bad).)*$"), ["a bat"], ["a bad one"]),
    "emoji": (matching(r"^\p{Extended_Pictographic}+[[:digit:]]?$"), ["🦀", "🦀1"], ["a"]),
    "no quote": (matching('^[^"]*$'), ["a\\\n"], ['a"']),
    "no backslash": (matching(r"^[^\\\W]*[^\\\w]*$"), ['a"'], ["\\"]),
    "counted word keys": (
        {"type": "object", "patternProperties": {r"^[\w-]{1,40}$": INTEGER}},
        [{"a-b": 1}],
        [{"a-b": ""}],
    ),
    "dialects differ": (matching(r"^\D.\S$"), ["éa!"], ["٣a!", "a\r!", "aa\ufeff"]),
    "date": (
        {"type": "string", "format": "date"},
        ["2000-02-29"],
        ["2023-02-29", "1900-02-29", "0000-01-01"],
    ),
    "zod's base64": ({"type": "string", "contentEncoding": "base64"}, ["aGk="], ["hi%"]),
    "unknown keywords": (INTEGER | {"extends": "a", "x-guidance": {"lenient": True}}, [1], ["a"]),
    "an id beside a reference": (
        DRAFT_7
        | {"$id": "https://example.com/a/", "allOf": [{"$id": "../b/", "$ref": "leaf"}]}
        | {"definitions": {"a": INTEGER | {"$id": "leaf"}, "b": STRING | {"$id": "../b/leaf"}}},
        [1],
        ["a"],
    ),
    "unknown format": ({"type": "string", "format": "path"}, ["a/b"], [1]),
    "tagged union": (
        {"oneOf": [pet("cat"), pet("dog")], "discriminator": {"propertyName": "kind"}},
        [{"kind": "cat", "cat": 1}, {"kind": "dog", "dog": 1}],
        [{"cat": 1, "dog": 1}, {"cat": 1}],
    ),
    "union without a tag": (
        {"oneOf": [an_object("a", a=STRING), an_object("b", b=STRING)]},
        [{"a": ""}, {"b": ""}],
        [{"a": "", "b": ""}],
    ),
    "one key or the other": (
        an_object(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}],
        [{}, {"a": "", "b": ""}],
    ),
    "overlapping ranges": ({"type": "integer", "oneOf": [{"minimum": 3}, {"maximum": 5}]}, [2, 6], [3, 5]),
    "many constants": ({"oneOf": [{"const": n, "title": str(n)} for n in range(1000)]}, [999], [1000]),
    "not these": ({"not": {"enum": ["a", 0, None]}}, ["ab", "", 1, -0.5, [], True], ["a", 0, None]),
    "if": (
        an_object("a", a=INTEGER, b=STRING) | {"if": an_object(a={"const": 1}), "then": {"required": ["b"]}},
        [{"a": 1, "b": ""}, {"a": 2}],
        [{"a": 1}],
    ),
    "dependencies": (
        DRAFT_7 | an_object(a=STRING, b=STRING) | {"dependencies": {"a": ["b"]}},
        [{}, {"b": ""}, {"a": "", "b": ""}],
        [{"a": ""}],
    ),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"const": 1}}, [[1, 2]], [[], [2]]),
    "unevaluated": (
        {"allOf": [an_object(a=STRING), an_object(b=STRING)], "unevaluatedProperties": False},
        [{"a": "", "b": ""}],
        [{"c": ""}],
    ),
    "counted keys": (
        closed(an_object(a=STRING, b=STRING, c=STRING)) | {"minProperties": 2, "maxProperties": 2},
        [{"a": "", "c": ""}, {"b": "", "c": ""}],
        [{"a": ""}, {"a": "", "b": "", "c": ""}],
    ),
    "overlapping key patterns": (
        closed({"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}),
        [{"a": 1, "ab": 5, "b": ""}],
        [{"ab": 1}, {"c": 1}],
    ),
    "open key patterns": (
        {"type": "object", "patternProperties": {r"^\d+$": INTEGER, r"^x-\w+$": STRING}},
        [{"12": 1, "x-a": "", "other": None}],
        [{"12": ""}, {"x-a": 1}],
    ),
    "draft 4": (
        DRAFT_4 | {"id": "urn:a", "type": "integer", "minimum": 0, "exclusiveMinimum": True},
        [1],
        [0],
    ),
    "a bound of many digits": ({"type": "number", "maximum": 999999999999999.9}, [12.5], [10**15]),
    "a huge minimum": (INTEGER | {"minimum": 10**18}, [10**18], [10**18 - 1]),
    "constants of many digits": (
        {"enum": [999999999999999.9, 3.141592653589793]},
        [3.141592653589793],
        [10**15],
    ),
    "cents": ({"type": "number", "multipleOf": 0.01}, [19.99], [0.001]),
    "ids and anchors": (
        {
            "$id": "https://example.com/root",
            "prefixItems": [{"$ref": "#word"}, {"$ref": "other#/$defs/a~1b%20c"}],
            "$defs": {"a": STRING | {"$anchor": "word"}, "b": {"$id": "other", "$defs": {"a/b c": INTEGER}}},
        },
        [["a", 1]],
        [[1], ["a", "b"]],
    ),
    "recursion beside keywords": (
        an_object(next={"$ref": "#", "required": ["n"]}, n=INTEGER),
        [{"next": {"next": {"n": 1}, "n": 2}}],
        [{"next": {}}],
    ),
    "an empty definition": (
        an_object(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"not": {}}}},
        [{}],
        [{"a": 1}],
    ),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_schema_is_served(name):
    schema, good, bad = SERVED[name]
    matcher = matcher_for(schema)
    assert [value for value in good + bad if accepts(matcher, json.dumps(value, ensure_ascii=False))] == good
    if name != "emoji":  # Python's `re` lacks \p
        assert all(is_valid(schema, text) for text in samples(matcher, 8))


def test_a_pattern_for_only_declared_keys_leaves_no_dead_end():
    matcher = matcher_for(closed(an_object("n", n={"const": 7})) | {"patternProperties": {"^n$": INTEGER}})
    assert samples(matcher, 20) == {'{"n": 7}'}


@pytest.mark.parametrize("others", [True, STRING])
def test_a_declared_key_cannot_come_again_in_another_spelling(others):
    matcher = matcher_for(an_object("a", a=INTEGER) | {"additionalProperties": others})
    assert accepts(matcher, '{"a": 1, "b": ""}')
    assert not accepts(matcher, '{"a": 1, "a": ""}') and not accepts(matcher, r'{"a": 1, "\u0061": ""}')


def test_closed_objects_get_only_the_keys_that_the_schema_asks_for():
    schema = an_object(free={"type": "object"}, open=an_object(a=STRING) | {"additionalProperties": True})
    matcher = matcher_for(schema, closed_objects=True)
    assert accepts(matcher, '{"free": {"x": 1}, "open": {"x": 1}}')
    assert not accepts(matcher, '{"x": 1}') and accepts(matcher_for(schema), '{"x": 1}')


@pytest.mark.parametrize("container", ["$defs", "definitions"])
def test_properties_and_definitions_keep_their_names(container):
    reference = {"$ref": f"#/{container}/Name"}
    schema = closed(an_object("a", a=reference, b={"anyOf": [reference, INTEGER]})) | {
        container: {"Name": STRING}
    }
    assert normalize_schema(schema) == schema


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (matching(r"(?<=a)b"), "`pattern` at #/properties/v has a look-behind: /(?<=a)b/"),
        (matching(r"(a)\1"), r"`pattern` at #/properties/v has a backreference: /(a)\1/"),
        (matching("(a"), "`pattern` at #/properties/v has a ( without a ): /(a/"),
        (
            {"patternProperties": {r"\ba": {}}},
            r"`patternProperties` at #/properties/v has a word boundary: /\ba/",
        ),
        (
            {"items": {"uniqueItems": True}},
            "`uniqueItems` at #/properties/v/items needs items to be compared, which no grammar can do",
        ),
        ({"$ref": "other.json"}, "`$ref` at #/properties/v names other.json, which is not in this schema"),
        ({"$dynamicRef": "#a"}, "`$dynamicRef` at #/properties/v is not supported"),
        ({"minLength": -1}, "`minLength` at #/properties/v must be an integer of at least 0"),
        ({"oneOf": [STRING, STRING]}, "no value could be found that satisfies `oneOf` at #/properties/v"),
        (
            INTEGER | {"not": {"multipleOf": 2}},
            "no value could be found that satisfies `type`, `not` at #/properties/v",
        ),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(field, reason):
    with pytest.raises(RequestError) as refusal:
        normalize_schema(an_object("v", v=field), "The tool's schema")
    assert str(refusal.value) == f"The tool's schema cannot be enforced: {reason}."


def nested(levels, wrap):
    schema = INTEGER
    for _ in range(levels):
        schema = wrap(schema)
    return schema


def linked(links, link):
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): INTEGER}}


EITHER_KEY = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
TOO_MUCH = {
    "deep": (nested(200, lambda inner: {"items": inner}), "nested over 128 levels"),
    "deeper than Python's stack": (nested(5000, lambda inner: {"items": inner}), "nested too deeply"),
    "a loop": ({"$ref": "#"}, "loop of `.ref`"),
    "a loop through not": ({"not": {"$ref": "#"}}, "loop of `.ref`|too deeply"),
    "a long chain": (linked(1000, lambda link: link), "chain of over 64"),
    "a product of unions": ({"allOf": EITHER_KEY}, "too large or complex"),
    "doubling unions": (linked(60, lambda link: {"anyOf": [link, link], "minimum": 0}), "too large|chain"),
    "a huge automaton": (matching("^(?![ab]*a[ab]{30}$)"), "`pattern` at # is too complex"),
    "a huge count": (matching("^((?=a).){999999999}"), "too large or complex"),
    "nested groups": (matching("(" * 5000), "over 50 levels"),
    "a long number": ({"const": 10**400}, "over 310 digits"),
    "long": ({"description": "a" * 300_000}, "the limit is 262144"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_the_work_is_bounded(name):
    schema, reason = TOO_MUCH[name]
    with pytest.raises(RequestError, match=reason):
        normalize_schema(schema)


def test_shared_parts_are_written_once():
    schema = linked(
        50, lambda link: closed(an_object("ab", a=link | {"minimum": 0}, b=link | {"minimum": 0}))
    )
    assert len(json.dumps(normalize_schema(schema))) < 30_000
    assert samples(matcher_for(nested(60, lambda inner: closed(an_object(a=inner)))), 3)


def test_a_schema_of_the_largest_size_fits_the_budget():
    fields = {f"field{n}": {"anyOf": [STRING | {"maxLength": n}, {"type": "null"}]} for n in range(3000)}
    assert len(normalize_schema(an_object(**fields))["properties"]) == 3000


def test_schemas_can_share_a_budget():
    budget = Budget()
    with pytest.raises(RequestError, match="too large or complex"):
        for _ in range(10_000):
            normalize_schema(an_object(a=STRING), budget=budget)
