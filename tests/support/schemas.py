"""Judges the grammar of a JSON schema by the `jsonschema` library."""

import json
import random
from decimal import Decimal, localcontext

import jsonschema

from eightfold.text.schema import json_rule, normalize_schema
from tests.support.grammars import matcher_of, sample


def matcher_for(schema, **options):
    return matcher_of(json_rule(normalize_schema(schema, **options)))


def samples(matcher, count, seed=0):
    rng = random.Random(seed)
    return {text for _ in range(count) if (text := sample(matcher, rng)) is not None}


def _exact_number(digits):
    """In floats, 0.3 is no multiple of 0.1."""
    mantissa, _, exponent = digits.lower().partition("e")
    number = Decimal(f"{mantissa}e{max(-9, min(int(exponent or 0), 9))}" if len(exponent) > 3 else digits)
    return int(number) if number == number.to_integral_value() else number


def is_valid(schema, text):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    exact_schema = json.loads(json.dumps(schema), parse_float=_exact_number)
    with localcontext(prec=2000):
        return validator(exact_schema).is_valid(json.loads(text, parse_float=_exact_number))
