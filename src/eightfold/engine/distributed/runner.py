"""The runner for tensor parallelism. Rank 0 schedules; all ranks run whatever needs weights.

Rank 0 sends the others a command of a few integers. The tensors that go with it are broadcast from device to
device, so no host waits for a GPU. The others sample too, so that all replay the same graphs. But they know
no sequence's settings, and the next broadcast replaces their tokens.
"""

from enum import IntEnum, auto
from typing import NoReturn

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter, Factors
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.sampler import Samples
from eightfold.engine.runner.shapes import HeadShape, Shape
from eightfold.engine.speculative.drafter import DraftShape
from eightfold.models.decoder import Decoder
from eightfold.parallel.control_plane import ConnectedControlPlane


class _Command(IntEnum):
    STEP = auto()
    HEAD = auto()
    DRAFT = auto()
    CATCH_UP = auto()
    LOGITS = auto()
    ADAPTER = auto()


class SharedRunner(Runner):
    def __init__(self, model: Decoder, limits: Limits, seed: int, control: ConnectedControlPlane) -> None:
        super().__init__(model, limits, seed)
        self._control = control
        self._group = control.group
        control.run_cleanups()  # frees the graphs of an earlier runner that failed the canary
        control.cleanups += [self.graphs.clear, self.head_graphs.clear]
        if self.drafter:
            control.cleanups += [self.drafter.graphs.clear, self.drafter.catch_up_graphs.clear]

    def follow(self) -> NoReturn:
        """The loop of every rank but 0."""
        while True:
            match self._control.receive_command():
                case [_Command.STEP, tokens, sequences, query_len, replay, length, *_]:
                    self._group.broadcast(self.buffer.first_words(length))
                    super()._run(Shape(tokens, sequences, query_len), bool(replay))
                case [_Command.HEAD, sequences, query_len, argmax, logprobs, replay, *_]:
                    head = HeadShape(sequences, query_len, bool(argmax), bool(logprobs))
                    super()._run_head(head, bool(replay))
                case [_Command.DRAFT, sequences, num_draft_tokens, query_len, length, *_]:
                    self._group.broadcast(self.buffer.first_words(length))
                    super()._draft(DraftShape(sequences, num_draft_tokens), query_len)
                case [_Command.CATCH_UP, tokens, sequences, query_len, length, *_]:
                    self._group.broadcast(self.buffer.first_words(length))
                    super()._catch_up(Shape(tokens, sequences, query_len))
                case [_Command.LOGITS, first_row, rows, *_]:
                    super()._logits(first_row, rows)
                case [_Command.ADAPTER, slot, *_]:
                    super()._write_adapter(slot, self._broadcast_adapter(Adapter(b"", {})))

    def _run(self, shape: Shape, replay: bool) -> Tensor:
        self._control.send_command(_Command.STEP, *shape, replay, self.buffer.length)
        self._group.broadcast(self.buffer.first_words(self.buffer.length))
        return super()._run(shape, replay)

    def _run_head(self, shape: HeadShape, replay: bool) -> Samples:
        self._control.send_command(_Command.HEAD, *shape, replay)
        return super()._run_head(shape, replay)

    def _draft(self, shape: DraftShape, query_len: int) -> None:
        self._control.send_command(_Command.DRAFT, *shape, query_len, self.buffer.length)
        self._group.broadcast(self.buffer.first_words(self.buffer.length))  # what rank 0 sampled and accepted
        super()._draft(shape, query_len)

    def _catch_up(self, shape: Shape) -> None:
        self._control.send_command(_Command.CATCH_UP, *shape, self.buffer.length)
        self._group.broadcast(self.buffer.first_words(self.buffer.length))
        super()._catch_up(shape)

    def _logits(self, first_row: int, rows: int) -> Tensor:
        self._control.send_command(_Command.LOGITS, first_row, rows)
        return super()._logits(first_row, rows)

    def _write_adapter(self, slot: int, adapter: Adapter) -> None:
        self._control.send_command(_Command.ADAPTER, slot)
        super()._write_adapter(slot, self._broadcast_adapter(adapter))

    def _broadcast_adapter(self, adapter: Adapter) -> Adapter:
        """Returns rank 0's adapter. Its files may have changed since, or be missing on other machines."""
        assert self.model.adapters is not None
        shapes = self.model.adapters.targets.shapes
        own = adapter.modules  # empty on every rank but 0
        own_lora_ranks = [len(own[name].a) if name in own else 0 for name in shapes]
        lora_ranks = self._control.broadcast(own_lora_ranks)  # 0 for a module that the adapter leaves alone
        used = [(name, r, *shapes[name]) for name, r in zip(shapes, lora_ranks, strict=True) if r]
        # All factors are views of one tensor, so that one broadcast sends them.
        sizes = []
        for _, r, n, k in used:
            sizes += [r * k, n * r]
        flat = torch.empty(sum(sizes), dtype=self.model.dtype, device=self._device)
        parts = iter(flat.split(sizes))
        modules = {}
        for name, r, n, k in used:
            a = next(parts).view(r, k)
            b = next(parts).view(n, r)
            modules[name] = Factors(a, b)
        for name, factors in own.items():
            for target, factor in zip(modules[name], factors, strict=True):
                target.copy_(factor, non_blocking=True)
        self._group.broadcast(flat)
        return Adapter(adapter.digest, modules)
