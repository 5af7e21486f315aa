"""The schema that pydantic writes for one field of each type, in both modes."""

import collections
import datetime
import enum
import ipaddress
import json
import re
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Field

from eightfold.errors import RequestError
from tests.support.grammars import accepts
from tests.support.schemas import is_valid, matcher_for, samples


class Colour(enum.Enum):
    red = "red"
    green = "green"


class Level(enum.IntEnum):
    low = 1


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=2)


class Point(NamedTuple):
    x: int
    y: float = 0


def tag_of(value):
    return "number" if isinstance(value, int) else "text"


TAGGED_BY_FUNCTION = Annotated[
    Annotated[int, pydantic.Tag("number")] | Annotated[str, pydantic.Tag("text")],
    pydantic.Discriminator(tag_of),
]
UUID4 = "0a1b2c3d-0000-4000-8000-000000000000"

# Each has a usual value, which must be accepted. Pydantic must take all that the grammar writes.
FULLY_DESCRIBED = [
    (bool | None, None),
    (Any, {"a": [1]}),
    (pydantic.JsonValue, [1, "a"]),
    (pydantic.NegativeInt, -3),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 1_700_000_000_000_000_000),
    (Annotated[int, Field(gt=0, lt=100, multiple_of=7)], 98),
    (Annotated[float, Field(gt=0, le=0.5)], 0.001),
    (Annotated[float, Field(ge=-1, le=1, multiple_of=0.25)], -0.75),
    (Annotated[str, Field(min_length=2, max_length=9, pattern=r"(?i)^[a-zé]+\dx$")], "é1X"),
    (Literal[1, "a", None, True], "a"),
    (Colour, "red"),
    (bytes, "abc"),
    (pydantic.Base64Bytes, "aGk="),
    (pydantic.Base64UrlBytes, "_-8="),
    (pydantic.SecretStr, "abc"),
    (Path, "/a/b.txt"),
    (re.Pattern, r"^(a|b)+[a-z0-9]{2,10}\.$"),
    (zoneinfo.ZoneInfo, "UTC"),
    (datetime.date, "2024-02-29"),
    (datetime.time, "23:59:59.5+01:00"),
    (datetime.datetime, "2025-12-31T08:00:00Z"),
    (datetime.timedelta, "P3DT4H5M"),
    (uuid.UUID, UUID4),
    (pydantic.UUID4, UUID4),
    (ipaddress.IPv4Address, "10.0.0.1"),
    (ipaddress.IPv6Address, "2001:db8::1"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    (ipaddress.IPv4Network, "172.16.0.0/12"),
    (ipaddress.IPv6Network, "2001:db8::/32"),
    (pydantic.AnyUrl, "https://user@example.com:8080/a%20b?c=d#e"),
    (pydantic.EmailStr, "first.last+tag@mail.example.com"),
    (pydantic.NameEmail, "Ann Lee <ann@example.com>"),
    (Annotated[list[int], Field(min_length=1, max_length=3)], [1, 1]),
    (collections.deque[int], [1]),
    (tuple[()], []),
    (tuple[int, str], [1, "a"]),
    (tuple[int, ...], [1, 2]),
    (Point, [1]),
    (set[Colour], ["green", "red"]),
    (frozenset[bool], [True, False]),
    (Annotated[set[int], Field(max_length=1)], [4]),
    (collections.Counter[str], {"a": 1}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}),
    (dict[Colour, int], {"green": 1}),
    (dict[Literal["a"], int], {"a": 1}),
    (Annotated[dict[Colour, int], Field(min_length=2)], {"red": 1, "green": 2}),
    (dict[Level, int], {}),
    (dict[uuid.UUID, int], {UUID4: 1}),
    (dict[datetime.date, int], {"2020-01-01": 1}),
    (dict[Annotated[str, Field(max_length=3)], int], {"abc": 1}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy", "friend": {"kind": "cat"}}),
    (TAGGED_BY_FUNCTION, "a"),
    (Tree, {"children": [{"children": []}]}),
]
# These check more than their schemas say, so only the schema judges them.
PARTLY_DESCRIBED = [
    (Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)], "12.50"),
    (Fraction, "1/3"),
    (complex, "1+2j"),
    (dict[int, str], {"1": "a"}),
    (dict[Annotated[str, Field(pattern="^a", max_length=4)], int], {"abc": 1}),
    (pydantic.HttpUrl, "https://example.com"),
    (pydantic.FileUrl, "file:///a/b"),
    (pydantic.PostgresDsn, "postgres://user:word@one:5432,two/base"),
    (pydantic.FilePath, "a"),
]


def model_of(annotation):
    return pydantic.create_model("Model", value=(annotation, ...))


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_a_type_takes_its_usual_value_and_no_invalid_one(mode):
    for index, (annotation, usual) in enumerate(FULLY_DESCRIBED + PARTLY_DESCRIBED):
        model = model_of(annotation)
        schema = model.model_json_schema(mode=mode)
        matcher = matcher_for(schema, closed_objects=True)
        assert accepts(matcher, json.dumps({"value": usual}, ensure_ascii=False)), annotation
        for text in samples(matcher, 5, seed=index):
            assert is_valid(schema, text), (annotation, text)
            if index < len(FULLY_DESCRIBED) and len(text) < 70:  # an address's parts have limits of length
                model.model_validate_json(text)


def test_every_type_that_pydantic_exports_is_served():
    served = set()
    for module, name in [
        (each, name) for each in (pydantic.types, pydantic.networks) for name in each.__all__
    ]:
        if name[0].isupper():
            try:
                model = model_of(getattr(module, name))
                schemas = [model.model_json_schema(mode=mode) for mode in ("validation", "serialization")]
            except (pydantic.PydanticUserError, TypeError):  # it is no type
                continue
            assert all(any(matcher_for(schema).compute_bitmask()) for schema in schemas), name
            served.add(name)
    assert len(served) > 60


@pytest.mark.parametrize(
    ("annotation", "keyword"),
    [
        (set[int], "uniqueItems"),
        (frozenset[str], "uniqueItems"),
        (Annotated[dict[str, int], Field(min_length=2)], "minProperties"),
    ],
)
def test_what_needs_a_comparison_is_refused(annotation, keyword):
    with pytest.raises(RequestError, match=f"`{keyword}` at #/properties/value needs"):
        matcher_for(model_of(annotation).model_json_schema())
