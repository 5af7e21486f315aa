from itertools import product

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.trial.compare import same_bits
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.kernels.moe.combine.op import COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE, CombineProblem
from eightfold.kernels.moe.op import GROUPED_LINEAR, GroupedProblem
from eightfold.kernels.moe.router.op import sort_pairs
from tests.support.kernels import assert_agrees, inputs, kernel_named

WEIGHT_ONLY = ["triton_w8a16", "cuda_sm75"]
# These need FP8 weights, and leave steps of a few tokens to the others.
FP8_ACTIVATIONS = ["triton_w8a8", "cuda_sm90"]
KERNELS = pytest.mark.parametrize("kernel", WEIGHT_ONLY + FP8_ACTIVATIONS)


def problem_for(tokens, dtype, **changes):
    usual = {
        "n": 136,
        "k": 328,
        "block": (128, 128),
        "experts": 5,
        "top_k": 2,
        "x_per_token": True,
        "weighted": False,
    }
    return GroupedProblem(dtype=dtype, tokens=BUCKETS[bucket_index(tokens)], **usual | changes)


def ragged_k(kernel):
    """Ends in a short scale block. cuda_sm90 needs a multiple of 16."""
    return 336 if kernel == "cuda_sm90" else 328


@pytest.mark.parametrize(
    ("kernel", "tokens"), [*product(WEIGHT_ONLY, [1, 33, 257]), *product(FP8_ACTIVATIONS, [33, 257])]
)
def test_any_token_count(kernel, tokens, device, half):
    problem = problem_for(tokens, half, k=ragged_k(kernel))
    assert_agrees(GROUPED_LINEAR, problem, device, tokens=tokens, kernel=kernel)


RAGGED = [
    ({"x_per_token": False, "weighted": True, "block": (1, 328)}, [*WEIGHT_ONLY, "triton_w8a8"]),
    ({"block": None, "weighted": True, "top_k": 1, "n": 46, "k": 75}, WEIGHT_ONLY),
    ({"block": (64, 128), "n": 384, "k": 192}, WEIGHT_ONLY + FP8_ACTIVATIONS),
    ({"experts": 37, "top_k": 7, "n": 16, "k": 1368, "block": (16, 1368)}, [*WEIGHT_ONLY, "triton_w8a8"]),
]


@pytest.mark.parametrize(
    ("kernel", "changes"), [(kernel, changes) for changes, kernels in RAGGED for kernel in kernels], ids=str
)
def test_ragged_shapes(kernel, changes, device, half):
    assert_agrees(GROUPED_LINEAR, problem_for(45, half, **changes), device, tokens=45, kernel=kernel)


@KERNELS
@pytest.mark.parametrize("choices", [[4] * 66, [0, 1, 2, 3] + [4] * 62], ids=["one expert", "most tiles"])
def test_uneven_routing(kernel, choices, device, half):
    problem = problem_for(33, half, k=ragged_k(kernel))
    takes_fp8 = kernel_named(GROUPED_LINEAR, kernel, problem, device).takes_fp8
    arguments = inputs(GROUPED_LINEAR, problem, 33, device, takes_fp8)
    arguments[4:6] = sort_pairs(torch.tensor(choices, device=device.torch), 5)
    assert_agrees(GROUPED_LINEAR, problem, device, arguments=arguments, kernel=kernel)


