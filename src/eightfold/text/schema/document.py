"""Places in a schema's document, and the `$ref`s between them."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from eightfold.text.schema.budget import Budget, UnenforceableError

_MAX_DEPTH = 128  # of JSON objects and arrays
_BASE_URI = "https://schema.invalid/"  # only for joining relative URIs: nothing is ever fetched
_NAME_MAPS = ("properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions")
_SUBSCHEMAS = """
    allOf anyOf oneOf not if then else items prefixItems additionalItems unevaluatedItems contains
    additionalProperties unevaluatedProperties propertyNames
"""


class Place:
    """A value in the document. There is one `Place` for each, so places compare by identity."""

    def __init__(self, value: Any, parent: "Place | None" = None, key: str | int = "") -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.depth: int = parent.depth + 1 if parent else 0
        self._children: dict[str | int, Place] = {}

    def __getitem__(self, key: str | int) -> "Place":
        if key not in self._children:
            if self.depth >= _MAX_DEPTH:
                raise UnenforceableError(f"it is nested over {_MAX_DEPTH} levels deep")
            self._children[key] = Place(self.value[key], self, key)
        return self._children[key]

    def __str__(self) -> str:
        """A JSON pointer, such as #/properties/name."""
        if self.parent is None:
            return "#"
        return f"{self.parent}/{shorten(str(self.key)).replace('~', '~0').replace('/', '~1')}"

    def has(self, keyword: str) -> bool:
        return isinstance(self.value, dict) and keyword in self.value

    def entries(self) -> dict[str, "Place"]:
        if not isinstance(self.value, dict):
            raise self.refusal("must be an object")
        return {key: self[key] for key in self.value}

    def elements(self) -> list["Place"]:
        if not isinstance(self.value, list):
            raise self.refusal("must be a list")
        return [self[index] for index in range(len(self.value))]

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.refusal("must be a string")
        return self.value

    def refusal(self, reason: str) -> UnenforceableError:
        return UnenforceableError(f"`{shorten(str(self.key))}` at {self.parent or self} {reason}")


class Document:
    def __init__(self, schema: dict[str, Any], budget: Budget) -> None:
        self.root = Place(schema)
        self._budget = budget
        found = re.search(r"draft-0(\d)", str(schema.get("$schema")))
        self.draft = int(found[1]) if found else 2020
        self._id_keyword = "id" if self.draft <= 4 else "$id"
        self._targets: dict[Place, Place] = {}

    def target(self, schema: Place) -> Place:
        """Where a schema's `$ref` leads."""
        if schema not in self._targets:
            reference = schema["$ref"].text()
            try:
                self._targets[schema] = self._find(schema, reference)
            except (LookupError, TypeError, ValueError):
                reason = f"names {shorten(reference)}, which is not in this schema"
                raise schema["$ref"].refusal(reason) from None
        return self._targets[schema]

    def _find(self, schema: Place, reference: str) -> Place:
        resource = self._resource_of(schema)
        uri, _, fragment = reference.partition("#")
        if uri:
            resource = self._named[self._join(self._uri_of(resource), uri)]
        if fragment and not fragment.startswith("/"):
            return self._named[f"{self._uri_of(resource)}#{fragment}"]
        target = resource
        for step in unquote(fragment).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target.value, list) else key]
        return target

    def _id_of(self, place: Place) -> str:
        if self.draft <= 7 and place.has("$ref") and place.parent:  # it ignores the keywords beside a $ref
            return ""
        identifier = place.value[self._id_keyword] if place.has(self._id_keyword) else None
        return identifier if isinstance(identifier, str) else ""

    def _resource_of(self, place: Place) -> Place:
        """The nearest schema with a URI of its own, from which pointers start."""
        self._budget.spend(place.depth)
        while place.parent and self._id_of(place)[:1] in ("", "#"):
            place = place.parent
        return place

    def _uri_of(self, resource: Place) -> str:
        base = self._uri_of(self._resource_of(resource.parent)) if resource.parent else _BASE_URI
        return urldefrag(self._join(base, self._id_of(resource))).url

    def _join(self, base: str, uri: str) -> str:
        self._budget.spend(20 + (len(base) + len(uri)) // 4)
        return urljoin(base, uri)

    @cached_property
    def _named(self) -> dict[str, Place]:
        """The schemas that have an id or an anchor, by their URIs."""
        named = {self._uri_of(self.root): self.root}
        subschema_keywords = _SUBSCHEMAS.split()
        pending = [self.root]
        while pending:
            place = pending.pop()
            self._budget.spend(10)
            if isinstance(place.value, list):
                pending += place.elements()
            elif isinstance(place.value, dict):
                for keyword, inner in place.entries().items():
                    if keyword in subschema_keywords:
                        pending.append(inner)
                    elif keyword in _NAME_MAPS and isinstance(inner.value, dict):
                        pending += inner.entries().values()
                uri, _, fragment = self._id_of(place).partition("#")
                anchor = place.value.get("$anchor", fragment)
                if uri:
                    named[self._uri_of(place)] = place
                if anchor and isinstance(anchor, str):
                    named[f"{self._uri_of(self._resource_of(place))}#{anchor}"] = place
        return named


def shorten(text: str) -> str:
    """Keeps an error message to a size that can be read."""
    return text if len(text) <= 500 else f"{text[:400]} ... {text[-95:]}"
