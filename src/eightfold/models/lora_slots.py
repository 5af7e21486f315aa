"""Room on the device for a few adapters, across all of a model's layers."""

from collections.abc import Callable, Iterable

import torch

from eightfold.checkpoint.adapter import Adapter, Factors, Targets
from eightfold.dispatch import Draw
from eightfold.layers.lora import Adaptable


class LoraSlots:
    def __init__(
        self,
        layers: list[Adaptable],
        count: int,
        rank: int,
        dtype: torch.dtype,
        skipped: Callable[[str], bool],
    ) -> None:
        self._layers = [layer.adapt(count, rank) for layer in layers]
        self.count, self.size = count, sum(layer.size for layer in self._layers)
        shapes = {name: (shard.n, shard.k) for layer in self._layers for name, shard in layer.shards.items()}
        self.targets = Targets(shapes, rank, dtype, skipped)
        self._slots: dict[bytes, int] = {}  # by digest, the longest unused first

    def load(self, device: torch.device) -> None:
        for layer in self._layers:
            layer.load(device)

    def write(self, slot: int, adapter: Adapter) -> None:
        for layer in self._layers:
            layer.write(slot, adapter)

    def place(self, adapters: Iterable[Adapter], write: Callable[[int, Adapter], None]) -> dict[bytes, int]:
        """Gives each of a step's adapters a slot, has new ones written, and returns the slots by digest."""
        wanted, slots = {adapter.digest: adapter for adapter in adapters}, self._slots
        assert len(wanted) <= self.count
        for digest in [digest for digest in wanted if digest in slots]:
            slots[digest] = slots.pop(digest)
        for digest in [digest for digest in wanted if digest not in slots]:
            if len(slots) == self.count:
                del slots[next(iter(slots))]
            slot = min({*range(self.count)} - {*slots.values()})
            write(slot, wanted[digest])
            slots[digest] = slot  # only now, as Ctrl-C may leave a slot half written
        return slots

    def made_up(self, seed: int, device: torch.device) -> Adapter:
        """Random, and strong enough for a fault to show. Modules of one shape share their memory."""
        draw, (shapes, rank, dtype, _) = Draw(seed, device), self.targets
        factors = {
            (n, k): Factors(
                (draw.normal(rank, k) * k**-0.5).to(dtype),
                (draw.normal(n, rank) * 0.2 * rank**-0.5).to(dtype),
            )
            for n, k in dict.fromkeys(shapes.values())
        }
        return Adapter(f"made up {seed}".encode(), {name: factors[shape] for name, shape in shapes.items()})
