"""The CUDA graphs that serve a module's eager calls of few tokens."""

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
from eightfold.ops import prepared, startup
from tests.support.prepared import on_kernels
from tests.test_ops_modules import CPU, ExpertsCase, LinearCase, assert_right, assigned, both, encoded, swiglu

replay = pytest.importorskip("eightfold.ops.replay", exc_type=ImportError)


class HostGraphs:
    """Stands in for the driver and the recorder. A graph has one kernel, which takes all addresses."""

    def __init__(self, cases):
        self.stream, self.context, self.launches = 0, 1, 0
        self.launching_thread = None
        self.hidden = None  # the index of a tensor whose address the kernel does not show
        self._cases = {case.module.held_tensors()[0].data_ptr(): case for case in cases}
        self._graphs, self._lock = [], threading.Lock()

    def record(self, run, tensors):
        tensors = [*tensors, run()]
        addresses = [0 if index == self.hidden else each.data_ptr() for index, each in enumerate(tensors)]
        values = [ctypes.c_int32(7), (ctypes.c_uint64 * len(addresses))(*addresses)]
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        params = SimpleNamespace(func=values, kernelParams=ctypes.addressof(arguments))
        self._graphs.append(SimpleNamespace(tensors=tensors, addresses=addresses))
        return replay.Replay(len(self._graphs), [replay.KernelNode(params, tensors)], 0, self._lock)

    def cuFuncGetParamInfo(self, values, index):
        return (0, 0, ctypes.sizeof(values[index])) if index < len(values) else (1, None, None)

    def cuGraphExecKernelNodeSetParams(self, handle, node, params):
        graph = self._graphs[int(handle) - 1]
        number, addresses = (ctypes.c_void_p * 2).from_address(params.kernelParams)
        assert ctypes.c_int32.from_address(number).value == 7
        graph.addresses = list((ctypes.c_uint64 * len(graph.tensors)).from_address(addresses))
        return (0,)

    def cuGraphLaunch(self, handle, stream):
        time.sleep(0.001)  # lets another thread in
        graph = self._graphs[int(handle) - 1]
        *inputs, result = map(tensor_at, graph.addresses, graph.tensors)
        count = next(index for index, address in enumerate(graph.addresses) if address in self._cases)
        module = self._cases[graph.addresses[count]].module
        self.launching_thread = threading.get_ident()  # its call below must launch directly
        result.copy_(module(*inputs[:count]))
        self.launching_thread = None
        self.launches += 1
        return (0,)


def tensor_at(address, like):
    memory = (ctypes.c_uint8 * like.nbytes).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).view_as(like)


def with_other_weights(case):
    """It has the same shapes."""
    for name in ("scale", "down_scale"):
        if hasattr(case.module, name):
            getattr(case.module, name).neg_()
    for name in ("weight", "down"):
        if hasattr(case, name):
            getattr(case, name).neg_()
    return case


