"""Room on the device for a few LoRA adapters, across all of a model's layers."""

from collections.abc import Callable, Iterable

import torch

from eightfold.checkpoint.adapter import Adapter, Factors, Targets
from eightfold.dispatch import Draw
from eightfold.layers.lora import LoraTarget


class LoraSlots:
    """`count` slots, each for one adapter of up to LoRA rank `rank`."""

    def __init__(
        self,
        layers: list[LoraTarget],
        count: int,
        rank: int,
        dtype: torch.dtype,
        is_unused: Callable[[str], bool],
    ) -> None:
        self._weights = [layer.add_lora(count, rank) for layer in layers]
        self.count = count
        self.size = sum(weights.size for weights in self._weights)
        shapes = {
            name: (shard.n, shard.k) for weights in self._weights for name, shard in weights.shards.items()
        }
        self.targets = Targets(shapes, rank, dtype, is_unused)
        self._slot_by_digest: dict[bytes, int] = {}  # the least recently used first

    def load(self, device: torch.device) -> None:
        for weights in self._weights:
            weights.load(device)

    def write(self, slot: int, adapter: Adapter) -> None:
        for weights in self._weights:
            weights.write(slot, adapter)

    def place(self, adapters: Iterable[Adapter], write: Callable[[int, Adapter], None]) -> dict[bytes, int]:
        """Gives each of a step's adapters a slot, has new ones written, and returns the slots by digest."""
        wanted = {adapter.digest: adapter for adapter in adapters}
        assert len(wanted) <= self.count
        slots = self._slot_by_digest
        for digest in [digest for digest in wanted if digest in slots]:
            slots[digest] = slots.pop(digest)  # it becomes the most recently used
        for digest in [digest for digest in wanted if digest not in slots]:
            if len(slots) == self.count:
                del slots[next(iter(slots))]
            slot = min(set(range(self.count)) - set(slots.values()))
            write(slot, wanted[digest])
            slots[digest] = slot  # only now, as Ctrl-C may leave a slot half written
        return slots

    def dummy_adapter(self, seed: int, device: torch.device) -> Adapter:
        """A random adapter for the canary, strong enough for a fault to show."""
        draw = Draw(seed, device)
        shapes, rank, dtype, _ = self.targets
        factors = {}  # modules of one shape share their memory
        for n, k in dict.fromkeys(shapes.values()):
            a = draw.normal(rank, k) * k**-0.5
            b = draw.normal(n, rank) * 0.2 * rank**-0.5
            factors[n, k] = Factors(a.to(dtype), b.to(dtype))
        return Adapter(f"made up {seed}".encode(), {name: factors[shape] for name, shape in shapes.items()})
