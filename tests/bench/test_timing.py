"""The stopwatch behind `tune` and the benchmarks. No test here asks the card to be fast."""

import time
from functools import partial
from unittest import mock

import pytest
import torch

from eightfold.bench.timing import Replay, cold_copies, microseconds

FASTEST_CLOCK = 10_000  # cycles in a microsecond; no GPU comes near it


@pytest.mark.parametrize("calls", [1, 3, 5])
def test_every_call_runs_in_every_replay(calls, gpu):
    counters = [torch.zeros(1, device=gpu.torch) for _ in range(calls)]
    replay = Replay([partial(counter.add_, 1) for counter in counters])
    for counter in counters:
        counter.zero_()
    assert replay.microseconds() > 0
    # A graph repeats its calls until it has four. It is replayed once to keep the GPU busy, and once timed.
    repeats = {1: 4, 3: 2, 5: 1}[calls]
    assert [counter.item() for counter in counters] == [2 * repeats] * calls


def test_the_result_is_one_calls_time_in_microseconds(gpu):
    """Both bounds hold on a card of any speed, and under any load."""
    cycles, calls = 10**6, 8
    spin = partial(torch.cuda._sleep, cycles)
    replay = Replay([spin] * calls)
    torch.cuda.synchronize()
    start = time.perf_counter()
    measured = replay.microseconds()
    waited = 1e6 * (time.perf_counter() - start)
    assert cycles / FASTEST_CLOCK < measured < waited / calls
    assert cycles / FASTEST_CLOCK < microseconds([spin])


def test_copies_of_a_weight_outgrow_any_cache():
    assert [cold_copies(size) for size in (10**9, 10**8, 10**3)] == [1, 4, 256]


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
