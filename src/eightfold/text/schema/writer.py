"""Writes shapes as a schema of the few keywords that llguidance enforces exactly.

Take the shape "an integer or null, but not an integer from 1 to 9". It is cut into a *piece* for each type.
A piece must then avoid each schema that the shape excludes, and may have several *ways* to: the integer may
be below 1, or above 9. Each way is written as one branch of an `anyOf`.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, islice, permutations
from typing import Any

from eightfold.text.schema import numbers
from eightfold.text.schema.budget import Budget, UnenforceableError
from eightfold.text.schema.document import Document, Place
from eightfold.text.schema.languages import Language
from eightfold.text.schema.nodes import MAX_COPIED_CHARACTERS, MAX_INLINE_DEPTH, Node, assemble
from eightfold.text.schema.reader import KEYWORDS, MAX_CHAIN, Reader, endless_chain
from eightfold.text.schema.shapes import NUMBERS, Conditions, Not, Shape, both
from eightfold.text.schema.strings import ANY_KEY, Strings

_TYPE_GROUPS = [frozenset({name}) for name in ("object", "array", "string", "boolean", "null")] + [NUMBERS]
_FINITE_TYPES: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}
_MAX_WAYS = 16  # in which one shape avoids the schemas that it must not match
_MAX_KEY_SETS = 64  # among which minProperties or maxProperties lets the model choose
_MAX_UNIQUE_ARRAYS = 330  # all orders of five items, or all subsets of eight
_MAX_RIVAL_PATTERN = 250  # characters, for one of several patterns for an object's keys


class Writer:
    def __init__(self, document: Document, budget: Budget, closed_objects: bool) -> None:
        self._document = document
        self._budget = budget
        self._closed_objects = closed_objects
        self._reader = Reader(document, budget)
        self._strings = Strings(budget)
        self._interned: dict[str, Node] = {}
        self._anything = self._intern(True)
        self._nothing = self._intern(False)
        self._nodes: dict[Conditions, Node | None] = {}  # None while it is being written
        self._references: dict[Conditions, Node] = {}
        self._known_empty: set[Conditions] = set()
        self._depth = 0
        self.place = document.root  # where the work has come to

    def write(self) -> dict[str, Any]:
        """A reference is assumed to admit a value. If one turns out not to, the work starts again."""
        while True:
            root = self._definition((self._document.root,))
            definitions = self._definitions_used_by(root)
            empty = {
                reference.target or () for reference, node in definitions.items() if node is self._nothing
            }
            if not empty:
                break
            self._known_empty |= empty
            self._nodes.clear()
        if root is self._nothing:
            raise self._why_empty((self._document.root,))
        return assemble(root, definitions)

    def _definitions_used_by(self, root: Node) -> dict[Node, Node]:
        definitions = {}
        seen = {root}
        pending = [root]
        while pending:
            node = pending.pop()
            used = node.children
            if node.target is not None:
                definitions[node] = self._definition(node.target)
                used = [definitions[node]]
            self._budget.spend(1 + len(used))
            pending += [child for child in dict.fromkeys(used) if child not in seen]
            seen.update(used)
        return definitions

    def _node(self, conditions: Conditions) -> Node:
        """Refers to the schema if it is a `$ref`, contains itself, or lies deep. Otherwise writes it out."""
        self._budget.spend(2 + len(conditions))
        if not conditions:
            return self._anything
        if schema := _only_keyword(conditions, "$ref"):
            return self._reference((self._document.target(schema),))
        if conditions not in self._nodes and self._depth < MAX_INLINE_DEPTH:
            return self._definition(conditions)
        return self._nodes.get(conditions) or self._reference(conditions)

    def _definition(self, conditions: Conditions) -> Node:
        if node := self._nodes.get(conditions):
            return node
        self._nodes[conditions] = None
        self._depth += 1
        self.place = _first_place(conditions) or self.place
        if schema := _only_keyword(conditions, "anyOf"):  # this keeps the members' references
            options = [self._node((member,)) for member in schema["anyOf"].elements()]
        else:
            options = [node for shape in self._reader.shapes(conditions) for node in self._write_shape(shape)]
        self._depth -= 1
        node = self._nodes[conditions] = self._any_of(options)
        return node

    def _reference(self, conditions: Conditions) -> Node:
        if conditions in self._known_empty:
            return self._nothing
        if conditions not in self._references:
            self._references[conditions] = self._intern({"$ref": len(self._references)})
            self._references[conditions].target = conditions
        return self._references[conditions]

    def _intern(self, schema: Any) -> Node:
        children = []

        def name_child(child: Node) -> dict[str, int]:
            children.append(child)
            return {"node": child.serial}

        key = json.dumps(schema, default=name_child)
        self._budget.spend(8 + len(children) + len(key) // 16)
        characters = min(len(key) + sum(child.characters for child in children), MAX_COPIED_CHARACTERS + 1)
        return self._interned.setdefault(key, Node(schema, len(self._interned), children, characters))

    def _any_of(self, options: Iterable[Node]) -> Node:
        distinct = [node for node in dict.fromkeys(options) if node is not self._nothing]
        if self._anything in distinct:
            return self._anything
        if len(distinct) <= 1:
            return distinct[0] if distinct else self._nothing
        return self._intern({"anyOf": distinct})

    def _write_shape(self, shape: Shape) -> list[Node]:
        if shape == Shape():
            return [self._anything]
        return [node for piece in self._pieces(shape) for node in self._write_piece(piece)]

    def _pieces(self, shape: Shape) -> Iterator[Shape]:
        """Splits a shape into pieces that have one type, and no schemas left to exclude."""
        for group in _TYPE_GROUPS:
            if shape.types & group:
                yield from self._exclude_all(shape._replace(types=shape.types & group), chain=0)

    def _exclude_all(self, shape: Shape, chain: int) -> list[Shape]:
        pieces = [shape._replace(excluded=())]
        for schema in shape.excluded:
            if chain > MAX_CHAIN:
                raise endless_chain(schema)
            ways = (way for piece in pieces for way in self._exclude(piece, schema, chain))
            pieces = list(islice(ways, _MAX_WAYS))
            if not pieces:
                break
        return pieces

    def _exclude(self, piece: Shape, schema: Place, chain: int) -> list[Shape]:
        """Narrows a piece to values that violate `schema`, and changes it as little as possible."""
        before = None
        ways = []
        for violation in self._reader.violations(schema, piece):
            narrowed = self._reader.intersect(piece, violation._replace(evaluated=frozenset()))
            if narrowed is None:
                continue
            if narrowed == piece:
                return [piece]
            before = before or _outline(self._write_piece(piece))
            for way in self._exclude_all(narrowed, chain + 1):
                after = _outline(self._write_piece(way))
                if after == before:
                    return [way]
                if after:
                    ways.append(way)
        # If it can be helped, the model is not made to write a key that only the other schema declares.
        own_keys = {*piece.properties, *piece.required}
        return [way for way in ways if own_keys.issuperset(way.required)] or ways

    def _write_piece(self, piece: Shape) -> list[Node]:
        self._budget.spend(piece.size)
        constants = self._constants(piece)
        if constants is not None:
            schemas = _write_constants(piece, constants)
        elif "object" in piece.types:
            schemas = self._write_objects(piece)
        elif "array" in piece.types:
            schemas = self._write_arrays(piece)
        elif "string" in piece.types:
            schemas = self._strings.write(piece)
        else:
            self._budget.spend(60 * (1 + len(piece.forbidden_values) + len(piece.multiples_of)))
            schemas = numbers.write_numbers(piece)
        return [self._intern(schema) for schema in schemas]

    def _constants(self, piece: Shape) -> list[Any] | None:
        """The piece's values, if it lists them."""
        values = piece.values
        if values is None:
            if not piece.types <= _FINITE_TYPES.keys():
                return None
            values = tuple((name, value) for name in piece.types for value in _FINITE_TYPES[name])
        forbidden = set(piece.forbidden_values)
        constants = [
            value for name, value in values if name in piece.types and (name, value) not in forbidden
        ]
        self._budget.spend(len(values))
        if "string" in piece.types:
            return [value for value in constants if self._strings.is_allowed(piece, str(value))]
        if piece.types & NUMBERS:
            self._budget.spend(8 * len(constants) * (1 + len(piece.multiples_of)))
            return [value for value in constants if numbers.is_allowed(piece, value)]
        return constants

    def _write_arrays(self, piece: Shape) -> list[dict[str, Any]]:
        least, most = piece.item_count
        prefix: list[Node] = []
        for conditions in piece.prefix_items:
            if len(prefix) < most and self._node(conditions) is self._nothing:
                most = len(prefix)
            if len(prefix) < most:
                prefix.append(self._node(conditions))
        items = self._node(piece.items) if len(prefix) < most else self._nothing
        if items is self._nothing:
            most = len(prefix)
        if least > most:
            return []
        if piece.unique_items and most > 1:
            return self._write_unique_arrays(piece, piece.unique_items)
        schema: dict[str, Any] = {"type": "array"}
        if prefix:
            schema["prefixItems"] = prefix
        if items is not self._anything:
            schema["items"] = items
        if least:
            schema["minItems"] = least
        if most < math.inf:
            schema["maxItems"] = most
        return [schema]

    def _write_unique_arrays(self, piece: Shape, keyword: Place) -> list[dict[str, Any]]:
        """A grammar cannot compare items, but it can list every array over a few constants."""
        refusal = keyword.refusal("needs items to be compared, which no grammar can do")
        if piece.prefix_items:
            raise refusal
        choices: dict[object, object] = {}
        for shape in self._reader.shapes(piece.items):
            for item in self._pieces(shape):
                constants = self._constants(item)
                if constants is None:
                    raise refusal
                choices |= {(item.types <= NUMBERS, value): value for value in constants}
        sizes = range(piece.item_count.least, int(min(piece.item_count.most, len(choices))) + 1)
        for arrange in (permutations, combinations):
            all_arrays = (list(array) for size in sizes for array in arrange(choices.values(), size))
            arrays = list(islice(all_arrays, _MAX_UNIQUE_ARRAYS + 1))
            self._budget.spend(sum(map(len, arrays)))
            if len(arrays) <= _MAX_UNIQUE_ARRAYS:
                return [{"type": "array", "enum": arrays}] if arrays else []
        raise refusal

    def _write_objects(self, piece: Shape) -> list[dict[str, Any]]:
        listed_names, name_shapes = self._key_names(piece)
        properties = {}
        for name in dict.fromkeys([*piece.properties, *piece.required, *listed_names]):
            self._budget.spend(len(name_shapes))
            is_allowed = name in listed_names or any(self._allows_name(shape, name) for shape in name_shapes)
            properties[name] = self._node(self._conditions_for(piece, name)) if is_allowed else self._nothing
        if any(properties[name] is self._nothing for name in piece.required):
            return []
        others = self._other_keys(piece, name_shapes, properties)
        required = set(piece.required)
        possible = (name for name, node in properties.items() if node is not self._nothing)
        optional = [name for name in possible if name not in required]
        least, most = (count - len(required) for count in piece.key_count)
        if most < max(least, 0):
            return []

        # llguidance counts keys only in an object with no optional properties.
        if least <= 0 and most == math.inf:
            return [self._object(properties, piece.required, others)]
        if not others or (optional and least <= len(optional)):
            return list(self._counted_objects(properties, piece.required, optional, least, most, others))
        if least - len(optional) > 1 and piece.min_properties:
            raise piece.min_properties.refusal(
                "needs undeclared keys to be compared, which no grammar can do"
            )
        schema = self._object(properties, both(piece.required, tuple(optional)), others)
        schema["minProperties"] = piece.key_count.least
        if most < math.inf:
            schema["maxProperties"] = piece.key_count.most
        return [schema]

    def _counted_objects(
        self,
        properties: dict[str, Node],
        required: tuple[str, ...],
        optional: list[str],
        least: float,
        most: float,
        others: dict[str, Node],
    ) -> Iterator[dict[str, Any]]:
        """Objects that have from `least` to `most` of the optional properties."""
        if least > len(optional):
            return
        others = others if most == math.inf else {}
        choices = (
            (set(optional).difference(allowed), needed)
            for allowed in combinations(optional, int(min(most, len(optional))))
            for needed in combinations(allowed, int(max(least, 0)))
        )
        for left_out, needed in islice(choices, _MAX_KEY_SETS):
            kept = {name: node for name, node in properties.items() if name not in left_out}
            yield self._object(kept, required + needed, others)

    def _object(
        self, properties: dict[str, Node], required: tuple[str, ...], others: dict[str, Node]
    ) -> dict[str, Any]:
        self._budget.spend(len(properties))
        if not others:
            properties = {name: node for name, node in properties.items() if node is not self._nothing}
        schema: dict[str, Any] = {"type": "object", "properties": properties}
        if required:
            schema["required"] = list(required)
        if not properties and list(others) == [ANY_KEY]:
            return schema | {"additionalProperties": others[ANY_KEY]}
        # Under additionalProperties, llguidance would take "\u0061" for another key than "a".
        if others:
            schema["patternProperties"] = others
        schema["additionalProperties"] = False
        return schema

    def _conditions_for(self, piece: Shape, name: str) -> Conditions:
        return both(piece.properties.get(name, ()), self._strings.conditions_for_key(piece.key_rules, name))

    def _key_names(self, piece: Shape) -> tuple[dict[str, None], list[Shape]]:
        """What `propertyNames` allows: the names that it lists, and the shapes of any others."""
        listed: dict[str, None] = {}
        shapes = []
        for shape in self._reader.shapes(piece.key_names):
            if "string" in shape.types:
                for name_shape in self._pieces(shape._replace(types=frozenset({"string"}))):
                    constants = self._constants(name_shape)
                    if constants is None:
                        shapes.append(name_shape)
                    else:
                        listed |= dict.fromkeys(constants)
        return listed, shapes

    def _allows_name(self, shape: Shape, name: str) -> bool:
        self._budget.spend(len(shape.forbidden_values) // 8)
        return ("string", name) not in shape.forbidden_values and self._strings.is_allowed(shape, name)

    def _other_keys(
        self, piece: Shape, name_shapes: list[Shape], declared: dict[str, Node]
    ) -> dict[str, Node]:
        """Disjoint patterns for the keys that are not declared, each with the schema of its values."""
        if any(re.search("[\0-\x1f\x7f]", name) for name in declared):
            return {}  # such a name has two spellings in JSON, and the second could come again as another key
        groups = self._strings.key_groups(piece.key_rules, name_shapes)
        if self._closed_objects and (piece.evaluated or piece.key_rules):
            groups = [(keys, conditions) for keys, conditions in groups if conditions]
        by_node: dict[Node, list[Language]] = defaultdict(list)
        for keys, conditions in groups:
            by_node[self._node(conditions)].append(keys)
        by_node.pop(self._nothing, None)
        others = self._key_patterns(by_node, declared)
        # llguidance makes sure that the patterns are disjoint, and gives up on long ones.
        if len(others) > 1 and max(map(len, others)) > _MAX_RIVAL_PATTERN:
            in_ascii = {node: [*map(self._strings.in_ascii, keys)] for node, keys in by_node.items()}
            patterns = self._key_patterns(in_ascii, declared).items()
            others = {
                pattern: node
                for index, (pattern, node) in enumerate(patterns)
                if index == 0 or len(pattern) <= _MAX_RIVAL_PATTERN
            }
        return others

    def _key_patterns(self, groups: dict[Node, list[Language]], declared: dict[str, Node]) -> dict[str, Node]:
        """A pattern's schema would also apply to a declared key that matches, so those are taken out."""
        patterns = {}
        for node, keys in groups.items():
            if pattern := self._strings.write_keys(keys, declared, may_match_declared=node is self._anything):
                patterns[pattern] = node
        return patterns

    def _why_empty(self, conditions: Conditions) -> UnenforceableError:
        """Follows required properties and references down to the schema that admits no value."""
        seen = set()
        while conditions not in seen:
            seen.add(conditions)
            if schema := _only_keyword(conditions, "$ref"):
                conditions = (self._document.target(schema),)
                continue
            for shape in self._reader.shapes(conditions)[:1]:
                inner = [self._conditions_for(shape, name) for name in shape.required]
                inner += [shape.item(0)] if shape.item_count.least else []
                conditions = next((each for each in inner if self._node(each) is self._nothing), conditions)
        places = [condition for condition in conditions if isinstance(condition, Place) and condition.parent]
        demands = [_demands(place) for place in places or [self._document.root]]
        return UnenforceableError(f"no value could be found that satisfies {' and '.join(demands[:3])}")


def _first_place(conditions: Conditions) -> Place | None:
    first = conditions[0].schema if isinstance(conditions[0], Not) else conditions[0]
    return first if isinstance(first, Place) and first.parent else None


def _demands(schema: Place) -> str:
    if schema.value is False:
        return f"`false` at {schema}"
    keywords = [] if schema.value is True else [f"`{key}`" for key in schema.value if key in KEYWORDS]
    listed = ", ".join(keywords) or "`true`"
    return f"{listed} at {schema}"


def _only_keyword(conditions: Conditions, keyword: str) -> Place | None:
    """The schema, if there is one alone and it constrains its value by no other keyword."""
    schema = conditions[0]
    if len(conditions) > 1 or not isinstance(schema, Place) or not schema.has(keyword):
        return None
    return schema if sum(map(schema.has, KEYWORDS)) == 1 else None


def _write_constants(piece: Shape, constants: list[Any]) -> list[dict[str, Any]]:
    if not constants:
        return []
    name = "number" if "non-integer" in piece.types else min(piece.types)
    return [{"type": name} if constants == _FINITE_TYPES.get(name) else {"type": name, "enum": constants}]


def _outline(nodes: list[Node]) -> list[object]:
    """What a model would notice of these schemas: not which undeclared keys an object may have."""
    outline: list[object] = []
    for node in nodes:
        if node.schema["type"] == "object":
            allowed = {name: child for name, child in node.schema["properties"].items() if child.schema}
            outline.append((allowed, set(node.schema.get("required", ())), node.schema.get("maxProperties")))
        else:
            outline.append(node)
    return outline
