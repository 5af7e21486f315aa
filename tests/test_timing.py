"""What the stopwatch does before it starts, on a made-up card."""

from unittest import mock

import pytest

from eightfold.bench.timing import Replay


@pytest.mark.parametrize(("freed", "seconds"), [(10**10, 0.1), (0, 0)])
def test_capture_waits_for_memory_that_was_just_freed(freed, seconds, monkeypatch):
    world = mock.MagicMock()
    world.cuda.memory_reserved.side_effect = [2**30 + freed, 2**30]
    monkeypatch.setattr("eightfold.bench.timing.torch", world)
    monkeypatch.setattr("eightfold.bench.timing.time", world)
    Replay([lambda: None])
    steps = ["cuda.empty_cache", "sleep", "cuda.graph"]
    assert [name for name, *_ in world.mock_calls if name in steps] == steps
    world.sleep.assert_called_once_with(pytest.approx(seconds))