@pytest.fixture
def host(monkeypatch):
    cases = [LinearCase(), with_other_weights(LinearCase()), ExpertsCase(), with_other_weights(ExpertsCase())]
    host = HostGraphs(cases)
    for name in ("cuFuncGetParamInfo", "cuGraphExecKernelNodeSetParams", "cuGraphLaunch"):
        monkeypatch.setattr(replay.driver, name, lambda *values, name=name: getattr(host, name)(*values))
    monkeypatch.setattr(replay.driver, "cuGraphKernelNodeGetParams", lambda params: (0, params))
    monkeypatch.setattr(replay.driver, "cuCtxGetCurrent", lambda: (0, host.context))
    monkeypatch.setattr(
        replay, "current_stream", lambda gpu: host.stream or host.launching_thread == threading.get_ident()
    )
    monkeypatch.setattr(replay, "recorder_of", lambda gpu: host)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda: None)
    monkeypatch.setattr(prepared, "empty_on_current_gpu", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(startup, "_can_replay_on", lambda device: True)
    monkeypatch.setattr(startup, "_MAX_REPLAYED_TOKENS", 6)
    monkeypatch.setattr(Binding, "is_last_resort", False)
    monkeypatch.setattr(Binding, "capturable", True)
    host.cases, host.case = cases, cases[0]
    ops.prepare(*(case.module for case in cases))
    host.checked, host.launches = host.launches, 0
    return host


def test_calls_of_few_tokens_are_replayed(host):
    for case in host.cases:
        host.launches = 0
        for tokens in [(), (1,), (3, 1), (5,), (2, 3)]:
            assert_right(case, *tokens)
        assert host.launches == 5
        assert_right(case, 7)
        assert_right(case, 0)
        assert host.launches == 5


def test_modules_of_one_kind_share_their_graphs(host):
    assert host.checked == 2 * 6


def test_unusual_routing_types_launch_directly(host):
    case = host.cases[-1]
    x, experts, weights = case.inputs(3)
    assert torch.equal(case.module(x, experts.int(), weights), case.module(x, experts, weights))
    assert host.launches == 1


@pytest.mark.parametrize("hidden", range(5), ids=["x", "weight", "scale", "bias", "result"])
def test_no_graph_if_an_address_is_not_found(host, hidden):
    host.hidden = hidden
    ops.prepare(host.case.module)
    assert_right(host.case, 2)
    assert host.launches == 0


def test_no_graph_that_fails_its_check(host):
    host.cuGraphLaunch = lambda *_: (0,)
    ops.prepare(host.case.module)
    assert_right(host.case, 2)


def test_a_driver_error_costs_one_notice(host, caplog):
    host.cuFuncGetParamInfo = mock.Mock(side_effect=RuntimeError("Function not found"))
    ops.prepare(host.case.module)
    assert_right(host.case, 2)
    assert caplog.text.count("take longer: Function not found") == 1


def test_an_error_that_ruins_the_context_raises_and_leaves_nothing_prepared(host, monkeypatch):
    host.cuGraphLaunch = mock.Mock(side_effect=RuntimeError("illegal address"))
    monkeypatch.setattr(torch.cuda, "synchronize", host.cuGraphLaunch)
    with pytest.raises(RuntimeError, match="illegal address"):
        ops.prepare(host.case.module)
    assert not host.case.module.is_prepared


def test_a_users_buffers_are_none_of_a_graphs_tensors(host):
    first, second = (case.module for case in host.cases[:2])
    first.register_buffer("stats", torch.zeros(1000))
    ops.prepare(first, second)
    host.launches = 0
    for case in host.cases[:2]:
        assert_right(case, 2)
    assert host.launches == 2
    assert not first.stats.any()


def test_no_graph_if_one_address_lies_in_two_tensors(host):
    module = host.cases[2].module
    module.down_scale = module.gate_up_scale.flatten()[: module.down_scale.numel()].view_as(module.down_scale)
    ops.prepare(module)
    module(*host.cases[2].inputs(2))
    assert host.launches == 0


def test_no_graphs_around_a_users_activation(host):
    case = ExpertsCase(activation=swiglu)
    ops.prepare(case.module)
    assert_right(case, 2)
    assert host.launches == 0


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
        results = list(map(pair.graphed, inputs))
    assert run.call_count == 64
    torch.testing.assert_close(results, list(map(pair.direct, inputs)), atol=0, rtol=0)


@both
def test_shared_graphs_read_each_modules_own_weights_on_the_gpu(make, gpu, half):
    cases = [make(half), with_other_weights(make(half)), make(half)]
    modules = [case.module.to(gpu.torch) for case in cases]
    calls = [
        (module, [tensor.to(gpu.torch) for tensor in case.inputs(tokens)])
        for tokens in (1, 3, 16, 23, 64)
        for module, case in zip(modules, cases, strict=True)
    ]
    with on_kernels(gpu):
        ops.prepare(*modules, graphs=False)
        expected = [module(*inputs) for module, inputs in calls]
        ops.prepare(*modules)
    with mock.patch.object(replay.Replay, "run", autospec=True, side_effect=replay.Replay.run) as run:
        torch.cuda._sleep(10**8)  # so that all calls are queued before the first one runs
        results = [module(*inputs) for module, inputs in calls]
    assert run.call_count == len(calls)
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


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
