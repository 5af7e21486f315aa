"""The prepared modules of `eightfold.ops`."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import eightfold
from eightfold import EightfoldError, ops
from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.judge import Trials
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.ops import startup
from tests.support.prepared import on_kernels
from tests.support.tiny import FP8, encode_blocks

# Both axes of every weight end in a short block, and one block holds rows of both gate and up.
HIDDEN, WIDTH, EXPERTS, TOP_K = 192, 136, 4, 2
CPU = torch.device("cpu")


def encoded(draw, n, k):
    return encode_blocks(draw.normal(n, k) * draw.uniform(0.1, 2, n, 1) / k**0.5, (128, 128))


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class LinearCase:
    def __init__(self, dtype=torch.float32, **options):
        self.dtype, self.draw = dtype, Draw(0, CPU)
        codes, scale, self.weight = encoded(self.draw, WIDTH, HIDDEN)
        self.bias = self.draw.normal(WIDTH).to(dtype)
        self.module = ops.FP8Linear(codes, scale, bias=self.bias, dtype=dtype, **options)

    def inputs(self, *tokens):
        return (self.draw.normal(*tokens, HIDDEN).to(self.dtype),)

    def expected(self, x):
        return x.float() @ self.weight.T + self.bias


class ExpertsCase:
    def __init__(self, dtype=torch.float32, rows=2 * WIDTH, function=swiglu, bias=False, **options):
        self.dtype, self.draw, self.function = dtype, Draw(0, CPU), function
        *gate_up, self.gate_up = self._stacked(rows, HIDDEN)
        *down, self.down = self._stacked(HIDDEN, WIDTH)
        self.biases = [self.draw.normal(EXPERTS, n) * bias for n in (rows, HIDDEN)]
        if bias:
            options |= {"gate_up_bias": self.biases[0], "down_bias": self.biases[1]}
        self.module = ops.FP8Experts(*gate_up, *down, top_k=TOP_K, dtype=dtype, **options)

    def _stacked(self, n, k):
        return map(torch.stack, zip(*(encoded(self.draw, n, k) for _ in range(EXPERTS)), strict=True))

    def inputs(self, *tokens):
        weights, experts = self.draw.uniform(0, 1, *tokens, EXPERTS).topk(TOP_K)
        return self.draw.normal(*tokens, HIDDEN).to(self.dtype), experts, weights

    def expected(self, x, experts, weights):
        gate_up = torch.einsum("...k,enk->...en", x.float(), self.gate_up) + self.biases[0]
        every = torch.einsum("...ek,enk->...en", self.function(gate_up), self.down) + self.biases[1]
        return (every.take_along_dim(experts[..., None], -2) * weights[..., None]).sum(-2)


both = pytest.mark.parametrize("make", [LinearCase, ExpertsCase])


def assert_right(case, *tokens):
    inputs = case.inputs(*tokens)
    torch.testing.assert_close(case.module(*inputs), case.expected(*inputs), atol=1e-4, rtol=1e-4)


def relative_error(case, tokens):
    inputs = case.inputs(tokens)
    out = case.module(*(tensor.to(case.module.device) for tensor in inputs))
    assert out.dtype == case.dtype
    expected = case.expected(*inputs)
    return (out.cpu() - expected).norm() / expected.norm()


@both
def test_any_leading_axes(make):
    case = make()
    ops.prepare(case.module)
    for tokens in [(), (1,), (2, 3), (600,), (0,), (2, 0)]:
        assert_right(case, *tokens)


@both
def test_strided_inputs(make):
    case = make()
    ops.prepare(case.module)
    inputs = [tensor.transpose(0, 1) for tensor in case.inputs(3, 5)]
    torch.testing.assert_close(case.module(*inputs), case.expected(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": True},
        {"rows": WIDTH, "function": torch.relu, "activation": torch.relu},
        {
            "function": lambda both: F.gelu(both[..., :WIDTH], approximate="tanh") * both[..., WIDTH:],
            "activation": "gelu_tanh",
        },
    ],
    ids=["biases", "no gate", "GELU"],
)
def test_kinds_of_experts(options):
    case = ExpertsCase(**options)
    ops.prepare(case.module)
    assert_right(case, 7)


@both
@pytest.mark.parametrize("quantizes", [False, True])
def test_on_kernels(make, quantizes, device, half):
    case = make(half, quantize_activations=quantizes)
    with on_kernels(device):
        (plan,) = ops.prepare(case.module.to(device.torch))
    assert not any(binding.is_last_resort for binding in plan)
    assert any(binding.kernel.takes_fp8 for binding in plan) == (quantizes and device.fp8 is not None)
    assert relative_error(case, 3) < 0.01
    assert relative_error(case, 40) < (0.06 if quantizes else 0.01)


def test_experts_get_the_engines_fusions():
    codes = torch.zeros(8, 512, 256, dtype=FP8)
    module = ops.FP8Experts(codes, torch.ones(8, 4, 2), codes[:, :256], torch.ones(8, 2, 2), top_k=2)
    few, *_, many = module.bind(Plan(absent_device("h100")))
    few, many = ([link.stage.op.name for link in chain.links() if link.stage] for chain in (few, many))
    assert few == ["grouped_gated_linear", "grouped_linear", "combine"]
    assert many == ["quantize", "grouped_gated_linear_quantize", "grouped_linear", "combine"]


@pytest.mark.slow
@pytest.mark.usefixtures("own_kernels", "empty_cache", "forked_trials")
def test_trials_are_one_batch_and_calls_choose_nothing(tmp_path, caplog):
    calls = tmp_path / "calls"
    right = eightfold.reference("linear")

    def mine(x, *arguments):
        if "EIGHTFOLD_IN_TRIAL" not in os.environ:
            with calls.open("a") as file:
                print(len(x), file=file)
        return right(x, *arguments)

    eightfold.register_kernel("linear", "mine", mine)
    eightfold.register_kernel("combine", "wrong", lambda pairs, shared: pairs[:, 0])
    linear, twin, experts = LinearCase(), LinearCase(), ExpertsCase()
    with mock.patch.object(Trials, "judge", autospec=True, side_effect=Trials.judge) as judge:
        (plan,) = ops.prepare(linear.module, twin.module, experts.module)
    ((_, jobs, _),) = (call.args for call in judge.call_args_list)
    assert {job.problem.tokens for job in jobs if job.kernel.name == "mine"} == set(BUCKETS)
    assert plan.failures() == ["wrong for combine"] and "'wrong' is set aside" in caplog.text
    # Each bucket's kernel has run once in this process, however many modules share it.
    assert calls.read_text().split() == [str(bucket.low) for bucket in BUCKETS]

    with mock.patch.object(Plan, "choose", side_effect=AssertionError):
        for bucket in BUCKETS:
            assert_right(twin, bucket.low + 1)
            assert_right(experts, bucket.low + 1)
    assert len(calls.read_text().split()) == 2 * len(BUCKETS)


@both
@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_the_first_call_may_be_captured(make, tokens, gpu, half):
    case = make(half)
    with on_kernels(gpu):
        ops.prepare(case.module.to(gpu.torch))
    inputs = [tensor.to(gpu.torch) for tensor in case.inputs(tokens)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.module(*inputs)
    for buffer, new in zip(inputs, case.inputs(tokens), strict=True):
        buffer.copy_(new)
    graph.replay()
    assert torch.equal(out, case.module(*inputs))


@both
def test_compiles_without_a_graph_break(make):
    case = make()
    ops.prepare(case.module)
    compiled = torch.compile(case.module, fullgraph=True, backend="aot_eager")
    for tokens in (3, 20):
        inputs = case.inputs(2, tokens)
        assert torch.equal(compiled(*inputs), case.module(*inputs))


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_converts_x_to_the_modules_type(make, dtype):
    case = make(dtype)
    x, *routing = case.inputs(3)
    x = x.bfloat16()
    compiled = torch.compile(case.module, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        ops.prepare(case.module)
        results = [case.module(x, *routing), compiled(x, *routing), case.module(x.to(dtype), *routing)]
        with pytest.raises(EightfoldError, match=r"casts it to this layer's `weight\.dtype`"):
            case.module(x.to(FP8), *routing)
    expected = case.expected(x, *routing)
    for result in results:
        assert result.dtype == dtype
        assert (result - expected).norm() < 0.01 * expected.norm()


@both
def test_a_backward_pass_raises(make):
    case = make()
    ops.prepare(case.module)
    x, *routing = case.inputs(3)
    out = case.module(x.requires_grad_(), *routing)
    with pytest.raises(EightfoldError, match="no gradients"):
        out.sum().backward()


@both
def test_a_cast_leaves_codes_and_scales_alone(make):
    case = make()
    before = {name: buffer for name, buffer in case.module.named_buffers() if name != "bias"}
    ops.prepare(case.module)
    assert case.module.to("cpu").is_prepared
    assert not case.module.bfloat16().is_prepared
    assert all(case.module.get_buffer(name) is buffer for name, buffer in before.items())
    case.dtype = torch.bfloat16
    ops.prepare(case.module)
    assert relative_error(case, 5) < 0.01


def test_a_cast_reaches_what_the_user_added():
    module = LinearCase().module
    module.lora = torch.nn.Linear(HIDDEN, 4)
    module.gain = torch.nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.zeros(1))
    module.half()
    assert {each.dtype for each in (module.lora.weight, module.gain, module.count, module.bias)} == {
        torch.half
    }
    assert (module.weight.dtype, module.scale.dtype) == (FP8, torch.float32)
    ops.prepare(module)
    module.count = module.count + 1
    assert module.is_prepared


def test_replaced_tensors_get_the_types_that_kernels_read():
    module = LinearCase().module
    module.scale, module.bias = module.scale.half(), module.bias.half()
    assert module.scale.dtype == module.bias.dtype == torch.float32
    with pytest.raises(EightfoldError, match=r"bias must have shape \[136\]"):
        module.bias = torch.ones(3)
    with pytest.raises(EightfoldError, match="weight must be float8_e4m3fn"):
        module.weight = module.weight.float()


@pytest.mark.parametrize("assign", [False, True])
def test_loading_takes_codes_as_bytes_and_refuses_floats(assign):
    case = LinearCase()
    state = copy.deepcopy(case.module.state_dict())
    with pytest.raises(EightfoldError, match="weight must be float8_e4m3fn"):
        case.module.load_state_dict(state | {"weight": case.weight}, assign=assign)
    case.module.load_state_dict(state | {"weight": state["weight"].view(torch.uint8)}, assign=assign)
    ops.prepare(case.module)
    assert_right(case, 2)


def test_autocast_does_not_lower_float32s_precision():
    case = LinearCase()
    module, (x,) = case.module, case.inputs(3)
    ops.prepare(module)
    with torch.autocast("cpu", torch.bfloat16):
        results = module(x), ops.fp8_linear(x, module.weight, module.scale, bias=module.bias)
    torch.testing.assert_close(results, (case.expected(x),) * 2, atol=1e-4, rtol=1e-4)


def assigned(module):
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    return module


@both
@pytest.mark.parametrize("change", [copy.deepcopy, assigned])
def test_a_module_with_other_tensors_must_be_prepared_again(make, change):
    case = make()
    ops.prepare(case.module)
    case.module = change(case.module)
    with pytest.raises(EightfoldError, match=r"Call eightfold\.ops\.prepare"):
        assert_right(case, 2)
    ops.prepare(case.module)
    assert_right(case, 2)


def test_weights_are_not_copied():
    codes, scale, _ = encoded(Draw(0, CPU), WIDTH, HIDDEN)
    module = ops.FP8Linear(codes.view(torch.uint8), scale, dtype=torch.float32)
    ops.prepare(module)
    codes.view(torch.uint8).zero_()
    assert not module(torch.ones(HIDDEN)).any()


def test_bad_calls():
    linear, experts = LinearCase(), ExpertsCase()
    no_gate = ExpertsCase(activation=torch.relu)
    ops.prepare(linear.module, experts.module, no_gate.module)
    x, chosen, weights = experts.inputs(3)
    for module, inputs, message in [
        (linear.module, [x[:, 1:]], r"not \[3, 191\]"),
        (linear.module, [x[0, 0]], r"not \[\]"),
        (linear.module, [x.half()], "in torch.float16"),
        (linear.module, [x.to("meta")], "on meta"),
        (experts.module, [x, chosen[:, :1], weights[:, :1]], r"both \[3, 2\]"),
        (experts.module, [x, weights, chosen], "integer experts"),
        (experts.module, [x, chosen.to("meta"), weights], "must be on cpu"),
        (experts.module, [x, chosen + EXPERTS, weights], "from 0 to 3"),
        (experts.module, [x, chosen - EXPERTS, weights], "from 0 to 3"),
        (no_gate.module, [x, chosen, weights], r"activation's result must have shape \[6, 136\]"),
    ]:
        with pytest.raises(EightfoldError, match=message):
            module(*inputs)


def test_bad_modules():
    codes, scale = torch.zeros(2, 8, 4, dtype=FP8), torch.ones(2, 1, 1)
    down = torch.zeros(2, 4, 4, dtype=FP8)
    for make, message in [
        (lambda: ops.FP8Linear(codes, scale), r"must be \[N, K\]"),
        (lambda: ops.FP8Linear(codes[0].float(), scale[0]), "must be float8_e4m3fn"),
        (lambda: ops.FP8Linear(codes[0], scale), "one per 128x128 block"),
        (lambda: ops.FP8Linear(codes[0], scale[0], bias=torch.ones(3)), r"bias must have shape \[8\]"),
        (lambda: ops.FP8Linear(codes[0], scale[0].to("meta")), "scale is on meta"),
        (lambda: ops.FP8Linear(codes[0], scale[0]).double(), "not torch.float64"),
        (lambda: ops.FP8Experts(codes, scale, codes, scale, top_k=1), "gate_up must have shape"),
        (lambda: ops.FP8Experts(codes, scale, down, scale[0], top_k=1), "down_scale must have shape"),
        (lambda: ops.FP8Experts(codes, scale, down, scale, top_k=3), "top_k"),
        (lambda: ops.FP8Experts(codes, scale, down, scale, top_k=1, activation="relu"), "or one of"),
        (lambda: ops.FP8Linear(codes[0], scale[0], dtype="bfloat16"), "a torch.dtype, .* not 'bfloat16'"),
        (lambda: ops.FP8Linear(codes[0], scale[0], torch.ones(8)), "Pass a bias by keyword"),
        (lambda: ops.FP8Linear(codes[0], scale[0], bias=False), "bias must be a tensor or None, not bool"),
        (lambda: ops.FP8Linear(codes[0], 1.0, None), "scale must be a tensor, not float"),
        (lambda: ops.FP8Linear(codes[0], scale[0], 128), "block must be two .* not 128"),
        (lambda: ops.FP8Experts(codes, scale, down, None, top_k=1), "down_scale must be a tensor"),
        (lambda: ops.FP8Experts(codes, scale, down, scale, top_k=1, block=None), "block must .* not None"),
        (lambda: ops.FP8Experts(codes, scale, down, scale, top_k=1, down_block=(1.5, 2)), "down_block must"),
        (lambda: ops.prepare([torch.nn.Linear(2, 2)]), "one in each argument, not a list"),
        (lambda: ops.prepare(torch.nn.Linear(2, 2)), "no FP8Linear"),
        (lambda: ops.prepare(ops.FP8Linear(codes[0], scale[0]).to("meta")), "on meta"),
    ]:
        with pytest.raises(EightfoldError, match=message):
            make()


@pytest.mark.parametrize(("forced", "notices"), [({}, 0), ({"grouped_linear": "reference"}, 1)])
def test_only_a_reference_is_called_slow_and_not_a_fusion_that_gave_way(forced, notices, caplog):
    codes = torch.zeros(2, 256, 256, dtype=torch.uint8)
    scale = torch.ones(2, 2, 2)
    experts = ops.FP8Experts(codes, scale, codes[..., :128], scale[..., :1], top_k=1)
    plan = Plan(absent_device("h100"), forced, unfused={"grouped_gated_linear"}, tuned=False)
    experts.bind(plan)
    assert "unfused" in {binding.kernel.name for binding in plan}
    startup._notice_fallbacks(plan)
    assert caplog.text.count("plain PyTorch") == notices
