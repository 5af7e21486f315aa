"""The decoder that every family shares."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Plan
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.sampling.op import ARGMAX, ArgmaxProblem
from eightfold.layers.attention import Step, own_heads
from eightfold.layers.combine import CombinedNorm
from eightfold.layers.embedding import Vocabulary
from eightfold.layers.lora import Adaptable
from eightfold.layers.norm import AddNorm
from eightfold.layers.sequence_parallel import SequenceParallel
from eightfold.models.block import Block, SequenceBlock, SplitBlock
from eightfold.models.config import ModelConfig
from eightfold.models.lora_slots import LoraSlots
from eightfold.models.parallel_config import ParallelConfig, require_even_split

_LANGUAGE_MODEL = "language_model."  # of a multimodal checkpoint
_PLAIN = ParallelConfig()


def _is_not_for_text(config: ModelConfig, name: str) -> bool:
    """Llama 4's vision tower, and the layers that DeepSeek stores after its last for speculative decoding."""
    if config.family == "llama4":
        return name.startswith(("vision_model.", "multi_modal_projector."))
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return config.family == "deepseek_v3" and layer is not None and int(layer[1]) >= len(config.layers)


class Decoder:
    """Building one declares its weights and checks them against the source; it reads none.

    It holds one rank's share. All ranks call it with the same inputs, and get the same result.
    """

    def __init__(
        self, config: ModelConfig, source: WeightSource, fp8_cache: bool, split: ParallelConfig = _PLAIN
    ) -> None:
        require_even_split(config, source.group.size, split)
        self.config, self.dtype, self.device, self.group = config, source.dtype, source.device, source.group
        self.split = (
            split._replace(sequence=split.sequence or split.overlap) if self.group.communicates else _PLAIN
        )
        kind = SequenceBlock if self.split.sequence else SplitBlock if self.group.communicates else Block
        shape = config.cache_shape(self.dtype, fp8_cache)
        self.cache_shape = own_heads(shape, self.group)
        prefix = _LANGUAGE_MODEL if source.has(f"{_LANGUAGE_MODEL}model.norm.weight") else ""
        self.vocabulary = Vocabulary(source, prefix, config.vocabulary, config.hidden, config.tied)
        self.blocks: list[Block] = []
        incoming = None
        for index, traits in enumerate(config.layers):
            block = kind(
                config, source, f"{prefix}model.layers.{index}", traits, shape, incoming, self.split.experts
            )
            self.blocks.append(block)
            incoming = block.outgoing
        norm = AddNorm(source, f"{prefix}model.norm", config.hidden, config.norm_eps)
        self.norm = CombinedNorm(incoming, norm) if incoming else norm
        source.finish(lambda name: _is_not_for_text(config, name))
        self.size = source.size
        self.adapters: LoraSlots | None = None

    def adapt(self, slots: int, rank: int) -> None:
        """Declares room for adapters on every projection but those of routed experts."""
        layers: list[Adaptable] = [
            layer
            for block in self.blocks
            for part in (block.attention, block.mlp)
            for layer in part.adaptable
        ]
        self.adapters = LoraSlots(layers, slots, rank, self.dtype, partial(_is_not_for_text, self.config))
        self.size += self.adapters.size

    @property
    def cache_bytes_per_token(self) -> int:
        return len(self.blocks) * self.cache_shape.bytes_per_token

    def new_caches(self, pages: int) -> list[KVCache]:
        """One for each layer, uninitialized."""
        shape, device = self.cache_shape, self.device.torch
        keys, values = (
            torch.empty(
                (len(self.blocks), pages, PAGE_SIZE, shape.kv_heads, size),
                dtype=shape.cache_dtype,
                device=device,
            )
            for size in (shape.head_size, shape.value_size)
        )
        caches = [KVCache(*parts) for parts in zip(keys, values, strict=True)]
        if not shape.fp8_cache:
            return caches
        scales = (
            torch.ones(2, shape.kv_heads) if block.cache_scales is None else block.cache_scales
            for block in self.blocks
        )
        return [cache._replace(scales=own.to(device)) for cache, own in zip(caches, scales, strict=True)]

    def bind(self, plan: Plan, most_tokens: int, most_logit_rows: int) -> None:
        for block in self.blocks:
            block.bind(plan, BUCKETS[: bucket_index(most_tokens) + 1])
        self.norm.bind(plan)
        self.vocabulary.bind(plan, BUCKETS[: bucket_index(most_logit_rows) + 1])
        self.argmax = plan.bind(ARGMAX, ArgmaxProblem(dtype=self.dtype, width=self.config.vocabulary))

    def load(self, context: int, advance: Callable[[int], None]) -> None:
        """Reads the weights a layer at a time, calling `advance(1)` after each and once for the rest."""
        self.vocabulary.load()
        self.norm.load()
        if self.adapters:
            self.adapters.load(self.device.torch)
        self._cos_sin = self.config.rope.table(context).to(self.device.torch)
        advance(1)
        for block in self.blocks:
            block.load()
            advance(1)

    def __call__(self, token_ids: TokenIds, step: Step, caches: Sequence[KVCache]) -> Tensor:
        """The normed hidden state of every row, [tokens, hidden]."""
        x: Any
        x, residual = self.vocabulary.embed(token_ids)
        if self.split.sequence:
            pieces = SequenceParallel(self.group, len(x), step.adapters, self.split.overlap)
            x, step = pieces.scatter(x), step._replace(pieces=pieces)
            residual = torch.zeros_like(x)
        elif self.group.communicates:
            x = self.group.all_reduce(x)
        for block, cache in zip(self.blocks, caches, strict=True):
            x, residual = block(x, residual, step, self._cos_sin, cache)
        hidden = self.norm(x, residual)[0]
        return step.pieces.gather(hidden) if step.pieces else hidden
