"""Grouped-query attention (GQA) over the paged KV cache."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import AttentionModules, WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.attention.kv_cache import AttentionShape
from eightfold.kernels.attention.op import ATTENTION, AttentionProblem
from eightfold.kernels.attention.qk_norm.op import QK_MEAN_SQUARES, QK_NORM, QKNormProblem
from eightfold.kernels.attention.rope.op import (
    ROPE_CACHE,
    Projections,
    QKNorm,
    RopeProblem,
    Rotation,
    Temperature,
    ZeroBasedTemperature,
)
from eightfold.kernels.gates.op import SIGMOID_MUL, GateProblem
from eightfold.layers.cache_kind import FULL, CacheKind
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.step import CacheSpec, Phase, Step, StepKind
from eightfold.parallel import Group


class AttentionConfig(NamedTuple):
    qkv_bias: bool = False
    out_bias: bool = False
    # An RMSNorm of q and of k: over each head, with or without a weight, or over all heads together.
    qk_norm: Literal["learned", "weightless", "across heads"] | None = None
    zero_centered_qk_norm: bool = False  # a learned one multiplies by 1 + weight
    rope: Literal["halves", "interleaved", "none"] = "halves"
    temperature: Temperature | None = None
    chunk: int | None = None  # a query sees only the keys in its own chunk of this many positions
    window: int | None = None  # or only this many keys, its own included
    keeps_all_tokens: bool = False  # its cache keeps even those that have left the window or the chunk
    sliding_rope: bool = False  # it takes the rope of sliding layers, in a model that has two
    scale: float | None = None  # of the scores; by default 1 / sqrt(head size)
    value_norm: bool = False  # an RMSNorm without a weight on each head of v, beside a learned `qk_norm`
    keys_as_values: bool = False  # it has no v_proj, and k_proj's result serves as both
    cache_owner: int | None = None  # it has neither k_proj nor v_proj, and reads this earlier layer's cache
    output_gate: bool = False  # each head of q_proj is followed by gates, whose sigmoid multiplies its output
    sinks: bool = False  # each head's softmax has one more logit, which is learned and has no value
    # Where these differ from layer to layer.
    kv_heads: int | None = None
    head_size: int | None = None

    @property
    def projections(self) -> Projections:
        if self.cache_owner is not None:
            return "q"
        return "qk" if self.keys_as_values else "qkv"

    @property
    def cache_kind(self) -> CacheKind:
        if self.keeps_all_tokens:
            return FULL
        if self.window:
            return CacheKind("window", self.window)
        return CacheKind("chunk", self.chunk) if self.chunk else FULL


class AttentionNames(NamedTuple):
    """Its modules' names in a checkpoint."""

    q: str
    k: str
    v: str
    o: str
    q_norm: str
    k_norm: str
    sinks: str = "sinks"  # a tensor, and not a module


