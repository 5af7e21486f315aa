"""Rolls recurrent states back to the last accepted token.

A verify step writes no recurrent state, and its layers keep their inputs. Once the accepted rows are known,
the recurrence runs again over those alone.
"""

import torch
from torch import Tensor

from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import Shape, Shapes
from eightfold.engine.runner.step_buffer import StepBuffer
from eightfold.engine.sequence import NULL_STATE
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.layers.step import LayerCache
from eightfold.models.decoder import Decoder


class Rollback:
    def __init__(self, model: Decoder, buffer: StepBuffer, limits: Limits) -> None:
        self._model = model
        self._buffer = buffer
        self.caches: list[LayerCache] = []
        self.graphs: Graphs[Shape, None] = Graphs()
        model.allocate_rollback(limits.verify_tokens)

    def capture_graphs(self, shapes: Shapes, most_tokens: int) -> None:
        """Steps of more than `most_tokens` run without."""
        verifying = [shape for shape in shapes.verifying if shape.tokens <= most_tokens]
        if verifying:
            self._buffer.fill(verifying[0], [])
            self.graphs.capture(verifying, self.run_eagerly)

    def run(self, shape: Shape) -> None:
        """Call it after a verify step of this shape has sampled."""
        self.graphs.run(shape, self.run_eagerly)

    def run_eagerly(self, shape: Shape) -> None:
        states = self._buffer.states(shape)
        last_rows = self._buffer.sampled_rows(shape.sequences).rows
        # Each sequence becomes two: its accepted rows, and then its rejected ones, which have no state.
        null = torch.full_like(states.sources, NULL_STATE)
        first_rows = states.query_start[:-1]
        starts = _interleave(first_rows, last_rows.maximum(first_rows) + 1)
        batch = StateBatch(
            query_start=torch.cat([starts, states.query_start[-1:]]),
            sources=_interleave(states.sources, null),
            targets=_interleave(states.targets, null),
        )
        self._model.roll_back(shape.tokens, batch, self.caches)


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], dim=1).flatten()
