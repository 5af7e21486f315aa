"""What a file in `families/` declares, and the config readers that families share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eightfold.checkpoint.source import MULTIMODAL_PREFIX, NESTED_PREFIX, WeightSource
from eightfold.errors import EightfoldError
from eightfold.layers.per_layer_embedding import PerLayerNames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import EmbeddingConfig, LayerConfig, ModelConfig
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER, SLIDING_LAYER


class ModelNames(NamedTuple):
    """The names in a checkpoint of what lies outside the blocks."""

    embedding: str
    layers: str  # a block's names start with this and its index
    norm: str
    head: str

    def as_stored(self, source: WeightSource) -> "ModelNames":
        """The names in this checkpoint, which may hold the text model beside a vision tower."""
        if source.has(f"{MULTIMODAL_PREFIX}{self.norm}.weight"):
            return ModelNames(*(MULTIMODAL_PREFIX + name for name in self))
        nested = ModelNames(*(re.sub(r"^model\.", NESTED_PREFIX, name) for name in self))
        return nested if source.has(f"{nested.norm}.weight") else self


class MTPLayout(NamedTuple):
    """Where a checkpoint keeps its multi-token prediction (MTP) layer."""

    count_key: str  # of config.json
    # With these in config.json, the layer after the last has the shape of the MTP layer.
    settings: Mapping[str, Any]
    prefix: str  # of the names below. "{layers}" stands for the model's count of layers
    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str  # empty if the block lies at the prefix itself
    norm: str
    unused: tuple[
        str, ...
    ]  # how the names of other tensors under the prefix may begin, as regular expressions


def _none_unused(config: ModelConfig, tensor_name: str) -> bool:
    return False


def is_vision_tensor(config: ModelConfig, tensor_name: str) -> bool:
    """Whether it is in the vision tower or its projector, by the names that LLaVA gave them."""
    return tensor_name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))


def layer_slides(config: Fields, index: int, default: bool) -> bool:
    """What `layer_types` says of a layer, or `default` if the config has none."""
    kind = config.entry("layer_types", index, SLIDING_LAYER if default else FULL_LAYER)
    return bool(kind == SLIDING_LAYER)


def layer_overrides(config: Fields, index: int) -> Fields:
    """The keys that Transformers 5's `per_layer_config` sets for one layer."""
    by_layer = Fields(config.get("per_layer_config", {}), "per_layer_config").values
    unpadded = {str(key).lstrip("0") or "0": values for key, values in by_layer.items()}
    return Fields(unpadded.get(str(index), {}), f"layer {index} of per_layer_config")


def window_unless_null(config: Fields, default: int | None = 4096) -> int | None:
    """A null `sliding_window` turns the window off. An absent one is the default."""
    is_null = "sliding_window" in config.values and config.get("sliding_window") is None
    return None if is_null else config.count("sliding_window", default)


def _window_if_set(config: Fields, index: int) -> int | None:
    """Without `layer_types`, every layer has the window."""
    slides = layer_slides(config, index, default="sliding_window" in config.values)
    return window_unless_null(config, default=None) if slides else None


def _plain_embedding(config: Fields) -> EmbeddingConfig:
    return EmbeddingConfig()


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # as config.json names them
    read_layer: Callable[[Fields, int], LayerConfig]  # from config.json and the layer's index
    build_block: Callable[[BlockParts], Block]
    names: ModelNames
    # For keys that config.json may leave out, where the family has a default of its own.
    defaults: Mapping[str, float] = field(default_factory=dict)
    # Whether a stored tensor is one that text generation does not need. Any other left-over stops the load.
    is_unused: Callable[[ModelConfig, str], bool] = _none_unused
    # The entries that `layer_types` may have. Any other is refused.
    layer_types: tuple[str, ...] = (FULL_LAYER, SLIDING_LAYER)
    # A layer's sliding window, if it has one. It is called only if `layer_types` allows sliding layers.
    read_window: Callable[[Fields, int], int | None] = _window_if_set
    read_embedding: Callable[[Fields], EmbeddingConfig] = _plain_embedding
    per_layer_names: PerLayerNames | None = None  # if it may have per-layer embeddings
    # If full and sliding layers have different ropes, the default settings of each.
    rope_by_layer_type: Mapping[str, dict[str, Any]] | None = None
    # The rope settings that only some families have. Any other that a config holds is reported.
    rope_keys: tuple[str, ...] = ()
    # The keys that `per_layer_config` may set. Any other that it changes is refused.
    per_layer_keys: tuple[str, ...] = ()
    # Which of the `_OPTIONAL_ARITHMETIC` in hf_config.py it reads. The rest are refused.
    arithmetic_keys: tuple[str, ...] = ()
    # Whether the residual stream's norms multiply by 1 + weight. `AttentionConfig` says so for q and k.
    zero_centered_norms: bool = False
    # Besides its name in `FAMILIES`, for a config.json that lists no architecture.
    other_model_types: tuple[str, ...] = ()
    mtp: MTPLayout | None = None


def read_top_k(config: Fields, candidates: int, key: str = "num_experts_per_tok") -> int:
    top_k = config.count(key)
    if top_k > candidates:
        raise EightfoldError(f"{key} is {top_k}, but there are only {candidates} to choose from.")
    return top_k
