"""Regular languages with intersection and complement, which look-aheads and `not` need.

Matching goes by Brzozowski's derivatives: the derivative of a language by a character holds what may follow
that character. So no pattern can make it backtrack. A language's derivatives are also the states of a DFA,
from which `flatten` makes a plain regular expression.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from eightfold.text.schema import charsets
from eightfold.text.schema.budget import Budget, UnenforceableError
from eightfold.text.schema.charsets import Charset

_MAX_STATES = 400
_MAX_DISTANCE = 64  # each character nests the expression deeper, and llguidance's parser has a limit
_MAX_SEARCHED_STATES = 100


class Kind(Enum):
    CHARACTER = auto()
    CONCAT = auto()
    REPEAT = auto()
    UNION = auto()
    INTERSECTION = auto()
    COMPLEMENT = auto()
    LOOP = auto()  # its one part refers back to it


@dataclass(eq=False, slots=True)
class Language:
    """Made only by `Languages`, so that equal expressions are the same object."""

    kind: Kind
    parts: tuple["Language", ...] = ()
    charset: Charset = ()
    text: str = ""  # a shorter spelling of `charset`
    counts: tuple[int, float] = (1, 1)  # the least and the most repeats
    nullable: bool = False  # it holds the empty string
    plain: bool = True  # an ordinary regular expression can say it part for part
    shortest: float = 0  # these two bound the lengths of its strings
    longest: float = math.inf
    size: int = 1  # about the length of its expression
    serial: int = 0


Edges = dict[Language, dict[Language | None, Language]]  # from a state to a state, or to None for the end


class Languages:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._known: dict[object, Language] = {}
        self._derivatives: dict[tuple[Language, int], Language] = {}
        self._transitions: dict[Language, dict[Language, Charset]] = {}
        self._flattened: dict[tuple[Language, bool], Language] = {}
        self.nothing = self._intern(Language(Kind.UNION, shortest=math.inf, longest=0))
        self.empty_string = self._intern(Language(Kind.CONCAT, nullable=True, longest=0))
        self.any_character = self.character(charsets.ALL)
        self.everything = self.repeat(self.any_character, 0, math.inf)

    def character(self, charset: Charset, text: str = "") -> Language:
        if not charset:
            return self.nothing
        self.budget.spend(len(charset) // 16)
        size = len(text or charset)
        return self._intern(Language(Kind.CHARACTER, (), charset, text, shortest=1, longest=1, size=size))

    def literals(self, texts: Iterable[str]) -> Language:
        return self.union(self.concat(*(self.character(charsets.of(c)) for c in text)) for text in texts)

    def concat(self, *parts: Language) -> Language:
        """The result is a list of pairs: a head, and all the rest."""
        if self.nothing in parts:
            return self.nothing
        rest = self.empty_string
        for head in reversed(parts):
            if rest is self.empty_string:
                rest = head
            elif head is not self.empty_string and not (head is rest is self.everything):
                pair = _compound(Kind.CONCAT, (head, rest))
                pair.nullable = head.nullable and rest.nullable
                pair.shortest = head.shortest + rest.shortest
                pair.longest = head.longest + rest.longest
                rest = self._intern(pair)
        return rest

    def repeat(self, part: Language, least: int, most: float) -> Language:
        if most == 0 or part is self.empty_string:
            return self.empty_string
        if part is self.nothing:
            return self.nothing if least else self.empty_string
        if least == most == 1:
            return part
        repeated = _compound(Kind.REPEAT, (part,))
        repeated.counts = (0 if part.nullable else least, most)
        repeated.nullable = part.nullable or least == 0
        repeated.shortest = part.shortest * least if least else 0
        repeated.longest = part.longest * most if part.longest else 0
        return self._intern(repeated)

    def union(self, parts: Iterable[Language]) -> Language:
        members = self._members(Kind.UNION, parts, neutral=self.nothing)
        if self.everything in members:
            return self.everything
        if len(members) <= 1:
            return members[0] if members else self.nothing
        either = _compound(Kind.UNION, members)
        either.nullable = any(part.nullable for part in members)
        either.shortest = min(part.shortest for part in members)
        either.longest = max(part.longest for part in members)
        return self._intern(either)

    def intersection(self, *parts: Language) -> Language:
        members = self._members(Kind.INTERSECTION, parts, neutral=self.everything)
        if len(members) <= 1:
            return members[0] if members else self.everything
        both = _compound(Kind.INTERSECTION, members)
        both.plain = False
        both.nullable = all(part.nullable for part in members)
        both.shortest = max(part.shortest for part in members)
        both.longest = min(part.longest for part in members)
        if both.longest == 0:
            return self.empty_string if both.nullable else self.nothing
        excluded = {part.parts[0] for part in members if part.kind is Kind.COMPLEMENT}
        if both.shortest > both.longest or not excluded.isdisjoint(members):
            return self.nothing
        return self._intern(both)

    def complement(self, part: Language) -> Language:
        if part.kind is Kind.COMPLEMENT:
            return part.parts[0]
        if part in (self.nothing, self.everything):
            return self.everything if part is self.nothing else self.nothing
        return self._intern(Language(Kind.COMPLEMENT, (part,), nullable=not part.nullable, plain=False))

    def loop(self, body: Callable[[Language], Language], rest: Language) -> Language:
        """The language L that is `body(L)` or `rest`. The body must take a character before it reaches L."""
        loop = Language(Kind.LOOP, nullable=rest.nullable, plain=False, serial=len(self._known))
        self._known[loop] = loop
        loop.parts = (self.union([body(loop), rest]),)
        return loop

    def matches(self, language: Language, text: str) -> bool:
        for character in text:
            if language in (self.nothing, self.everything):
                break
            language = self._derivative(language, ord(character))
        return language.nullable

    def is_surely_empty(self, language: Language) -> bool:
        """Looks for one string of the language, and says no if the search takes long."""
        seen = {language}
        pending = [language]
        while pending:
            state = pending.pop()
            has_string = state.nullable or (state.plain and state is not self.nothing)
            if has_string or len(seen) > _MAX_SEARCHED_STATES:
                return False
            following = [target for target in self._transitions_of(state) if target not in seen]
            seen.update(following)
            pending += sorted(following, key=lambda target: -target.shortest)
        return True

    def flatten(self, language: Language, may_narrow: bool = False) -> Language:
        """The same language as a plain one. With `may_narrow`, a large one loses its long strings."""
        if language.plain:
            return language
        if (language, may_narrow) not in self._flattened:
            edges = self._automaton(language, may_narrow)
            self._flattened[language, may_narrow] = self._eliminate_states(edges, language)
        return self._flattened[language, may_narrow]

    def write(self, plain: Language) -> str:
        """A JSON schema's pattern."""
        self.budget.spend(plain.size)
        return f"^{_write_sequence(plain)}$"

    def _intern(self, language: Language) -> Language:
        self.budget.spend(5)
        language.serial = len(self._known)
        key = (language.kind, language.parts, language.charset, language.counts)
        return self._known.setdefault(key, language)

    def _members(self, kind: Kind, parts: Iterable[Language], neutral: Language) -> tuple[Language, ...]:
        members: set[Language] = set()
        for part in parts:
            inner = part.parts if part.kind is kind else (part,)
            self.budget.spend(1 + len(inner))
            members.update(inner)
        members.discard(neutral)
        return tuple(sorted(members, key=lambda member: member.serial))

    def _derivative(self, language: Language, code: int) -> Language:
        self.budget.spend(1)
        if language.kind is Kind.CHARACTER:
            return self.empty_string if charsets.contains(language.charset, code) else self.nothing
        if (language, code) not in self._derivatives:
            self._derivatives[language, code] = self._derive(language, code)
        return self._derivatives[language, code]

    def _derive(self, language: Language, code: int) -> Language:
        if language is self.empty_string:
            return self.nothing
        parts = [self._derivative(part, code) for part in _leading_parts(language)]
        match language.kind:
            case Kind.CONCAT:
                return self.union([self.concat(parts[0], language.parts[1]), *parts[1:]])
            case Kind.REPEAT:
                least, most = language.counts
                return self.concat(parts[0], self.repeat(language.parts[0], max(least - 1, 0), most - 1))
            case Kind.INTERSECTION:
                return self.intersection(*parts)
            case Kind.COMPLEMENT:
                return self.complement(parts[0])
        return self.union(parts)

    def _transitions_of(self, state: Language) -> dict[Language, Charset]:
        if state in self._transitions:
            return self._transitions[state]
        leading = self._leading_charsets(state)
        flips = sorted({flip for charset in [charsets.ALL, *leading] for flip in charset})
        self.budget.spend(len(flips) * (1 + len(leading)) // 2)
        # Characters that are in the same sets have the same derivative.
        alike = defaultdict(list)
        for start, end in pairwise(flips):
            if charsets.contains(charsets.ALL, start):
                alike[tuple(charsets.contains(charset, start) for charset in leading)].append((start, end))
        by_target: dict[Language, list[tuple[int, int]]] = defaultdict(list)
        for spans in alike.values():
            first_code = spans[0][0]
            by_target[self._derivative(state, first_code)] += spans
        by_target.pop(self.nothing, None)
        self._transitions[state] = {target: charsets.from_spans(spans) for target, spans in by_target.items()}
        return self._transitions[state]

    def _leading_charsets(self, language: Language) -> list[Charset]:
        """The sets against which a string's first character may be tested."""
        seen = {language}
        pending = [language]
        while pending:
            parts = _leading_parts(pending.pop())
            self.budget.spend(1 + len(parts))
            pending += [part for part in parts if part not in seen]
            seen.update(parts)
        return [part.charset for part in seen if part.kind is Kind.CHARACTER]

    def _automaton(self, start: Language, may_narrow: bool) -> Edges:
        """The DFA, up to the states that are plain."""
        edges: Edges = {}
        distances = {start: 0}
        pending = deque([start])
        while pending:
            state = pending.popleft()
            edges[state] = {}
            if state.plain:
                edges[state][None] = state
                continue
            if state.nullable:
                edges[state][None] = self.empty_string
            for target, charset in self._transitions_of(state).items():
                if target not in distances:
                    if not target.plain and (
                        len(distances) > _MAX_STATES or distances[state] >= _MAX_DISTANCE
                    ):
                        if may_narrow:
                            continue
                        raise UnenforceableError("is too complex to write without look-ahead or negation")
                    distances[target] = distances[state] + 1
                    pending.append(target)
                edges[state][target] = self.character(charset)
        return edges

    def _eliminate_states(self, edges: Edges, start: Language) -> Language:
        """Removes each state but `start`, and joins the edges that went through it."""
        sources: dict[Language | None, dict[Language, None]] = defaultdict(dict)  # ordered sets
        for state, targets in edges.items():
            for target in targets:
                sources[target][state] = None

        def take_exits(state: Language) -> dict[Language | None, Language]:
            exits = edges.pop(state)
            staying = self.repeat(exits.pop(state, self.nothing), 0, math.inf)
            return {target: self.concat(staying, label) for target, label in exits.items()}

        def copying_cost(state: Language) -> int:
            entries = [edges[source][state].size for source in sources[state]]
            exits = [label.size for label in edges[state].values()]
            return sum(entries) * (len(exits) - 1) + sum(exits) * (len(entries) - 1)

        costs = {state: copying_cost(state) for state in reversed(edges) if state is not start}
        while costs:
            self.budget.spend(len(costs) // 8)
            state = min(costs, key=costs.__getitem__)
            del costs[state]
            exits = take_exits(state)
            for target in [state, *exits]:
                sources[target].pop(state, None)
            for source in sources[state]:
                entry = edges[source].pop(state)
                for target, label in exits.items():
                    direct = edges[source].get(target, self.nothing)
                    edges[source][target] = self.union([direct, self.concat(entry, label)])
                    sources[target][source] = None
            for neighbour in [*sources[state], *exits]:
                if neighbour is not None and neighbour in costs:
                    self.budget.spend(len(sources[neighbour]) + len(edges[neighbour]))
                    costs[neighbour] = copying_cost(neighbour)
        return take_exits(start).get(None, self.nothing)


def _compound(kind: Kind, parts: tuple[Language, ...]) -> Language:
    return Language(
        kind, parts, plain=all(part.plain for part in parts), size=sum(part.size for part in parts)
    )


def _leading_parts(language: Language) -> tuple[Language, ...]:
    """The parts that may take a string's first character."""
    if language.kind is Kind.CONCAT and language.parts and not language.parts[0].nullable:
        return language.parts[:1]
    return language.parts


def _write_sequence(language: Language) -> str:
    written = []
    pending = [language]
    while pending:
        part = pending.pop()
        if part.kind is Kind.CONCAT:
            pending += reversed(part.parts)
        elif part.kind is Kind.REPEAT:
            written.append(_write_atom(part.parts[0]) + _write_counts(*part.counts))
        else:
            written.append(_write_atom(part))
    return "".join(written)


def _write_atom(language: Language) -> str:
    if language.kind is Kind.CHARACTER:
        return charsets.write(language.charset, language.text)
    alternatives = language.parts if language.kind is Kind.UNION else [language]
    return f"({'|'.join(map(_write_sequence, alternatives))})"


def _write_counts(least: int, most: float) -> str:
    if most == math.inf:
        return {0: "*", 1: "+"}.get(least, f"{{{least},}}")
    if least == most:
        return f"{{{least}}}"
    return "?" if (least, most) == (0, 1) else f"{{{least},{most}}}"
