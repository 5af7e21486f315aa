"""Steps on several ranks. Rank 0 schedules and samples, and has the others join in whatever needs weights.

An order is a few integers. What it is about follows from device to device, so no host waits for a GPU.
"""

from enum import IntEnum, auto
from typing import NoReturn

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter, Factors
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.step_buffer import Shape
from eightfold.models.decoder import Decoder
from eightfold.parallel.control_plane import ConnectedControlPlane


class _Order(IntEnum):
    STEP = auto()
    LOGITS = auto()
    ADAPTER = auto()


class SharedRunner(Runner):
    def __init__(self, model: Decoder, limits: Limits, seed: int, control: ConnectedControlPlane) -> None:
        super().__init__(model, limits, seed)
        self._control, self._group = control, control.group
        control.run_cleanups()  # the graphs of a runner that failed the canary
        control.cleanups.append(self.graphs.clear)

    def follow(self) -> NoReturn:
        while True:
            match self._control.receive_command():
                case [_Order.STEP, tokens, sequences, decode_only, replay, length, *_]:
                    self._group.broadcast(self.buffer.head(length))
                    shape = Shape(tokens, sequences, bool(decode_only))
                    (self.graphs.replay if replay else self.forward)(shape)
                case [_Order.LOGITS, rows, *_]:
                    super()._logits(self._group.broadcast(self._empty(rows, self.model.config.hidden)))
                case [_Order.ADAPTER, slot, *_]:
                    super()._write_adapter(slot, self._broadcast(Adapter(b"", {})))

    def _run(self, shape: Shape) -> Tensor:
        self._control.send_command(_Order.STEP, *shape, shape in self.graphs, self.buffer.length)
        self._group.broadcast(self.buffer.head(self.buffer.length))
        return super()._run(shape)

    def _logits(self, hidden: Tensor) -> Tensor:
        self._control.send_command(_Order.LOGITS, len(hidden))
        return super()._logits(self._group.broadcast(hidden))

    def _write_adapter(self, slot: int, adapter: Adapter) -> None:
        self._control.send_command(_Order.ADAPTER, slot)
        super()._write_adapter(slot, self._broadcast(adapter))

    def _broadcast(self, adapter: Adapter) -> Adapter:
        """Rank 0's. Its files may have changed since it read them, and other machines need not have them."""
        assert self.model.adapters is not None
        shapes, own = self.model.adapters.targets.shapes, adapter.modules
        lora_ranks = self._control.broadcast([len(own[name].a) if name in own else 0 for name in shapes])
        used = [(name, r, *shapes[name]) for name, r in zip(shapes, lora_ranks, strict=True) if r]
        sizes = [size for _, r, n, k in used for size in (r * k, n * r)]
        flat = self._empty(sum(sizes))
        parts = iter(flat.split(sizes))
        modules = {name: Factors(next(parts).view(r, k), next(parts).view(n, r)) for name, r, n, k in used}
        for name, factors in own.items():
            for target, factor in zip(modules[name], factors, strict=True):
                target.copy_(factor, non_blocking=True)
        self._group.broadcast(flat)
        return Adapter(adapter.digest, modules)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.model.dtype, device=self._device)