@pytest.mark.parametrize("kernel", ["triton_w8a16", "triton_w8a8", "cuda_sm75", "cuda_sm90", "stream_w8a16"])
@pytest.mark.parametrize("own", [range(2, 4), range(1, 2)], ids=["two of five", "one with no token"])
def test_a_ranks_own_experts(kernel, own, device, half):
    tokens, dtype = (9, torch.bfloat16) if kernel == "stream_w8a16" else (33, half)
    problem = problem_for(tokens, dtype, n=128, k=256)
    takes_fp8 = kernel_named(GROUPED_LINEAR, kernel, problem, device).takes_fp8
    x, weight, scale, block, order, starts, *rest = inputs(GROUPED_LINEAR, problem, tokens, device, takes_fp8)
    whole = GROUPED_LINEAR.reference(x, weight, scale, block, order, starts, *rest)
    weight, scale, starts = (
        weight[own.start : own.stop],
        scale[own.start : own.stop],
        starts[own.start : own.stop + 1],
    )
    arguments = x, weight, scale, block, order, starts, *rest
    out = assert_agrees(GROUPED_LINEAR, problem, device, arguments=arguments, kernel=kernel)
    listed = order[starts[0] : starts[-1]].long()
    assert (~out.isnan().any(1)).sum() == len(listed)
    assert (out - whole)[listed].float().norm() <= 0.02 * whole[listed].float().norm()


@KERNELS
def test_stacked_experts_past_two_to_the_31(kernel, card, half):
    problem = problem_for(4096, half, experts=258, n=2048, k=4096)
    chosen = kernel_named(GROUPED_LINEAR, kernel, problem, card)
    x, weight, scale, block, order, starts, *_ = inputs(GROUPED_LINEAR, problem, 600, card, chosen.takes_fp8)
    run, empty = chosen.build(problem, card), problem.experts - len(weight)
    far = (torch.cat([part.new_zeros(empty, *part.shape[1:]), part]) for part in (weight, scale, starts))
    far_weight, far_scale, far_starts = far
    assert far_weight[:-1].numel() > 2**31
    assert same_bits(
        run(x, far_weight, far_scale, block, order, far_starts), run(x, weight, scale, block, order, starts)
    )


@KERNELS
def test_pairs_whose_results_pass_two_to_the_31(kernel, card, half):
    tokens, problem = 65_537, problem_for(4096, half, n=4104, k=128, top_k=8)
    chosen = kernel_named(GROUPED_LINEAR, kernel, problem, card)
    x, weight, scale, block, order, starts, *_ = inputs(
        GROUPED_LINEAR, problem, tokens, card, chosen.takes_fp8
    )
    run = chosen.build(problem, card)
    out = run(x, weight, scale, block, order, starts)
    experts = torch.bucketize(order.argsort()[-8:], starts, right=True) - 1
    last = type(x)(*(part[-1:] for part in x)) if chosen.takes_fp8 else x[-1:]
    assert out.numel() > 2**31
    assert same_bits(out[-8:], run(last, weight, scale, block, *sort_pairs(experts, 5)))


@pytest.mark.parametrize(("width", "top_k", "shared"), [(46, 1, True), (1368, 8, False)])
def test_combine(width, top_k, shared, device, half):
    problem = CombineProblem(dtype=half, width=width, top_k=top_k, shared=shared)
    assert_agrees(COMBINE, problem, device, tokens=70_000 if device.is_gpu and shared else 5)


@pytest.mark.parametrize("op", [COMBINE, COMBINE_NORM, COMBINE_NORM_QUANTIZE], ids=lambda op: op.name)
@pytest.mark.parametrize("width", [2048, 1030])
def test_a_gate_on_the_shared_expert(op, width, device, half):
    problem = CombineProblem(dtype=half, width=width, top_k=3, shared=True, gated=True)
    assert_agrees(op, problem, device, tokens=5)


def test_a_trial_has_an_idle_expert_and_is_small_for_any_model():
    problem = problem_for(16, torch.bfloat16, experts=256, top_k=8, n=4096, k=7168)
    assert GROUPED_LINEAR.make_inputs(problem, 16, False, Draw(0, torch.device("meta")))[1].nbytes <= 2**27
    starts = GROUPED_LINEAR.make_inputs(
        problem_for(16, torch.float32), 16, False, Draw(0, torch.device("cpu"))
    )[5]
    assert starts[1] == starts[2] and starts[-1] == 32