def local_kv_heads(shape: AttentionShape, group: Group) -> range:
    """This rank's KV heads. With more ranks than KV heads, neighbouring ranks hold copies of one."""
    first = group.share(shape.kv_heads).start
    return range(first, first + max(shape.kv_heads // group.size, 1))


def local_shape(shape: AttentionShape, group: Group) -> AttentionShape:
    """The whole model's `shape`, with only this rank's heads."""
    return replace(shape, heads=shape.heads // group.size, kv_heads=len(local_kv_heads(shape, group)))


def declare_cache_scales(
    source: WeightSource, modules: AttentionModules, shape: AttentionShape
) -> Tensor | None:
    """An FP8 cache's scales for this rank's KV heads, if the cache is FP8 and the checkpoint has them."""
    read_scales = source.cache_scales(modules, shape.kv_heads)
    scales = read_scales() if shape.fp8_cache else None
    return None if scales is None else scales[:, local_kv_heads(shape, source.group)]


def _queries_and_gates(q: Shard, head_size: int) -> tuple[list[Shard], list[Shard]]:
    """Of a q_proj in which the two take turns, a head at a time. `q` is its shard as if ungated."""
    starts = range(2 * q.rows.start, 2 * q.rows.stop, head_size)
    heads = [Shard.of(2 * q.n, q.k, rows=range(start, start + head_size)) for start in starts]
    return heads[::2], heads[1::2]


class QKNormAcrossHeads:
    """Norms q and k within "qkv". `q` and `kv` are this rank's shards of their projections."""

    def __init__(
        self, source: WeightSource, name: str, names: AttentionNames, q: Shard, kv: Shard, eps: float
    ) -> None:
        self._group = source.group
        self._eps = eps
        self._problem = QKNormProblem(dtype=source.dtype, q_width=len(q.rows), kv_width=len(kv.rows))
        self._read_weights = [
            source.norm(f"{name}.{norm}", shard.n, rows=shard.rows)
            for norm, shard in ((names.q_norm, q), (names.k_norm, kv))
        ]

    def load(self) -> None:
        self._weight = torch.cat([read() for read in self._read_weights])

    def nodes(self) -> list[Node]:
        problem = self._problem
        all_reduce = Call(lambda own: self._group.all_reduce(own), ("mean squares",), ("mean squares",))
        return [
            Stage(QK_MEAN_SQUARES, problem, ("qkv",), ("mean squares",), lambda qkv: (qkv, problem.kv_width)),
            *([all_reduce] if self._group.communicates else []),
            Stage(QK_NORM, problem, ("qkv", "mean squares"), ("qkv",), self._norm_arguments),
        ]

    def _norm_arguments(self, qkv: Tensor, mean_squares: Tensor) -> tuple[Any, ...]:
        return qkv, mean_squares, self._group.size, self._weight, self._eps


class Attention:
    """Each rank has some of the heads.

    `shape` is the whole model's, and `layer` picks the KV cache.
    Rope turns the first `rotary_size` values of a head. The input is `hidden` wide, or else `input_width`.
    """

    def __init__(
        self,
        source: WeightSource,
        name: str,
        names: AttentionNames,
        layer: int,
        hidden: int,
        shape: AttentionShape,
        config: AttentionConfig,
        qk_norm_eps: float,
        rotary_size: int,
        input_width: int | None = None,
    ) -> None:
        self._layer = layer
        self._config = config
        self._shape = local_shape(shape, source.group)
        owner = layer if config.cache_owner is None else config.cache_owner
        self.cache = CacheSpec(config.cache_kind, self._shape, owner)
        self._qk_norm_eps = qk_norm_eps
        self._rope = RopeProblem(
            **vars(self._shape),
            qk_norm=config.qk_norm in ("learned", "weightless"),
            rope=config.rope,
            temperature=bool(config.temperature),
            zero_based_temperature=isinstance(config.temperature, ZeroBasedTemperature),
            rotary_size=rotary_size if rotary_size < shape.head_size else None,
            projections=config.projections,
            value_norm=config.value_norm,
        )

        head_size = shape.head_size
        q_width = shape.heads * head_size
        kv_heads = local_kv_heads(shape, source.group)
        q = Shard.of(q_width, input_width or hidden, rows=source.group.share(q_width))
        kv_rows = range(kv_heads.start * head_size, kv_heads.stop * head_size)
        kv = Shard.of(shape.kv_heads * head_size, q.k, rows=kv_rows)
        by_letter = {"q": (names.q, q), "k": (names.k, kv), "v": (names.v, kv)}
        modules = [by_letter[letter] for letter in config.projections]
        qkv: dict[str, Shard | list[Shard]] = {f"{name}.{module}": shard for module, shard in modules}
        self.side_projections: dict[str, Linear] = {}
        if config.output_gate:
            q_module = f"{name}.{names.q}"
            qkv[q_module], gates = _queries_and_gates(q, head_size)
            self.side_projections["gates"] = Linear.declare(source, {q_module: gates}, config.qkv_bias)
        o = {f"{name}.{names.o}": Shard.of(hidden, q_width, columns=q.rows)}
        self.qkv_proj = Linear.declare(source, qkv, config.qkv_bias)
        self.o_proj = Linear.declare(source, o, config.out_bias)
        self._linears = [self.qkv_proj, *self.side_projections.values(), self.o_proj]
        self.lora_targets: list[LoraTarget] = [*self._linears]

        self._qk_norm: QKNorm | None = None
        self._norm_across_heads: QKNormAcrossHeads | None = None
        if config.qk_norm == "across heads":
            self._norm_across_heads = QKNormAcrossHeads(source, name, names, q, kv, qk_norm_eps)
        elif config.qk_norm == "learned":
            self._read_q_norm = source.norm(f"{name}.{names.q_norm}", head_size, config.zero_centered_qk_norm)
            self._read_k_norm = self._read_q_norm  # a stand-in, for a layer that makes no keys
            if config.cache_owner is None:
                self._read_k_norm = source.norm(
                    f"{name}.{names.k_norm}", head_size, config.zero_centered_qk_norm
                )
        else:
            self._read_q_norm = lambda: torch.ones(head_size, dtype=source.dtype, device=source.device.torch)
            self._read_k_norm = self._read_q_norm
        self._sinks: Tensor | None = None
        if config.sinks:
            own_heads = source.group.share(shape.heads)
            self._read_sinks = source.tensor(
                f"{name}.{names.sinks}", shape.heads, dtype=torch.float32, rows=own_heads
            )
        self.cache_scales = declare_cache_scales(source, AttentionModules(name, names.k, names.v), shape)

    def load(self) -> None:
        for linear in self._linears:
            linear.load()
        if self._norm_across_heads:
            self._norm_across_heads.load()
        if self._rope.qk_norm:
            self._qk_norm = QKNorm(self._read_q_norm(), self._read_k_norm(), self._qk_norm_eps)
        if self._config.sinks:
            self._sinks = self._read_sinks()

    def nodes(self, kind: StepKind) -> list[Node]:
        """From "qkv" to "attended". `models/communication.py` puts the projections around them."""
        config = self._config
        decode_only = kind.phase is not Phase.MIXED  # in a verify step, each row counts as a sequence
        attention = AttentionProblem(
            **vars(self._shape),
            decode_only=decode_only,
            chunk=config.chunk,
            window=config.window,
            sinks=config.sinks,
            shared_pages=kind.phase is Phase.VERIFY,
        )
        gate_problem = GateProblem(dtype=self._shape.dtype, width=self._shape.heads * self._shape.head_size)
        gate = Stage(SIGMOID_MUL, gate_problem, ("attended", "gates"), ("attended",))
        # This blocks the `rope_attention` fusion. A verified row reads its neighbours' new keys, so they must
        # all be in the cache before attention starts.
        keep_apart = Call(lambda q: q, ("q",), ("q",))
        return [
            *self._rope_nodes(),
            *([keep_apart] if kind.phase is Phase.VERIFY else []),
            Stage(
                ATTENTION,
                attention,
                ("q", "step"),
                ("attended",),
                partial(self._attention_arguments, attention),
            ),
            *([gate] if config.output_gate else []),
        ]

    def cache_nodes(self, bucket: Bucket) -> list[Node]:
        """From "normed", only as far as the write to the cache."""
        return [*self.qkv_proj.nodes(bucket, "normed", "qkv"), *self._rope_nodes()]

    def _rope_nodes(self) -> list[Node]:
        return [
            *(self._norm_across_heads.nodes() if self._norm_across_heads else []),
            Stage(ROPE_CACHE, self._rope, ("qkv", "step"), ("q",), self._rope_arguments),
        ]

    def _rope_arguments(self, qkv: Tensor, step: Step) -> tuple[Any, ...]:
        rotation = None
        if self._config.rope != "none":
            cos_sin = step.sliding_cos_sin if self._config.sliding_rope else step.cos_sin
            assert cos_sin is not None
            rotation = Rotation(cos_sin, interleaved=self._config.rope == "interleaved")
        cache = step.caches[self._layer]
        slots = step.slots[self.cache.kind]
        usual = qkv, rotation, step.positions, slots, cache, self._qk_norm, self._config.temperature
        return *usual, *self._rope.value_arguments

    def _attention_arguments(self, problem: AttentionProblem, q: Tensor, step: Step) -> tuple[Any, ...]:
        scale = self._config.scale or self._shape.head_size**-0.5
        batch = step.batches[self.cache.kind]
        return q, step.caches[self._layer], batch, scale, *problem.last_arguments(self._sinks)
