import pytest

from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import MIXED, Shape, Shapes


@pytest.mark.parametrize(("sequences", "budget"), [(1, 1), (5, 700), (256, 8192), (1000, 40_000)])
def test_every_step_is_padded_to_a_shape_that_has_a_graph(sequences, budget):
    shapes = Shapes(Limits(2**20, sequences, budget))
    known = set(shapes.all)
    for tokens in range(1, budget + 1):
        count = min(tokens, sequences)
        padded = shapes.pad(Shape(tokens, count, MIXED))
        assert padded in known and padded.sequences > count
        assert tokens <= padded.tokens <= min(tokens + max(127, tokens // 16), budget)
    for rows in range(1, sequences + 1):
        padded = shapes.pad(Shape.uniform(rows))
        assert padded in known and rows <= padded.tokens <= sequences
        assert sum(head.sequences == shapes.pad_batch(rows) for head in shapes.heads) == 4
    assert len(known) < 125
