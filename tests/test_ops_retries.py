"""`eightfold.ops` repeats a trial that could not be held."""

import os
from types import SimpleNamespace

import pytest
import torch

import eightfold
from eightfold import ops
from eightfold.dispatch import Draw, on_demand

pytestmark = pytest.mark.usefixtures("own_kernels", "empty_cache")


class Rig:
    """A registered linear kernel whose trial raises `error` until the test says that the trouble is over."""

    def __init__(self, folder, device, error=torch.OutOfMemoryError):
        self._trouble = trouble = folder / "trouble"
        self._failed_trials = failed_trials = folder / "failed trials"
        trouble.touch()
        failed_trials.touch()
        self._served = served = folder / "served"
        right = eightfold.reference("linear")

        def run(*arguments):
            if "EIGHTFOLD_IN_TRIAL" not in os.environ:
                served.touch()
            elif trouble.exists():
                failed_trials.write_text(failed_trials.read_text() + "x")
                raise error("planted")
            return right(*arguments)

        eightfold.register_kernel("linear", "mine", run)
        draw = Draw(0, device)
        self._operands = draw.normal(1, 128), *ops.quantize_fp8(draw.normal(16, 128), (128, 128))

    def end_trouble(self):
        self._trouble.unlink()

    def failed_trials(self):
        return len(self._failed_trials.read_text())

    def call(self):
        """Returns whether the registered kernel served the call."""
        self._served.unlink(missing_ok=True)
        ops.fp8_linear(*self._operands)
        return self._served.exists()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(on_demand, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ImportError])
def test_a_trial_that_could_not_be_held_is_repeated(error, tmp_path):
    rig = Rig(tmp_path, torch.device("cpu"), error)
    assert not rig.call()
    rig.end_trouble()
    assert rig.call()


def test_repeats_are_spaced_out_and_never_given_up(tmp_path, clock):
    rig = Rig(tmp_path, torch.device("cpu"))
    for second in range(1000):
        clock.now = second
        assert not rig.call()
    assert rig.failed_trials() == 7  # at 0, 1, 11, 41, 141, 441 and 741 s
    rig.end_trouble()
    clock.now += 300
    assert rig.call()


def test_a_kernel_that_failed_its_trial_is_not_tried_again(tmp_path, clock, caplog):
    rig = Rig(tmp_path, torch.device("cpu"), ValueError)
    assert not rig.call()
    rig.end_trouble()
    clock.now += 10_000
    assert not rig.call()
    assert caplog.text.count("'mine' is set aside") == 1


def test_a_repeat_waits_for_the_end_of_a_stand_in_capture(tmp_path, monkeypatch):
    rig = Rig(tmp_path, torch.device("cpu"))
    assert not rig.call()
    rig.end_trouble()
    with monkeypatch.context() as capture:
        capture.setattr(on_demand, "_is_capturing", lambda device: True)
        assert not rig.call()
    assert rig.call()


def test_a_repeat_waits_for_the_end_of_a_capture(tmp_path, gpu):
    rig = Rig(tmp_path, gpu.torch)
    assert not rig.call()
    rig.end_trouble()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert not rig.call()
    assert rig.call()
    graph.replay()
    torch.cuda.synchronize()
