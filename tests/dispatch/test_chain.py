"""How a layer's stages are covered with kernels."""

import random

import pytest
import torch

import eightfold
from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.chain import Call, Section, Stage
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.trial.compare import mismatch
from eightfold.kernels.attention.op import ATTENTION, ATTENTION_QUANTIZE, AttentionProblem
from eightfold.kernels.common.fp8 import GROUP
from eightfold.kernels.fusions import FUSIONS, bind_chain
from eightfold.kernels.gemm.op import LINEAR
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    ADD_NORM_QUANTIZE,
    QUANTIZE,
    SILU_MUL,
    SILU_MUL_QUANTIZE,
    NormProblem,
    QuantizeProblem,
    SiluProblem,
)
from tests.support.kernels import linear_problem
from tests.support.stored import plan_on

pytestmark = pytest.mark.usefixtures("own_kernels")

H100, BF16 = absent_device("h100"), torch.bfloat16
DECODE, PREFILL = 4, 2048


def mlp(tokens):
    """Qwen3-8B's, with the norm before it."""
    return [
        Stage(ADD_NORM, NormProblem(dtype=BF16, width=4096), ("hidden", "residual"), ("normed", "residual")),
        Stage(LINEAR, linear_problem(tokens, 24576, 4096, BF16), ("normed",), ("gate_up",)),
        Stage(SILU_MUL, SiluProblem(dtype=BF16, width=12288), ("gate_up",), ("gated",)),
        Stage(LINEAR, linear_problem(tokens, 4096, 12288, BF16), ("gated",), ("hidden",)),
    ]


def covered(nodes, plan=None, **forced):
    chain = bind_chain(plan or Plan(H100, forced), nodes, ("hidden", "residual"), "hidden")
    return " ".join(link.stage.op.name if link.stage else "call" for link in chain.links())


def test_the_longest_fusion_with_a_kernel_serves():
    assert covered(mlp(DECODE)) == "norm_gated_linear linear"
    assert covered(mlp(PREFILL)) == "add_norm_quantize gated_linear_quantize linear"
    assert covered(mlp(PREFILL), Plan(absent_device("a100"))) == "add_norm linear silu_mul linear"


def test_fusions_are_listed_longest_first():
    lengths = [len(fusion.ops) for fusion in FUSIONS]
    assert lengths == sorted(lengths, reverse=True)


@pytest.mark.parametrize(
    ("op", "tokens", "expected"),
    [
        ("quantize", PREFILL, "add_norm quantize linear silu_mul quantize linear"),
        ("quantize", DECODE, "norm_gated_linear linear"),  # which has no such stage
        ("add_norm", DECODE, "add_norm gated_linear linear"),
        ("silu_mul", DECODE, "norm_linear silu_mul linear"),
        ("silu_mul_quantize", PREFILL, "add_norm_quantize linear silu_mul_quantize linear"),
        ("norm_linear", DECODE, "norm_linear silu_mul linear"),
        ("gated_linear", DECODE, "add_norm gated_linear linear"),
    ],
)
def test_a_fusion_gives_way_to_a_forced_or_registered_kernel(op, tokens, expected):
    assert covered(mlp(tokens), **{op: "reference"}) == expected
    eightfold.register_kernel(op, "mine", eightfold.reference(op))
    assert covered(mlp(tokens)) == expected


@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
def test_a_kernel_that_declines_everything_changes_nothing(model, real_configs):
    def served():
        plan = plan_on("h100", real_configs / model, hf_overrides={"num_hidden_layers": 2})
        return {(binding.op.name, binding.problem, binding.kernel.name) for binding in plan}

    before = served()
    for op in {op for op, _, _ in before} | {"add_norm", "quantize", "silu_mul", "combine"}:
        eightfold.register_kernel(op, "shy", eightfold.reference(op), lambda *_: ["not today"])
    assert served() == before


def test_a_forced_quantize_is_bound_on_an_h100(real_configs):
    plan = plan_on("h100", real_configs / "qwen3-8b", kernel="quantize=reference")
    quantizing = {(b.op.name, b.kernel.name) for b in plan if "quantize" in b.op.name}
    assert {pair for pair in quantizing if pair[1] != "unfused"} == {("quantize", "reference")}
    assert "would bypass your quantize kernel" in plan.table(verbose=True)


def test_a_fusion_that_is_not_used_does_not_cost_the_graphs(real_configs):
    plan = plan_on("h100", real_configs / "qwen3-8b", compilation_config={"fuse_attn_quant": False})
    assert "unfused" in plan.table(verbose=True) and all(binding.capturable for binding in plan)


def test_the_order_in_which_chains_are_bound_means_nothing():
    alone = {tokens: covered(mlp(tokens)) for tokens in (1, 16, 17, 100, 300, 2048)}
    for seed in range(3):
        plan, order = Plan(H100), random.Random(seed).sample(list(alone), len(alone))
        assert {tokens: covered(mlp(tokens), plan) for tokens in order} == alone


def test_no_fusion_reaches_across_a_call():
    norm, *rest = mlp(DECODE)
    assert (
        covered([norm, Call(torch.clone, ("normed",), ("normed",)), *rest])
        == "add_norm call gated_linear linear"
    )


def test_no_fusion_drops_a_value_that_is_read_later():
    nodes = [*mlp(PREFILL), Call(torch.add, ("hidden", "normed"), ("hidden",))]
    assert covered(nodes) == "add_norm quantize gated_linear_quantize linear call"


def test_a_sections_input_is_quantized_before_it():
    norm, *rest = mlp(PREFILL)
    section = Section(rest, lambda chain, x: chain(x), ("normed",), ("hidden",))
    assert covered([norm, section]) == "add_norm_quantize gated_linear_quantize linear"


@pytest.mark.parametrize(
    ("fusion", "op", "problem"),
    [
        (ADD_NORM_QUANTIZE, ADD_NORM, NormProblem(dtype=BF16, width=200)),
        (SILU_MUL_QUANTIZE, SILU_MUL, SiluProblem(dtype=BF16, width=200)),
        (
            ATTENTION_QUANTIZE,
            ATTENTION,
            AttentionProblem(dtype=BF16, heads=5, kv_heads=1, head_size=40, decode_only=True),
        ),
    ],
)
def test_a_fusion_falls_back_on_its_parts(fusion, op, problem):
    outputs = ("y", "residual") if op is ADD_NORM else ("y",)
    nodes = [
        Stage(op, problem, ("arguments",), outputs, lambda arguments: arguments),
        Stage(QUANTIZE, QuantizeProblem(dtype=BF16, width=200), ("y",), ("y",), lambda y: (y, (1, GROUP))),
        Call(lambda *results: results if results[1:] else results[0], outputs, ("results",)),
    ]
    plan, chains = Plan(CPU), []
    plan.settle(lambda plan: chains.append(bind_chain(plan, nodes, ("arguments",), "results")), trials=None)
    assert {binding.op.name for binding in plan} == {op.name, "quantize"}
    arguments = fusion.make_inputs(problem, 5, False, Draw(0, CPU.torch))
    assert mismatch(chains[-1](arguments), fusion.reference(*arguments), 0) is None
