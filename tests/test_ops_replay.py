"""The CUDA graphs that serve an `FP8Linear`'s eager calls of few tokens."""

import copy
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from eightfold import EightfoldError, ops
from eightfold.dispatch import Draw
from eightfold.dispatch.plan import Binding
from eightfold.ops import startup
from tests.support.prepared import on_kernels
from tests.test_ops_modules import CPU, LinearCase, assert_right, assigned, encoded

replay = pytest.importorskip("eightfold.ops.replay", exc_type=ImportError)


class HostGraphs:
    """Stands in for the driver and the recorder. As on a GPU, all graphs share their memory."""

    def __init__(self):
        self.stream, self.context, self.launches = 0, 1, 0
        self._graphs, self._lock = [], threading.Lock()
        self._memory = torch.full((2, 2**16), torch.nan)

    def record(self, run, example):
        source = self._memory[0, : example.numel()].view_as(example)
        self._graphs.append(lambda: run(source).flatten())
        return replay.Replay(len(self._graphs), source.data_ptr(), self._memory[1].data_ptr(), 0, self._lock)

    def launch(self, graph, stream):
        time.sleep(0.001)  # lets another thread in
        result = self._graphs[int(graph) - 1]()
        self._memory[1, : len(result)] = result
        self.launches += 1
        return (0,)

    def copy(self, target, source, size, stream):
        ctypes.memmove(int(target), int(source), size)
        return (0,)


@pytest.fixture
def host(monkeypatch):
    host = HostGraphs()
    monkeypatch.setattr(replay.driver, "cuMemcpyDtoDAsync", host.copy)
    monkeypatch.setattr(replay.driver, "cuGraphLaunch", host.launch)
    monkeypatch.setattr(replay.driver, "cuCtxGetCurrent", lambda: (0, host.context))
    monkeypatch.setattr(replay, "current_stream", lambda gpu: host.stream)
    monkeypatch.setattr(replay, "recorder_of", lambda gpu: host)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(startup, "_can_replay_on", lambda device: True)
    monkeypatch.setattr(Binding, "is_last_resort", False)
    monkeypatch.setattr(Binding, "capturable", True)
    host.case = LinearCase()
    ops.prepare(host.case.module)
    return host


def test_calls_of_few_tokens_are_replayed(host):
    for tokens in [(), (1,), (3, 1), (17,), (8, 8)]:
        assert_right(host.case, *tokens)
    assert host.launches == 5
    assert_right(host.case, 65)
    assert_right(host.case, 0)
    assert host.launches == 5


@pytest.mark.parametrize("changed", ["stream", "context"])
def test_other_streams_and_contexts_launch_directly(host, changed):
    setattr(host, changed, 7)
    assert_right(host.case, 2)
    assert host.launches == 0


def test_no_graphs_if_unwanted_or_uncapturable(host, monkeypatch):
    ops.prepare(host.case.module, graphs=False)
    assert_right(host.case, 2)
    monkeypatch.setattr(Binding, "capturable", False)
    ops.prepare(host.case.module)
    assert_right(host.case, 2)
    assert host.launches == 0


def test_threads_keep_their_results_of_strided_inputs(host):
    inputs = [host.case.inputs(2, 3)[0].transpose(0, 1) for _ in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(host.case.module, inputs))
    assert host.launches == 12
    torch.testing.assert_close(results, list(map(host.case.expected, inputs)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", [copy.deepcopy, assigned])
def test_graphs_of_other_tensors_never_run(host, change):
    with pytest.raises(EightfoldError, match=r"Call eightfold\.ops\.prepare"):
        change(host.case.module)(*host.case.inputs(2))


@pytest.fixture
def pair(gpu, half):
    """Two modules with one weight, which is long enough for split-K. Only the first has graphs."""
    draw = Draw(0, CPU)
    weight = [tensor.to(gpu.torch) for tensor in encoded(draw, 256, 4096)[:2]]
    graphed, direct = (ops.FP8Linear(*weight, dtype=half) for _ in range(2))
    with on_kernels(gpu), torch.inference_mode():
        ops.prepare(graphed)
        ops.prepare(direct, graphs=False)
    return SimpleNamespace(
        graphed=graphed, direct=direct, x=lambda tokens: draw.normal(tokens, 1, 4096).to(gpu.torch, half)
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_replays_equal_direct_launches_on_the_gpu(pair, mode, gpu):
    inputs = [pair.x(tokens) for tokens in range(1, 65)]
    with mode(), mock.patch.object(replay.Replay, "run", autospec=True, side_effect=replay.Replay.run) as run:
        torch.cuda.empty_cache()
        pair.graphed(pair.x(64) * torch.nan)  # fills the rows that pad later calls
        results = list(map(pair.graphed, inputs))
    assert run.call_count == 65
    torch.testing.assert_close(results, list(map(pair.direct, inputs)), atol=0, rtol=0)


def test_threads_and_streams_on_the_gpu(pair, gpu):
    def work(x, stream):
        with torch.cuda.stream(stream):
            return torch.stack([pair.graphed(x) for _ in range(200)])

    inputs = [pair.x(tokens) for tokens in (1, 1, 40, 1, 40)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(5) as threads:
        results = list(
            threads.map(work, inputs, [None, None, None, torch.cuda.Stream(), torch.cuda.Stream()])
        )
    torch.cuda.synchronize()
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, pair.direct(x).expand_as(result))


def test_graphs_read_a_weight_that_was_overwritten_on_the_gpu(pair, gpu):
    assert pair.graphed(pair.x(1)).any()
    pair.graphed.weight.view(torch.uint8).zero_()
    torch.cuda.synchronize()
    assert not pair.graphed(pair.x(1)).any()
