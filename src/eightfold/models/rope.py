"""Rotary position frequencies, with the scalings that stretch them over longer contexts."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.console import notice
from eightfold.errors import EightfoldError
from eightfold.models.fields import Fields

# The entries of `layer_types`.
FULL_LAYER = "full_attention"
SLIDING_LAYER = "sliding_attention"

_SETTINGS_KEYS = ("rope_parameters", "rope_scaling")
_AT_EITHER_LEVEL = ("rope_theta", "partial_rotary_factor")  # in the config itself, or in its rope settings
_NOT_OF_A_SCALING = (*_AT_EITHER_LEVEL, "llama_4_scaling_beta")  # these stay when an override replaces one
_SLIDING_THETA = "rope_local_base_freq"
_ORIGINAL_CONTEXT = "original_max_position_embeddings"

_ABOUT_ROPE = re.compile(r"(^|_)(rope|rotary)(_|$)")
_USUAL_KEYS = (
    *_SETTINGS_KEYS,
    *_AT_EITHER_LEVEL,
    "rope_type",
    "type",
    _ORIGINAL_CONTEXT,
    "max_position_embeddings",  # a copy of the config's
)
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "beta_fast", "beta_slow", "truncate", "extrapolation_factor"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim", "apply_yarn_scaling"),
    ),
}


class Rope(NamedTuple):
    frequencies: Tensor  # float32 [size / 2], radians per position
    longest: int  # the context that the model supports with them
    gain: float = 1.0  # YaRN's attention factor, which multiplies cos and sin

    @property
    def size(self) -> int:
        """How many of a head's first values it turns: all of them, unless rope is partial."""
        return 2 * len(self.frequencies)

    def table(self, length: int) -> Tensor:
        """float32 [length, size]: each position's cosines, then its sines."""
        angles = torch.outer(torch.arange(length, dtype=torch.float32), self.frequencies)
        table = angles.repeat(1, 2)
        table[:, : angles.shape[1]].cos_()
        table[:, angles.shape[1] :].sin_()
        return table.mul_(self.gain)


def rope_settings(config: Fields) -> dict[str, Any]:
    """Hub configs say `rope_theta` and `rope_scaling`; Transformers 5 puts both in `rope_parameters`."""
    settings = {key: config.get(key) for key in _AT_EITHER_LEVEL if config.get(key) is not None}
    for key in _SETTINGS_KEYS:  # users add the second to extend a context, so it wins
        part = Fields(config.get(key, {}), key)
        settings |= {name: value for name, value in part.values.items() if value is not None}
        kind = part.get("rope_type", part.get("type"))
        if kind:
            settings["rope_type"] = kind
    return settings


def overridden_rope(config: Fields, overrides: Fields) -> dict[str, Any] | None:
    """The rope settings with the overrides applied, in whichever spelling. None if they change none."""
    replaces_scaling = any(key in overrides.values for key in _SETTINGS_KEYS)
    if not replaces_scaling and not any(key in overrides.values for key in _AT_EITHER_LEVEL):
        return None
    saved = rope_settings(config)
    given = rope_settings(overrides)
    if replaces_scaling and not (given and given.keys() <= set(_NOT_OF_A_SCALING)):
        saved = {
            key: value
            for key, value in saved.items()
            if key in (*_NOT_OF_A_SCALING, FULL_LAYER, SLIDING_LAYER)
        }
    return saved | given


def split_by_layer_type(config: Fields, defaults: Mapping[str, dict[str, Any]]) -> tuple[Fields, Fields]:
    """The config as full layers see it, and as sliding layers do: each with only its own rope settings.

    Transformers 5 keeps settings under each type's name. In the older spelling, the usual keys are for
    full layers, and `rope_local_base_freq` is the others' theta.
    """
    flat = rope_settings(config)
    settings = {}
    for layer_type, default in defaults.items():
        own = Fields({"rope_parameters": flat.pop(layer_type, default)}, config.where)
        settings[layer_type] = {"rope_theta": default["rope_theta"]} | rope_settings(own)
    settings[FULL_LAYER] |= flat
    if config.get(_SLIDING_THETA) is not None:
        settings[SLIDING_LAYER]["rope_theta"] = config.number(_SLIDING_THETA)
    # As in Transformers, an original context at the top level does not reach a layer type's settings.
    left_out = (*_SETTINGS_KEYS, *_AT_EITHER_LEVEL, _SLIDING_THETA, _ORIGINAL_CONTEXT)
    rest = {key: value for key, value in config.values.items() if key not in left_out}
    full = Fields(rest | {"rope_parameters": settings[FULL_LAYER]}, config.where)
    sliding = Fields(rest | {"rope_parameters": settings[SLIDING_LAYER]}, config.where)
    return full, sliding


def rope_fields(config: Fields) -> Fields:
    settings = rope_settings(config)
    if config.get(_ORIGINAL_CONTEXT) is not None:  # as in Transformers, the one at the top level wins
        settings[_ORIGINAL_CONTEXT] = config.get(_ORIGINAL_CONTEXT)
    return Fields(settings, "the config's rope settings")


