"""Writes the numbers of a shape in the forms that llguidance gets right."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

from eightfold.text.schema.shapes import NUMBERS, Bound, Shape, exact, tighter

# llguidance reads every number as a float, and keeps the whole part of a bound in 64 bits.
_MAX_EXACT = 2**53
_MAX_BOUND = 9 * 10**18
_MAX_BOUND_DIGITS = 15  # with more, its JSON parser may round wrongly
_MAX_STEP_DIGITS = 2**32 - 1


def is_allowed(shape: Shape, value: object) -> bool:
    """For a constant."""
    number = exact(value)
    return (
        _is_parsed_exactly(value)
        and (shape.minimum is None or shape.minimum.admits(number))
        and (shape.negated_maximum is None or shape.negated_maximum.admits(-number))
        and all(number % exact(step.value) == 0 for step in shape.multiples_of)
    )


def _is_parsed_exactly(constant: object) -> bool:
    """llguidance's JSON parser rounds a number's digits to a float, and then scales that."""
    if isinstance(constant, int):
        return abs(constant) <= _MAX_EXACT
    written = Decimal(repr(constant))
    exponent = int(written.as_tuple().exponent)
    digits = float(written.scaleb(-exponent))
    power = float(f"1e{abs(exponent)}")
    return constant == (digits * power if exponent >= 0 else digits / power)


def write_numbers(shape: Shape) -> list[dict[str, Any]]:
    """One schema for each range between the forbidden values."""
    if "integer" not in shape.types:
        return []
    step = _step(shape)
    holes = [exact(value) for name, value in shape.forbidden_values if name in NUMBERS]
    starts = [None, *(Bound(hole, True) for hole in sorted(holes))]
    ends = [*(Bound(-hole, True) for hole in sorted(holes)), None]
    ranges = (
        _write_range(shape, tighter(shape.minimum, start), tighter(shape.negated_maximum, end), step)
        for start, end in zip(starts, ends, strict=True)
    )
    return [schema for schema in ranges if schema]


def _step(shape: Shape) -> Fraction | None:
    """The least common multiple of all that the number must be a multiple of."""
    steps = [exact(place.value) for place in shape.multiples_of]
    if "non-integer" not in shape.types:
        steps.append(Fraction(1))
    if not steps:
        return None
    step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    for factor in (1, 2, 4, 5, 10, 20, 25, 50, 100, step.denominator):
        if _is_read_exactly(step * factor):
            return step * factor
    raise shape.multiples_of[0].refusal("has too many digits")


def _is_read_exactly(step: Fraction) -> bool:
    """llguidance multiplies the step by ten until it is whole, which goes wrong for such as 0.07."""
    if step > _MAX_STEP_DIGITS:
        return False
    digits = float(step)
    decimals = 0
    while not digits.is_integer():
        digits *= 10
        decimals += 1
    return digits <= _MAX_STEP_DIGITS and decimals < 9 and Fraction(int(digits), 10**decimals) == step


def _write_range(
    shape: Shape, minimum: Bound | None, negated_maximum: Bound | None, step: Fraction | None
) -> dict[str, Any] | None:
    is_integer = "non-integer" not in shape.types
    low = minimum and _writable(minimum, step)
    high = negated_maximum and _writable(negated_maximum, step)
    if any(bound and bound.value > _MAX_BOUND for bound in (low, high)):
        return None
    if any(bound and bound.value >= 10**18 for bound in (low, high)):  # an open end would overflow
        widest = Bound(Fraction(-_MAX_BOUND), False)
        low = low or widest
        high = high or widest
    if low and high:
        if not low.admits(-high.value) or not high.admits(-low.value):
            return None
        low = _away_from_whole(low, -high.value)
        high = _away_from_whole(high, -low.value)
        if low.value > -high.value:
            return None
    schema: dict[str, Any] = {"type": "integer" if is_integer else "number"}
    if low:
        schema["exclusiveMinimum" if low.is_exclusive else "minimum"] = _json_number(low.value)
    if high:
        schema["exclusiveMaximum" if high.is_exclusive else "maximum"] = _json_number(-high.value)
    if step and not (is_integer and step == 1):
        schema["multipleOf"] = _json_number(step)
    return schema


def _writable(bound: Bound, step: Fraction | None) -> Bound:
    """A bound that admits no more, and that llguidance reads exactly."""
    if step:
        multiple = math.ceil(bound.value / step) * step
        bound = Bound(multiple if bound.admits(multiple) else multiple + step, False)
    if abs(bound.value) > _MAX_EXACT:
        value = max(float(-_MAX_BOUND), min(float(bound.value), 2.0 * _MAX_BOUND))
        if not (bound.admits(Fraction(value)) and bound.admits(exact(value))):
            value = math.nextafter(math.nextafter(value, math.inf), math.inf)
        return Bound(Fraction(value), False)
    if bound.value.denominator == 1:
        return bound
    whole_digits = len(str(abs(int(bound.value))).lstrip("0"))
    scale = 10 ** max(_MAX_BOUND_DIGITS - whole_digits, 0)
    rounded = Fraction(math.ceil(bound.value * scale), scale)
    return bound if rounded == bound.value else Bound(rounded, False)


def _away_from_whole(bound: Bound, other_end: Fraction) -> Bound:
    """llguidance lets 0 into a range such as 0 < x <= 0.5, whose ends have the same whole part."""
    width = other_end - bound.value
    if not bound.is_exclusive or bound.value.denominator != 1 or width >= 1:
        return bound
    gap = Fraction(1, 10**9)
    while gap > width:
        gap /= 10
    return _writable(Bound(bound.value + gap, False), None)


def _json_number(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
