"""Rotary position frequencies, with the scalings that stretch them over longer contexts."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.errors import EightfoldError
from eightfold.models.fields import Fields


class Rope(NamedTuple):
    frequencies: Tensor  # float32 [head size / 2], radians per position
    longest: int  # the context that the model supports with them
    gain: float = 1.0  # YaRN's attention factor, which multiplies cos and sin

    def table(self, length: int) -> Tensor:
        """float32 [length, head size]: each position's cosines, then its sines."""
        angles = torch.outer(torch.arange(length, dtype=torch.float32), self.frequencies)
        table = angles.repeat(1, 2)
        table[:, : angles.shape[1]].cos_()
        table[:, angles.shape[1] :].sin_()
        return table.mul_(self.gain)


def rope_settings(config: Fields) -> dict[str, Any]:
    """Hub configs say `rope_theta` and `rope_scaling`; Transformers 5 puts both in `rope_parameters`."""
    settings = {} if config.get("rope_theta") is None else {"rope_theta": config.get("rope_theta")}
    for key in ("rope_parameters", "rope_scaling"):  # users add the second to extend a context, so it wins
        part = Fields(config.get(key, {}), key)
        settings |= part.values
        kind = part.get("rope_type", part.get("type"))
        if kind:
            settings["rope_type"] = kind
    return settings


def read_rope(config: Fields, head_size: int) -> Rope:
    rope = Fields(rope_settings(config), "the config's rope settings")
    kind = rope.get("rope_type", "default")
    if rope.number("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise EightfoldError("A partial_rotary_factor other than 1 is not supported.")

    theta = rope.number("rope_theta", 10_000)
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    plain = Rope(frequencies, config.count("max_position_embeddings"))
    match kind:
        case "default":
            return plain
        case "llama3":
            return _llama3(plain, rope)
        case "yarn":
            return _yarn(plain, rope, theta)
    raise EightfoldError(f"Rope scaling {kind!r} is not supported. Eightfold has default, llama3 and yarn.")


def softmax_gain(config: Fields) -> float:
    """The part of YaRN's gain that DeepSeek applies to whole scores, and not to their rotary part alone."""
    rope = Fields(rope_settings(config), "the config's rope settings")
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return _mscale(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slows each frequency by `factor`, apart from the share of it that is `kept`."""
    kept = kept.clamp(0, 1)
    return frequencies / factor * (1 - kept) + frequencies * kept


def _llama3(plain: Rope, rope: Fields) -> Rope:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    turns = plain.frequencies * (rope.count("original_max_position_embeddings") / (2 * math.pi))
    kept = (turns - low) / (high - low) if high != low else (turns >= low).float()
    return plain._replace(frequencies=_blend(plain.frequencies, rope.number("factor"), kept))


def _yarn(plain: Rope, rope: Fields, theta: float) -> Rope:
    original = rope.count("original_max_position_embeddings", plain.longest)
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

    gain = _mscale(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = _mscale(factor, rope.number("mscale")) / _mscale(factor, rope.number("mscale_all_dim"))
    longest = max(plain.longest, int(original * factor))
    return Rope(_blend(plain.frequencies, factor, kept), longest, rope.number("attention_factor", gain))
