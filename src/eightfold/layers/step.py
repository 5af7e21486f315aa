"""What layers know of an engine step, and what they ask of its caches."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from eightfold.dispatch import Bucket
from eightfold.kernels.attention.kv_cache import AttentionShape, KVCache, PagedBatch
from eightfold.kernels.delta_net.state import DeltaShape, RecurrentState, StateBatch
from eightfold.kernels.indexer.cache import IndexedCache
from eightfold.layers.cache_kind import CacheKind
from eightfold.layers.sequence_parallel import SequenceParallel

LayerCache = KVCache | IndexedCache | RecurrentState


class CacheSpec(NamedTuple):
    """The cache that a mixer needs."""

    kind: CacheKind
    shape: AttentionShape | DeltaShape  # on this rank
    owner: int  # the mixer's own layer, or an earlier one of the same kind and shape whose cache it reads


class Phase(Enum):
    """How a step's rows are divided among its sequences."""

    MIXED = auto()  # any number for each
    DECODE = auto()  # one for each
    # The same few for each, as when drafts are verified. For attention, each row is a sequence of its own, so
    # that the decode kernels serve: the prefill kernel would leave most SMs idle.
    VERIFY = auto()


class StepKind(NamedTuple):
    """What is known of a step when kernels are bound. The model has one chain for each kind."""

    bucket: Bucket  # of its token count
    phase: Phase
    piece_bucket: Bucket  # of one piece's token count, where sequence parallelism cuts the step into pieces


class Step(NamedTuple):
    """Whatever varies between replays of a CUDA graph is in a tensor."""

    positions: Tensor  # int32 [tokens]
    # These two have an entry for each cache group that holds tokens.
    slots: Mapping[CacheKind, Tensor]  # int32 [tokens]: where each token's key and value go; -1 for padding
    batches: Mapping[CacheKind, PagedBatch]
    phase: Phase
    adapters: Tensor | None = None  # int32 [tokens]: each row's LoRA slot, or -1; None without LoRA
    states: StateBatch | None = None  # None without recurrent layers
    # The decoder fills in the rest.
    caches: Sequence[LayerCache] = ()  # one for each layer
    cos_sin: Tensor | None = None  # rope's table
    sliding_cos_sin: Tensor | None = None  # that of sliding layers, where they have their own
    sequence_parallel: SequenceParallel | None = None
