"""Reads a schema as shapes: those of values that match it, and those of values that violate it.

Either list may leave values out, but never holds a wrong one. So a keyword that cannot be negated simply
gives no violation.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction

from eightfold.text.schema.budget import Budget, UnenforceableError
from eightfold.text.schema.document import Document, Place
from eightfold.text.schema.formats import STANDARD_FORMATS, format_pattern
from eightfold.text.schema.shapes import (
    ALL_TYPES,
    NEVER,
    NUMBERS,
    SCALARS,
    Bound,
    Condition,
    Conditions,
    Counts,
    Equals,
    KeyRule,
    Not,
    Pattern,
    Scalar,
    Shape,
    both,
    exact,
    tighter,
    type_of,
)

MAX_CHAIN = 64  # schemas that apply to one value through each other, as by `$ref` or `allOf`
_MAX_COUNT = 2**31
_MAX_STEP = 2**32  # of multipleOf

_TYPE_NAMES = {name: frozenset({name}) for name in ALL_TYPES - {"non-integer"}} | {"number": NUMBERS}
_OBJECT = _TYPE_NAMES["object"]
_ARRAY = _TYPE_NAMES["array"]
_STRING = _TYPE_NAMES["string"]

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef")
_ONLY_IN_DRAFT_3 = ("extends", "disallow", "divisibleBy")
_OWN_KEYWORDS = """
    type not if minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern
    format items prefixItems minItems maxItems uniqueItems contains unevaluatedItems properties required
    propertyNames additionalProperties patternProperties minProperties maxProperties unevaluatedProperties