def read_rope(config: Fields, head_size: int, family_keys: Collection[str]) -> Rope:
    """`family_keys` is the family's `rope_keys`."""
    rope = rope_fields(config)
    kind = rope.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _SCALING_KEYS:
        raise EightfoldError(
            f"Rope scaling {kind!r} is not supported. Eightfold has {', '.join(_SCALING_KEYS)}."
        )
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise EightfoldError(f"Rope settings for one type of layer ({key!r}) are not supported.")
    if unapplied := _unapplied_keys(config, rope, kind, family_keys):
        notice(f"These rope settings in the config are not applied: {', '.join(unapplied)}.")

    size = head_size if kind == "proportional" else _rotary_size(config, rope, head_size, family_keys)
    theta = rope.number("rope_theta", 10_000)
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    plain = Rope(frequencies, config.count("max_position_embeddings"))
    if kind == "linear":
        return plain._replace(frequencies=frequencies / rope.number("factor"))
    if kind == "proportional":
        return _proportional(plain, rope)
    if kind == "llama3":
        return _llama3(plain, rope)
    return _yarn(plain, rope, theta) if kind == "yarn" else plain


def softmax_gain(config: Fields) -> float:
    """The part of YaRN's gain that DeepSeek applies to whole scores, and not to their rotary part alone."""
    rope = rope_fields(config)
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    if not rope.flag("apply_yarn_scaling", True):
        return 1
    return _mscale(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def _unapplied_keys(config: Fields, rope: Fields, kind: str, family_keys: Collection[str]) -> list[str]:
    """The keys that speak of rope and that nothing reads. Another program may have given them a meaning."""
    applied = {*_USUAL_KEYS, *_SCALING_KEYS[kind], *family_keys}
    if rope.get("attention_factor") is not None:
        applied.discard("attn_factor")
    if rope.get("mscale") not in (None, 1) and not rope.get("mscale_all_dim"):
        applied.discard("mscale")  # as in Transformers, it counts only beside mscale_all_dim
    top_level = [key for key, value in config.values.items() if value and _ABOUT_ROPE.search(key)]
    return sorted({*top_level, *rope.values} - applied)


def _rotary_size(config: Fields, rope: Fields, head_size: int, family_keys: Collection[str]) -> int:
    """How many of a head's values rope turns."""
    factor = rope.number("partial_rotary_factor", 1)
    if factor != 1 and "partial_rotary_factor" not in family_keys:
        raise EightfoldError("A partial_rotary_factor other than 1 is not supported for this architecture.")
    size = int(head_size * factor)
    origin = f"partial_rotary_factor {factor}"
    if "rotary_dim" in family_keys and config.get("rotary_dim") is not None:
        rotary_dim = config.count("rotary_dim")
        if rope.get("partial_rotary_factor") is not None and rotary_dim != size:
            raise EightfoldError(f"rotary_dim is {rotary_dim}, but {origin} makes it {size}.")
        size = rotary_dim
        origin = "rotary_dim"
    if size % 2 or not 0 < size <= head_size:
        raise EightfoldError(
            f"{origin} gives rope {size} of a head's values. It needs an even number from 2 to {head_size}."
        )
    return size


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slows each frequency by `factor`, apart from the share of it that is `kept`."""
    return frequencies / factor * (1 - kept) + frequencies * kept


def _proportional(plain: Rope, rope: Fields) -> Rope:
    """It pairs up the whole head, unlike partial rope, but turns only the first of those pairs."""
    share = rope.number("partial_rotary_factor", 1)
    if share > 1:
        raise EightfoldError(f"partial_rotary_factor is {share}, but can be at most 1.")
    frequencies = plain.frequencies / rope.number("factor", 1)
    frequencies[int(share * plain.size // 2) :] = 0
    return plain._replace(frequencies=frequencies)


def _llama3(plain: Rope, rope: Fields) -> Rope:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    turns = plain.frequencies * (rope.count(_ORIGINAL_CONTEXT) / (2 * math.pi))
    kept = (turns - low) / (high - low) if high != low else (turns >= low).float()
    return plain._replace(frequencies=_blend(plain.frequencies, rope.number("factor"), kept.clamp(0, 1)))


def _yarn(plain: Rope, rope: Fields, theta: float) -> Rope:
    original = rope.count(_ORIGINAL_CONTEXT, plain.longest)
    factor = rope.number("factor", plain.longest / original)
    pairs = len(plain.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(theta)

    # The pairs between these two are blended. Faster ones are kept, and slower ones are stretched in full.
    first = pair_that_turns(rope.number("beta_fast", 32))
    last = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 0.001)
    kept = kept.clamp(0, 1) * rope.number("extrapolation_factor", 1, may_be_zero=True)

    longest = max(plain.longest, int(original * factor))
    return Rope(_blend(plain.frequencies, factor, kept), longest, _yarn_gain(rope, factor))


def _yarn_gain(rope: Fields, factor: float) -> float:
    """Transformers' `attention_factor` is the whole gain. vLLM's `attn_factor` multiplies the usual one."""
    if rope.get("attention_factor") is not None:
        return rope.number("attention_factor")
    if not rope.flag("apply_yarn_scaling", True):
        gain = 1.0
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = _mscale(factor, rope.number("mscale")) / _mscale(factor, rope.number("mscale_all_dim"))
    else:
        gain = _mscale(factor, 1)
    return gain * rope.number("attn_factor", 1)
