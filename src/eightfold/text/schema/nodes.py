"""The graph of schemas that the writer builds, and how it becomes one JSON document."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from eightfold.text.schema.document import Place
from eightfold.text.schema.shapes import Conditions

MAX_INLINE_DEPTH = 20
MAX_COPIED_CHARACTERS = 200  # a longer schema that is used twice goes to $defs


@dataclass(eq=False)
class Node:
    """A written schema, with nodes for its subschemas. Equal schemas are the same node."""

    schema: Any
    serial: int
    children: list["Node"]
    characters: int
    target: Conditions | None = None  # for a reference


def assemble(root: Node, definitions: dict[Node, Node]) -> dict[str, Any]:
    """Turns nodes into one document. Those that are shared or deep go to $defs, so its size stays linear."""
    uses: Counter[Node] = Counter()
    pending = [root, *definitions.values()]
    while pending:
        node = pending.pop()
        uses[node] += 1
        if uses[node] == 1:
            pending += node.children

    given_names = {reference: _given_name(reference) for reference in definitions}
    taken = set(given_names.values())
    new_names = (("$defs", f"_{number}") for number in range(2 * len(uses)))
    free_names = (name for name in new_names if name not in taken)
    names: dict[Node, tuple[str, str]] = {}
    unwritten: list[Node] = []

    def refer(node: Node) -> dict[str, str]:
        if node not in names:
            names[node] = given_names.get(node) or next(free_names)
            unwritten.append(node)
        return {"$ref": "#/" + "/".join(names[node])}

    def unfold(value: Any, depth: int) -> Any:
        if isinstance(value, Node):
            is_shared = uses[value] > 1 and value.characters > MAX_COPIED_CHARACTERS
            if value.target is not None or (depth > 0 and is_shared) or depth > MAX_INLINE_DEPTH:
                return refer(value)
            return unfold(value.schema, depth + 1)
        if isinstance(value, dict):
            return {key: unfold(inner, depth) for key, inner in value.items()}
        return [unfold(inner, depth) for inner in value] if isinstance(value, list) else value

    document: dict[str, Any] = {} if root.schema is True else unfold(root, 0)
    while unwritten:
        node = unwritten.pop()
        container, name = names[node]
        document.setdefault(container, {})[name] = unfold(definitions.get(node, node), 0)
    return document


def _given_name(reference: Node) -> tuple[str, str] | None:
    """The container and the name under which the user's schema defines the target, if it does."""
    schema, *others = reference.target or (None,)
    if others or not isinstance(schema, Place) or schema.parent is None or schema.depth != 2:
        return None
    container = str(schema.parent.key)
    name = str(schema.key)
    is_usable = container in ("$defs", "definitions") and re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII)
    return (container, name) if is_usable else None
