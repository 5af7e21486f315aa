"""From the fused q/k/v projection to attention's inputs: QK-norm, rope and the cache write."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, AttentionShape, KVCache
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.rowwise.op import rms_norm

_TRIAL_POSITIONS = 300

# What the fused projection holds. With "qk", the values are the keys as they are before their norm and rope.
# With "q", the layer reads another layer's cache, and writes nothing.
Projections = Literal["qkv", "qk", "q"]


class QKNorm(NamedTuple):
    """An RMSNorm over each head of q and of k, applied before rope."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float

    @staticmethod
    def drawn(size: int, dtype: torch.dtype, draw: Draw) -> "QKNorm":
        q_weight = draw.uniform(0.3, 1.7, size).to(dtype)
        k_weight = draw.uniform(0.3, 1.7, size).to(dtype)
        return QKNorm(q_weight, k_weight, eps=0.3)


class Rotation(NamedTuple):
    """Rope. It rotates the pairs (j, j + size / 2) of a head, or if `interleaved`, (2j, 2j + 1).

    `size` is the head's. With partial rope it is smaller, and the rest of the head stays as it is.
    """

    cos_sin: Tensor  # float32 [positions, size]: each position's cosines, then its sines
    interleaved: bool

    def apply(self, heads: Tensor, positions: Tensor) -> Tensor:
        """`heads` is [M, heads, head size]."""
        size = self.cos_sin.shape[1]
        if size < heads.shape[-1]:
            return torch.cat([self.apply(heads[..., :size], positions), heads[..., size:]], dim=-1)
        cos, sin = self.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
        axis = -1 if self.interleaved else -2
        pair_shape = (-1, 2) if self.interleaved else (2, -1)
        low, high = heads.unflatten(-1, pair_shape).unbind(axis)
        return torch.stack([low * cos - high * sin, high * cos + low * sin], dim=axis).flatten(-2)

    @staticmethod
    def drawn(size: int, interleaved: bool, draw: Draw) -> "Rotation":
        angles = draw.uniform(0, 7, _TRIAL_POSITIONS, size // 2)
        return Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), interleaved)


class Temperature(NamedTuple):
    """Llama 4's attention temperature. It scales a query by 1 + gain * ln(1 + (position + 1) // period)."""

    gain: float
    period: int

    @property
    def offset(self) -> int:
        """What is added to a position before it is divided by the period."""
        return 1


class ZeroBasedTemperature(Temperature):
    """Scales a query by 1 + gain * ln(1 + position // period).

    It is a class and not a third field, since registered kernels may unpack a `Temperature` as a pair.
    """

    @property
    def offset(self) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class RopeProblem(AttentionShape):
    qk_norm: bool
    rope: Literal["halves", "interleaved", "none"] = "halves"
    temperature: bool = False
    zero_based_temperature: bool = False
    rotary_size: int | None = None  # with partial rope, how many of a head's first values it turns
    projections: Projections = "qkv"
    value_norm: bool = False  # an RMSNorm without a weight on each head of v; it needs `qk_norm`

    def describe(self) -> str:
        features = {
            "qk-norm": self.qk_norm,
            "interleaved": self.rope == "interleaved",
            "no rope": self.rope == "none",
            f"rope on {self.rotary_size}": self.rotary_size is not None,
            "temperature": self.temperature and not self.zero_based_temperature,
            "zero-based temperature": self.zero_based_temperature,
            "v-norm": self.value_norm,
            "k as v": self.projections == "qk",
            "q only": self.projections == "q",
        }
        used_features = [name for name, used in features.items() if used]
        return ", ".join([super().describe(), *used_features])

    def private_features(self) -> list[str]:
        features = {
            "partial rope": self.rotary_size,
            "a zero-based temperature": self.zero_based_temperature,
            "a norm of the values": self.value_norm,
            "a layer without v_proj": self.projections != "qkv",
        }
        return [name for name, used in features.items() if used]

    @property
    def value_arguments(self) -> tuple[Any, ...]:
        """The op's last arguments. A registered kernel does not take them, so defaults are not passed."""
        if self.projections == "qkv" and not self.value_norm:
            return ()
        return self.projections, self.value_norm

    @property
    def projected_heads(self) -> int:
        return self.heads + (len(self.projections) - 1) * self.kv_heads

    def trial_temperature(self) -> Temperature | None:
        if not self.temperature:
            return None
        return ZeroBasedTemperature(0.7, 5) if self.zero_based_temperature else Temperature(0.7, 5)


def rope_cache(
    qkv: Tensor,
    rotation: Rotation | None,
    positions: Tensor,
    slots: Tensor,
    cache: KVCache,
    norm: QKNorm | None,
    temperature: Temperature | None = None,
    projections: Projections = "qkv",
    value_norm: bool = False,
) -> Tensor:
    """Writes k and v to the cache and returns q as [M, heads, head size].

    `qkv` is contiguous [M, (heads + 2 * KV heads) * head size]. `positions` and `slots` are int32 [M].
    Padding rows have slot -1 and write nothing. With other `projections`, `qkv` has fewer heads.
    """
    kv_heads, size = cache.keys.shape[2:]
    heads = qkv.view(len(qkv), -1, size).float()
    q_heads = heads.shape[1] - (len(projections) - 1) * kv_heads
    q = heads[:, :q_heads]
    k = heads[:, q_heads : q_heads + kv_heads]
    v = heads[:, -kv_heads:]
    if norm is not None:
        q = rms_norm(q, norm.q_weight, norm.eps)
        k = rms_norm(k, norm.k_weight, norm.eps)
        if value_norm:
            v = rms_norm(v, 1, norm.eps)
    if rotation is not None:
        q = rotation.apply(q, positions)
        k = rotation.apply(k, positions)
    if temperature is not None:
        factor = 1 + temperature.gain * ((positions + temperature.offset) // temperature.period).log1p()
        q = q * factor[:, None, None]
    if projections != "q":
        cache.write(slots, k, v)
    return q.to(qkv.dtype).contiguous()


def draw_positions(tokens: int, draw: Draw) -> Tensor:
    return draw.uniform(0, _TRIAL_POSITIONS - 1, tokens).int()


def draw_slots(problem: AttentionShape, tokens: int, draw: Draw) -> tuple[Tensor, KVCache]:
    """Random cache slots, some of them -1 for padding, and a cache full of NaN that is large enough."""
    pages = tokens // PAGE_SIZE + 2
    slots = draw.permutation(pages * PAGE_SIZE)[:tokens]
    slots[3::7] = -1
    return slots, problem.stale_cache(pages, draw)


def make_inputs(problem: RopeProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    size = problem.head_size
    rotary_size = problem.rotary_size or size
    norm = QKNorm.drawn(size, problem.dtype, draw)
    return (
        draw.activations(tokens, problem.projected_heads * size, problem.dtype),
        None if problem.rope == "none" else Rotation.drawn(rotary_size, problem.rope == "interleaved", draw),
        draw_positions(tokens, draw),
        *draw_slots(problem, tokens, draw),
        norm if problem.qk_norm else None,
        problem.trial_temperature(),
        *problem.value_arguments,
    )


ROPE_CACHE = Op(
    name="rope_cache",
    reference=rope_cache,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.attention.rope.triton")),),
    reference_capturable=False,
)
