"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.dispatch.chain import Call, Node, Stage
from eightfold.kernels.delta_net.op import CAUSAL_CONV, DELTA_RULE, Decay, DeltaProblem, PhaseName
from eightfold.kernels.delta_net.state import DeltaShape, RecurrentState, StateBatch
from eightfold.kernels.fusions import bind_chain
from eightfold.kernels.gates.op import GATED_NORM, GatedNormProblem
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.layers.cache_kind import STATE
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.step import CacheSpec, LayerCache, Phase, Step, StepKind

# One problem serves all buckets with an upper limit, so that its kernel is compiled and tried once.
_BOUNDED_STEPS = Bucket(1, BUCKETS[-1].low - 1)
_PHASES: dict[Phase, PhaseName] = {Phase.DECODE: "decode", Phase.VERIFY: "verify", Phase.MIXED: "mixed"}


class DeltaNetConfig(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def widths(self) -> dict[str, int]:
        """Of what the layer projects: q, k, v, the output gate z, the strength b and the decay a."""
        keys = self.key_heads * self.key_size
        values = self.value_heads * self.value_size
        return {"q": keys, "k": keys, "v": values, "z": values, "b": self.value_heads, "a": self.value_heads}


class DeltaNetNames(NamedTuple):
    """Its modules' and tensors' names in a checkpoint."""

    # Each module with the letters of what it projects. In order, they spell "qkvz" and "ba".
    qkvz: dict[str, str]
    ba: dict[str, str]
    by_key_head: bool  # a module's rows hold all that belongs to one key head, and then to the next
    conv: str
    log_rate: str
    decay_bias: str
    norm: str
    o: str


class _StateStep(NamedTuple):
    """As much of a `Step` as the recurrence reads."""

    states: StateBatch
    caches: Sequence[LayerCache]


class DeltaNet:
    """Each rank has some of the key heads, with their value heads. `layer` picks the state."""

    def __init__(
        self,
        source: WeightSource,
        name: str,
        names: DeltaNetNames,
        layer: int,
        hidden: int,
        config: DeltaNetConfig,
        norm_eps: float,
    ) -> None:
        self._config = config
        self._norm_eps = norm_eps
        self._key_heads = source.group.share(config.key_heads)
        value_heads = source.group.share(config.value_heads)
        own = config._replace(key_heads=len(self._key_heads), value_heads=len(value_heads))
        self._shape = DeltaShape(dtype=source.dtype, **own._asdict())
        self.cache = CacheSpec(STATE, self._shape, layer)
        self.cache_scales: Tensor | None = None
        self._input_widths = self._shape.channels + self._shape.value_width, 2 * self._shape.value_heads
        self.rollback_row_bytes = sum(self._input_widths) * source.dtype.itemsize

        def shards(modules: dict[str, str]) -> dict[str, list[Shard]]:
            return {
                f"{name}.{module}": [
                    Shard.of(self._width(parts), hidden, rows)
                    for rows in self._own_rows(parts, names.by_key_head)
                ]
                for module, parts in modules.items()
            }

        self.qkv_proj = Linear.declare(source, shards(names.qkvz), bias=False)
        # It is small, and an error in a decay adds up over the tokens. So it is not quantized at load.
        ba_proj = Linear.declare(source, shards(names.ba), bias=False, quantizable=False)
        self.side_projections = {"ba": ba_proj}
        value_width = self._width("v")
        o = Shard.of(hidden, value_width, columns=source.group.share(value_width))
        self.o_proj = Linear.declare(source, {f"{name}.{names.o}": o}, bias=False)
        self._linears = [self.qkv_proj, ba_proj, self.o_proj]
        self.lora_targets: list[LoraTarget] = [*self._linears]

        def for_each_head(tensor: str) -> Callable[[], Tensor]:
            return source.tensor(
                f"{name}.{tensor}", config.value_heads, dtype=torch.float32, rows=value_heads
            )

        self._read_conv = [
            source.tensor(f"{name}.{names.conv}.weight", self._width("qkv"), 1, config.conv_size, rows=rows)
            for rows in self._own_rows("qkv", by_key_head=False)
        ]
        self._read_log_rate = for_each_head(names.log_rate)
        self._read_decay_bias = for_each_head(names.decay_bias)
        self._read_norm = source.tensor(
            f"{name}.{names.norm}.weight", config.value_size, role="norm", dtype=torch.float32
        )

    def load(self) -> None:
        for linear in self._linears:
            linear.load()
        self._conv = torch.cat([read() for read in self._read_conv]).T.contiguous()
        self._decay = Decay(self._read_log_rate().exp(), self._read_decay_bias())
        self._norm = self._read_norm()

    def nodes(self, kind: StepKind) -> list[Node]:
        """From "qkv", whose last columns are z, and "ba" to "attended"."""
        keep_inputs = Call(self._keep_inputs, ("qkv", "ba"), ())
        return [*([keep_inputs] if kind.phase is Phase.VERIFY else []), *self._stages(kind)]

    def _stages(self, kind: StepKind) -> list[Node]:
        shape = self._shape
        problem = DeltaProblem(**vars(shape), phase=_PHASES[kind.phase])
        if kind.phase is not Phase.MIXED and kind.bucket.high:
            problem = replace(problem, tokens=_BOUNDED_STEPS)
        norm = GatedNormProblem(
            dtype=shape.dtype,
            heads=shape.value_heads,
            head_size=shape.value_size,
            projected_width=shape.channels + shape.value_width,
        )
        return [
            Stage(CAUSAL_CONV, problem, ("qkv", "step"), ("convolved",), self._conv_arguments),
            Stage(DELTA_RULE, problem, ("convolved", "ba", "step"), ("recalled",), self._rule_arguments),
            Stage(GATED_NORM, norm, ("recalled", "qkv"), ("attended",), self._norm_arguments),
        ]

    def bind_rollback(self, plan: Plan) -> None:
        """Binds the verify step's stages. The norm's result goes unused, but lets `delta_step` serve."""
        kind = StepKind(_BOUNDED_STEPS, Phase.VERIFY, _BOUNDED_STEPS)
        self._rollback = bind_chain(plan, self._stages(kind), ("qkv", "ba", "step"), "attended")

    def allocate_rollback(self, tokens: int, device: torch.device) -> None:
        """A verify step's inputs take far less memory than a state for each of its drafts would."""
        self._kept_inputs = [
            torch.zeros(tokens, width, dtype=self._shape.dtype, device=device) for width in self._input_widths
        ]

    def roll_back(self, tokens: int, states: StateBatch, caches: Sequence[LayerCache]) -> None:
        """Runs the recurrence on the last verify step's inputs, only for the states that it writes."""
        self._rollback(*(kept[:tokens] for kept in self._kept_inputs), _StateStep(states, caches))

    def _keep_inputs(self, *inputs: Tensor) -> tuple[()]:
        for kept, rows in zip(self._kept_inputs, inputs, strict=True):
            kept[: len(rows)].copy_(rows)
        return ()

    def _width(self, parts: str) -> int:
        return sum(self._config.widths[part] for part in parts)

    def _own_rows(self, parts: str, by_key_head: bool) -> list[range]:
        """This rank's rows of a tensor that holds `parts`: all of the first part, and then of the next."""
        heads = self._key_heads
        count = self._config.key_heads
        sizes = [self._width(part) // count for part in parts]  # for one key head
        rows = []
        for offset, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
            if by_key_head:
                starts = [head * sum(sizes) + offset for head in heads]
                rows += [range(start, start + size) for start in starts]
            else:
                rows.append(range(offset * count + heads.start * size, offset * count + heads.stop * size))
        return rows

    def _state(self, caches: Sequence[LayerCache]) -> RecurrentState:
        state = caches[self.cache.owner]
        assert isinstance(state, RecurrentState)
        return state

    def _conv_arguments(self, projected: Tensor, step: Step | _StateStep) -> tuple[Any, ...]:
        return projected, self._conv, self._state(step.caches).conv, step.states

    def _rule_arguments(self, qkv: Tensor, ba: Tensor, step: Step | _StateStep) -> tuple[Any, ...]:
        return qkv, ba, self._decay, self._state(step.caches).matrices, step.states, self._shape.key_size

    def _norm_arguments(self, recalled: Tensor, projected: Tensor) -> tuple[Any, ...]:
        return recalled, projected, self._norm, self._norm_eps
