"""The ways to spread a model over ranks, and the numbers of ranks that a model allows."""

from typing import NamedTuple

from eightfold.errors import EightfoldError
from eightfold.layers.delta_net import DeltaNetConfig
from eightfold.layers.moe import MoEConfig
from eightfold.models.config import ModelConfig


class ParallelConfig(NamedTuple):
    """What is used on top of tensor parallelism, which splits heads, widths and the vocabulary."""

    experts: bool = False  # expert parallelism: a rank has whole experts, and not a slice of each
    sequence: bool = False  # sequence parallelism: between GEMMs, a rank has only its share of the tokens
    overlap: bool = (
        False  # async TP: sequence parallelism in pieces, which travel while others are multiplied
    )


def splits_evenly(config: ModelConfig, ranks: int, parallel: ParallelConfig) -> bool:
    return _obstacle(config, ranks, parallel.experts) is None


def require_even_split(config: ModelConfig, ranks: int, parallel: ParallelConfig) -> None:
    obstacle = _obstacle(config, ranks, parallel.experts)
    if obstacle is None:
        return
    working = [size for size in range(1, config.heads + 1) if not _obstacle(config, size, parallel.experts)]
    other_way = "" if _obstacle(config, ranks, True) else f"; so does {ranks} with enable_expert_parallel"
    raise EightfoldError(
        f"tensor_parallel_size={ranks} cannot split this model's {obstacle}. "
        f"Sizes that work: {', '.join(map(str, working))}{other_way}."
    )


def _obstacle(config: ModelConfig, ranks: int, expert_parallel: bool) -> str | None:
    """What does not divide among so many ranks, if anything."""
    if config.heads % ranks:
        return f"{config.heads} attention heads"
    for kv_heads, _ in map(config.heads_of, config.layers):
        if kv_heads % ranks and ranks % kv_heads:
            return f"{kv_heads} KV heads"
    for mixer in (layer.mixer for layer in config.layers):
        if isinstance(mixer, DeltaNetConfig) and mixer.key_heads % ranks:
            return f"{mixer.key_heads} key heads of linear attention"
    per_layer = config.embedding.per_layer
    if per_layer and per_layer.width % ranks:
        return f"per-layer embeddings' width of {per_layer.width}"
    for mlp in dict.fromkeys(layer.ffn for layer in config.layers):
        if not isinstance(mlp, MoEConfig):
            if mlp.width % ranks:
                return f"MLP width of {mlp.width}"
        elif mlp.shared_width % ranks:
            return f"shared experts' width of {mlp.shared_width}"
        elif expert_parallel and mlp.experts < ranks:
            return f"{mlp.experts} experts"
        elif not expert_parallel and mlp.width % ranks:
            return f"experts' width of {mlp.width}"
    return None