"""
KEYWORDS = frozenset(_OWN_KEYWORDS.split()).union(_COMBINATORS, _DEPENDENCIES, _UNSUPPORTED)


class Reader:
    def __init__(self, document: Document, budget: Budget) -> None:
        self._document = document
        self._budget = budget
        self._shapes: dict[Place, list[Shape]] = {}
        self._own_shapes: dict[Place, Shape] = {}
        self._chain = 0

    def shapes(self, conditions: Conditions) -> list[Shape]:
        return self._all_of(map(self._shapes_of, conditions))

    def intersect(self, first: Shape, second: Shape) -> Shape | None:
        self._budget.spend(1)
        if first.types.isdisjoint(second.types):
            return None
        self._budget.spend(first.size + second.size)
        self._budget.spend(len(first.prefix_items) * len(second.items))
        self._budget.spend(len(second.prefix_items) * len(first.items))
        shape = first & second
        return None if shape.values == () else shape

    def _all_of(self, unions: Iterable[list[Shape]]) -> list[Shape]:
        product = None
        for union in unions:
            self._budget.spend(1)
            if product is None:
                product = union
            else:
                pairs = (self.intersect(first, second) for first in product for second in union)
                product = [shape for shape in pairs if shape]
        return [Shape()] if product is None else product

    def _shapes_of(self, condition: Condition) -> list[Shape]:
        if isinstance(condition, Not):
            return [Shape(excluded=(condition.schema,))]
        if isinstance(condition, Equals):
            return self._constants([condition.value])
        if condition not in self._shapes:
            self._chain += 1
            if self._chain > MAX_CHAIN:
                raise endless_chain(condition)
            self._shapes[condition] = self._read(condition)
            self._chain -= 1
        self._budget.spend(len(self._shapes[condition]))
        return self._shapes[condition]

    def _read(self, schema: Place) -> list[Shape]:
        if isinstance(schema.value, bool):
            return [Shape()] if schema.value else []
        own = self._own_shape(schema)
        # Properties are written in the order in which they are first declared.
        unions = [] if schema.has("properties") else [[own]]
        for keyword in schema.value:
            if keyword == "properties":
                unions.append([own])
            elif keyword in _COMBINATORS:
                unions.append(self._combinator(schema, keyword))
        unions += self._conditionals(schema, own)
        shapes = self._all_of(unions)
        if schema.has("unevaluatedProperties") and not schema.has("additionalProperties"):
            shapes = [_with_unevaluated(shape, own, schema["unevaluatedProperties"]) for shape in shapes]
        return shapes

    def _combinator(self, schema: Place, keyword: str) -> list[Shape]:
        if keyword == "$ref":
            return self._shapes_of(self._document.target(schema))
        if keyword == "const":
            return self._constants([schema[keyword]])
        members = schema[keyword].elements()
        if keyword == "enum":
            return self._constants(members)
        if keyword == "allOf":
            return self.shapes(tuple(members))
        if keyword == "anyOf":
            return [shape for member in members for shape in self._shapes_of(member)]
        return self._one_of(members)

    def _constants(self, constants: list[Place]) -> list[Shape]:
        self._budget.spend(2 * len(constants))
        scalars = _scalars(constants)
        shapes = [Shape(frozenset(name for name, _ in scalars), scalars)] if scalars else []
        for constant in constants:
            if isinstance(constant.value, list):
                items = tuple((Equals(item),) for item in constant.elements())
                shapes.append(Shape(_ARRAY, prefix_items=items, item_count=Counts(len(items), len(items))))
            elif isinstance(constant.value, dict):
                properties = {name: (Equals(value),) for name, value in constant.entries().items()}
                no_others = (KeyRule(NEVER, skipped_names=frozenset(properties)),)
                shapes.append(
                    Shape(_OBJECT, properties=properties, required=tuple(properties), key_rules=no_others)
                )
        return shapes

    def _one_of(self, branches: list[Place]) -> list[Shape]:
        """Each branch excludes all others. Distinct constants or a tag keep them apart with less work."""
        unions = [self._shapes_of(branch) for branch in branches]
        if self._are_distinct(branches, tag=None):
            return [shape for union in unions for shape in union]
        names = unions[0][0].properties if unions and unions[0] else {}
        tag = next((name for name in names if self._are_distinct(branches, name)), None)
        shapes = []
        for index, union in enumerate(unions):
            untagged_types = ALL_TYPES
            ways = []
            if tag is not None:
                untagged_types -= _OBJECT
                ways.append(Shape(_OBJECT, required=(tag,)))
            if any(shape.types & untagged_types for shape in union):
                self._budget.spend(len(branches) // 8)
                ways.append(Shape(untagged_types, excluded=(*branches[:index], *branches[index + 1 :])))
            shapes += self._all_of([union, ways])
        return shapes

    def _are_distinct(self, branches: list[Place], tag: str | None) -> bool:
        seen: set[Scalar] = set()
        for branch in branches:
            values = self._possible_values(branch, tag)
            if values is None or not seen.isdisjoint(values):
                return False
            seen |= values
        return True

    def _possible_values(self, schema: Place, key: str | None, chain: int = 0) -> set[Scalar] | None:
        """All that a matching value, or its property `key`, can be. None if the schema does not list them."""
        self._budget.spend(4)
        if not isinstance(schema.value, dict) or chain > MAX_CHAIN:
            return None
        if schema.has("$ref"):
            return self._possible_values(self._document.target(schema), key, chain + 1)
        if key is None and (constants := self._listed_constants(schema)):
            self._budget.spend(len(constants))
            are_scalars = all(type_of(constant.value) in SCALARS for constant in constants)
            return set(_scalars(constants)) if are_scalars else None
        if key is not None and schema.has("properties") and schema["properties"].has(key):
            return self._possible_values(schema["properties"][key], None, chain + 1)
        for member in self._members(schema, "allOf"):
            if values := self._possible_values(member, key, chain + 1):
                return values
        for keyword in ("oneOf", "anyOf"):
            if schema.has(keyword):
                found = [
                    self._possible_values(member, key, chain + 1) for member in schema[keyword].elements()
                ]
                return None if None in found else set().union(*filter(None, found))
        return None

    def _listed_constants(self, schema: Place) -> list[Place]:
        if schema.has("const") and self._document.draft > 4:
            return [schema["const"]]
        return self._members(schema, "enum")

    def _members(self, schema: Place, keyword: str) -> list[Place]:
        members = schema[keyword].elements() if schema.has(keyword) else []
        self._budget.spend(len(members))
        return members

    def _conditionals(self, schema: Place, own: Shape) -> Iterator[list[Shape]]:
        if schema.has("not"):
            yield self._shapes_of(Not(schema["not"]))
        if schema.has("if"):
            then = (schema["then"],) if schema.has("then") else ()
            otherwise = (schema["else"],) if schema.has("else") else ()
            yield self.shapes((schema["if"], *then)) + self.shapes((Not(schema["if"]), *otherwise))
        if "object" in own.types:
            for name, dependent in _dependencies(schema):
                is_list = isinstance(dependent.value, list)
                needed = [Shape(required=_names(dependent))] if is_list else self._shapes_of(dependent)
                yield [_without(name, ALL_TYPES), *self._all_of([[Shape(_OBJECT, required=(name,))], needed])]
        if "array" in own.types and schema.has("contains"):
            yield [self._containing(schema)]

    def _containing(self, schema: Place) -> Shape:
        """The items that `contains` asks for come first."""
        counts = _counts(schema, "Contains")
        least = counts.least if schema.has("minContains") else 1
        if self._document.draft <= 7:
            least = max(least, 1)
        if least > counts.most:
            return Shape(ALL_TYPES - _ARRAY)
        self._budget.spend(least)
        others = (Not(schema["contains"]),) if schema.has("maxContains") else ()
        return Shape(prefix_items=((schema["contains"],),) * least, items=others, item_count=Counts(least))

    def _own_shape(self, schema: Place) -> Shape:
        """The keywords that need no union. Those of a type that the schema rules out are not even read."""
        if schema in self._own_shapes:
            return self._own_shapes[schema]
        if not isinstance(schema.value, dict):
            raise schema.refusal("must be a schema: an object, true or false")
        self._budget.spend(20 + len(schema.value))
        for keyword in _UNSUPPORTED + (_ONLY_IN_DRAFT_3 if self._document.draft <= 3 else ()):
            if schema.has(keyword):
                raise schema[keyword].refusal("is not supported")
        shape = Shape(_types(schema["type"])) if schema.has("type") else Shape()
        if shape.types & NUMBERS:
            shape = _with_number_keywords(shape, schema)
        if "string" in shape.types:
            shape = _with_string_keywords(shape, schema)
        if "array" in shape.types:
            shape = _with_array_keywords(shape, schema, self._document.draft)
        if "object" in shape.types:
            shape = _with_object_keywords(shape, schema)
        self._budget.spend(shape.size)
        self._own_shapes[schema] = shape
        return shape

    def violations(self, schema: Place, given: Shape) -> Iterator[Shape]:
        """Ways to violate `schema` that may suit a value of the shape `given`. The mildest come first."""
        if isinstance(schema.value, bool):
            if not schema.value:
                yield Shape()
            return
        own = self._own_shape(schema)
        self._budget.spend(10 + (len(own.required) + len(own.properties) + len(own.key_rules)) // 4)
        draft = self._document.draft
        if schema.has("$ref"):
            yield Shape(excluded=(self._document.target(schema),))
            if draft <= 7:  # which ignores the keywords beside a $ref
                return
        yield Shape(ALL_TYPES - own.types)
        if constants := self._listed_constants(schema):
            self._budget.spend(len(constants))
            containers = {type_of(constant.value) for constant in constants} - SCALARS
            yield Shape(ALL_TYPES - containers, forbidden_values=_scalars(constants))
        yield from _scalar_violations(own)
        if "array" in given.types and (draft == 2020 or not schema.has("prefixItems")):
            yield from _array_violations(own, schema)
        if "object" in given.types:
            yield from _object_violations(own, given)
        for member in self._members(schema, "allOf"):
            yield Shape(excluded=(member,))
        for keyword in ("anyOf", "oneOf"):
            if schema.has(keyword):
                yield Shape(excluded=tuple(self._members(schema, keyword)))
        if schema.has("not"):
            yield from self._shapes_of(schema["not"])
        if schema.has("if") and draft >= 7:
            if schema.has("then"):
                yield from self.shapes((schema["if"], Not(schema["then"])))
            if schema.has("else"):
                yield Shape(excluded=(schema["if"], schema["else"]))


def endless_chain(schema: Place) -> UnenforceableError:
    return UnenforceableError(
        f"the schema at {schema} is in a loop of `$ref`, or a chain of over {MAX_CHAIN} schemas for one value"
    )


def _types(keyword: Place) -> frozenset[str]:
    names = keyword.value if isinstance(keyword.value, list) else [keyword.value]
    if not all(isinstance(name, str) and name in _TYPE_NAMES for name in names):
        raise keyword.refusal(f"must be among {', '.join(sorted(_TYPE_NAMES))}")
    return frozenset().union(*(_TYPE_NAMES[name] for name in names))


def _scalars(constants: list[Place]) -> tuple[Scalar, ...]:
    typed = ((type_of(constant.value), constant.value) for constant in constants)
    finite = (scalar for scalar in typed if scalar[0] != "non-integer" or math.isfinite(scalar[1]))
    return tuple(dict.fromkeys(scalar for scalar in finite if scalar[0] in SCALARS))


def _number(keyword: Place) -> Fraction:
    number = keyword.value
    if type_of(number) not in NUMBERS or number != number:
        raise keyword.refusal("must be a number")
    return exact(max(-sys.float_info.max, min(number, sys.float_info.max)))


def _counts(schema: Place, noun: str) -> Counts:
    """Reads a pair of keywords, such as minItems and maxItems."""
    limits = {}
    for keyword in (f"min{noun}", f"max{noun}"):
        if schema.has(keyword):
            count = schema.value[keyword]
            if type_of(count) != "integer" or count < 0:
                raise schema[keyword].refusal("must be an integer of at least 0")
            limits[keyword] = int(count)
    least = limits.get(f"min{noun}", 0)
    most = limits.get(f"max{noun}", math.inf)
    if least >= _MAX_COUNT:
        raise schema[f"min{noun}"].refusal("is too large")
    return Counts(least, most if most < _MAX_COUNT else math.inf)  # no output is that long


def _names(keyword: Place) -> tuple[str, ...]:
    if not isinstance(keyword.value, list) or not all(isinstance(name, str) for name in keyword.value):
        raise keyword.refusal("must be a list of strings")
    return tuple(dict.fromkeys(keyword.value))


def _dependencies(schema: Place) -> Iterator[tuple[str, Place]]:
    for keyword in _DEPENDENCIES:
        if schema.has(keyword):
            yield from schema[keyword].entries().items()


def _conditions(schema: Place, *keywords: str) -> Conditions:
    """The subschema of the first of these keywords that the schema has."""
    return tuple(schema[keyword] for keyword in keywords if schema.has(keyword))[:1]


def _bound(schema: Place, keyword: str, exclusive_keyword: str, sign: int) -> Bound | None:
    exclusive = schema.value.get(exclusive_keyword, False)  # in draft 4, a boolean
    bound = Bound(sign * _number(schema[keyword]), exclusive is True) if schema.has(keyword) else None
    if isinstance(exclusive, bool):
        return bound
    return tighter(bound, Bound(sign * _number(schema[exclusive_keyword]), True))


def _with_number_keywords(shape: Shape, schema: Place) -> Shape:
    multiples_of = (schema["multipleOf"],) if schema.has("multipleOf") else ()
    if multiples_of and not Fraction(1, _MAX_STEP) < _number(schema["multipleOf"]) < _MAX_STEP:
        raise schema["multipleOf"].refusal(f"must be between 1/{_MAX_STEP} and {_MAX_STEP}")
    return shape._replace(
        minimum=_bound(schema, "minimum", "exclusiveMinimum", 1),
        negated_maximum=_bound(schema, "maximum", "exclusiveMaximum", -1),
        multiples_of=multiples_of,
    )


def _with_string_keywords(shape: Shape, schema: Place) -> Shape:
    patterns = []
    if schema.has("pattern"):
        patterns.append(Pattern(schema["pattern"].text(), schema["pattern"]))
    if schema.has("format"):
        name = schema["format"].text()
        # zod writes a pattern beside each format of its own, and the pattern says what that format means.
        source = format_pattern(name) if name in STANDARD_FORMATS or not patterns else None
        if source:
            patterns.append(Pattern(source, schema["format"]))
    elif schema.value.get("contentEncoding") == "base64" and not patterns:
        patterns.append(Pattern(format_pattern("base64") or "", schema["contentEncoding"]))
    return shape._replace(length=_counts(schema, "Length"), patterns=tuple(patterns))


def _with_array_keywords(shape: Shape, schema: Place, draft: int) -> Shape:
    if isinstance(schema.value.get("items"), list):  # a tuple, as it was written before 2020
        prefix: list[Conditions] = [(item,) for item in schema["items"].elements()]
        items = _conditions(schema, "additionalItems", "unevaluatedItems")
    else:
        items = _conditions(schema, "items", "unevaluatedItems")
        for_all = items if draft <= 7 else ()
        prefix = (
            [(item, *for_all) for item in schema["prefixItems"].elements()]
            if schema.has("prefixItems")
            else []
        )
    return shape._replace(
        item_count=_counts(schema, "Items"),
        prefix_items=tuple(prefix),
        items=items,
        unique_items=schema["uniqueItems"] if schema.value.get("uniqueItems") else None,
    )


def _with_object_keywords(shape: Shape, schema: Place) -> Shape:
    declared = schema["properties"].entries() if schema.has("properties") else {}
    by_pattern = schema["patternProperties"].entries() if schema.has("patternProperties") else {}
    patterns = {Pattern(source, schema["patternProperties"]): place for source, place in by_pattern.items()}
    rules = [KeyRule((place,), pattern) for pattern, place in patterns.items()]
    if schema.has("additionalProperties"):
        rules.append(KeyRule((schema["additionalProperties"],), None, frozenset(declared), tuple(patterns)))
    return shape._replace(
        key_count=_counts(schema, "Properties"),
        min_properties=schema["minProperties"] if schema.has("minProperties") else None,
        properties={name: (place,) for name, place in declared.items()},
        required=_names(schema["required"]) if schema.has("required") else (),
        key_rules=tuple(rules),
        key_names=_conditions(schema, "propertyNames"),
        evaluated=frozenset(declared),
    )


def _with_unevaluated(shape: Shape, own: Shape, unevaluated: Place) -> Shape:
    patterns = tuple(rule.pattern for rule in own.key_rules if rule.pattern)
    rule = KeyRule((unevaluated,), None, shape.evaluated, patterns)
    return shape._replace(key_rules=(*shape.key_rules, rule))


def _without(name: str, types: frozenset[str] = _OBJECT) -> Shape:
    return Shape(types, properties={name: NEVER})


def _negations(conditions: Conditions) -> Iterator[Conditions]:
    return ((Not(condition),) for condition in conditions if isinstance(condition, Place))


def _outside(counts: Counts) -> Iterator[Counts]:
    if counts.least:
        yield Counts(0, counts.least - 1)
    if counts.most < math.inf:
        yield Counts(int(counts.most) + 1)


def _scalar_violations(own: Shape) -> Iterator[Shape]:
    if own.minimum:
        yield Shape(NUMBERS, negated_maximum=own.minimum.opposite())
    if own.negated_maximum:
        yield Shape(NUMBERS, minimum=own.negated_maximum.opposite())
    for length in _outside(own.length):
        yield Shape(_STRING, length=length)
    for pattern in own.patterns:
        if pattern.place.key == "pattern":  # a validator need not check formats
            yield Shape(_STRING, patterns=(pattern._replace(is_forbidden=True),))


def _array_violations(own: Shape, schema: Place) -> Iterator[Shape]:
    for item_count in _outside(own.item_count):
        yield Shape(_ARRAY, item_count=item_count)
    later_items = () if schema.has("unevaluatedItems") else own.items
    for index, conditions in enumerate([*own.prefix_items, later_items]):
        for negation in _negations(conditions):
            yield Shape(_ARRAY, prefix_items=(*[()] * index, negation), item_count=Counts(index + 1))


def _object_violations(own: Shape, given: Shape) -> Iterator[Shape]:
    for name in sorted(own.required, key=lambda name: name in given.properties):
        yield _without(name)
    wrong_values = dict(own.properties)
    for rule in own.key_rules:
        if not rule.pattern and not rule.skipped_patterns:
            others = (
                name for name in both(given.required, tuple(given.properties)) if name not in own.properties
            )
            wrong_values = dict.fromkeys(others, rule.conditions) | wrong_values
    for name, conditions in wrong_values.items():
        for negation in _negations(conditions):
            yield Shape(_OBJECT, properties={name: negation}, required=(name,))
    if own.key_count.least:
        yield Shape(_OBJECT, key_count=Counts(0, own.key_count.least - 1))
