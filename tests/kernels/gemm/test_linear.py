from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from eightfold.dispatch import Draw
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import FP8, Quantized, quantize
from eightfold.kernels.common.triton import as_fnuz
from eightfold.kernels.gemm.op import LINEAR
from eightfold.kernels.gemm.tiles import choose_tiling
from tests.support.kernels import TURING, assert_agrees, inputs, kernel_named, linear_problem

# These take any shape.
PORTABLE = ["triton_w8a16", "triton_w8a8", "decode_blas"]
# cuda_sm75 takes up to 128 tokens. cuda_sm90 needs N to be a multiple of 8, and K of 16.
BUT_HOPPER = [*PORTABLE, "cuda_sm75"]
EVERY_KERNEL = [*BUT_HOPPER, "cuda_sm90"]
KERNELS = pytest.mark.parametrize("kernel", EVERY_KERNEL)


def hardware_for(kernel, m):
    """decode_blas takes up to 512 tokens on sm_75 alone."""
    return TURING if kernel == "decode_blas" and m <= 512 else None


def cases(rows):
    """A row is a token count, other parameters, and the kernels that take them: a case for each."""
    return [
        (kernel, m, *parameters)
        for m, *parameters, kernels in rows
        for kernel in kernels
        if kernel != "cuda_sm75" or m <= 128
    ]


def case(kernel, m, n, k, dtype, device, block=(128, 128), **rest):
    """The problem and its inputs, with activations in the form that the kernel takes."""
    form = "fp8" if kernel in ("triton_w8a8", "cuda_sm90") else "float"
    problem = linear_problem(m, n, k, dtype, block, activations=form, **rest)
    return problem, inputs(LINEAR, problem, m, device)


def run_case(kernel, m, n, k, dtype, device, **rest):
    problem, arguments = case(kernel, m, n, k, dtype, device, **rest)
    run_checked(kernel, problem, arguments, device)


def run_checked(kernel, problem, arguments, device):
    hardware = hardware_for(kernel, problem.tokens.low)
    return assert_agrees(LINEAR, problem, device, arguments=arguments, kernel=kernel, hardware=hardware)


@pytest.mark.parametrize(
    ("kernel", "m"), cases((m, EVERY_KERNEL) for m in (1, 2, 3, 16, 17, 33, 72, 129, 257, 1030))
)
def test_any_token_count(kernel, m, device, half):
    run_case(kernel, m, 256, 256, half, device)


RAGGED = [
    (3, 576, 576, EVERY_KERNEL),
    (20, 8500, 192, BUT_HOPPER),
    (3, 2112, 128, EVERY_KERNEL),
    (33, 130, 1368, BUT_HOPPER),
    (5, 77, 203, BUT_HOPPER),
    (200, 77, 203, BUT_HOPPER),
    (520, 200, 136, BUT_HOPPER),
    (2, 1, 1, BUT_HOPPER),
]


@pytest.mark.parametrize(("kernel", "m", "n", "k"), cases(RAGGED))
def test_ragged_shapes(kernel, m, n, k, device, half):
    run_case(kernel, m, n, k, half, device, bias=True)


GRANULARITIES = {
    (200, 400): EVERY_KERNEL,
    (1, 400): EVERY_KERNEL,
    (64, 128): EVERY_KERNEL,
    (1, 128): BUT_HOPPER,
    (24, 64): BUT_HOPPER,
    (128, 256): BUT_HOPPER,
    (128, 192): BUT_HOPPER,
    (8, 25): ["triton_w8a16", "decode_blas"],
}


@pytest.mark.parametrize(
    ("kernel", "m", "block"),
    cases((m, block, kernels) for m in (5, 130, 520) for block, kernels in GRANULARITIES.items()),
    ids=str,
)
def test_every_scale_granularity(kernel, m, block, device, half):
    run_case(kernel, m, 200, 400, half, device, block=block)


def test_one_scale_per_element(device, half):
    run_case("triton_w8a16", 3, 20, 24, half, device, block=(1, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [(128, 128), None], ids=str)
def test_other_dtypes_and_unquantized_weights(dtype, block, device):
    run_case("triton_w8a16", 7, 130, 300, dtype, device, block=block)


@pytest.mark.parametrize("kernel", ["triton_w8a16", "triton_w8a8"])
def test_split_k_is_repeatable_and_clears_its_counters(kernel, device, half):
    problem, arguments = case(kernel, 9, 100, 2100, half, device, bias=True)
    assert choose_tiling(problem, device, kernel == "triton_w8a8").splits > 1
    first = assert_agrees(LINEAR, problem, device, arguments=arguments, kernel=kernel)
    run = kernel_named(LINEAR, kernel, problem, device).build(problem, device)
    assert all(torch.equal(run(*arguments), first) for _ in range(200 if device.is_gpu else 1))
    assert not arrival_counters(device.torch).any()


@pytest.mark.parametrize("kernel", BUT_HOPPER)
def test_column_slices_of_wider_tensors(kernel, device, half):
    def inside_wider(tensor):
        wider = torch.full((len(tensor), tensor.shape[1] + 50), torch.nan, device=tensor.device).to(
            tensor.dtype
        )
        return wider[:, 7 : 7 + tensor.shape[1]].copy_(tensor)

    problem, arguments = case(kernel, 19, 130, 200, half, device)
    x = arguments[0]
    if isinstance(x, Quantized):
        arguments[0] = Quantized(inside_wider(x.codes), x.scale.t().contiguous().t())
    else:
        arguments[0] = inside_wider(x)
    arguments[1] = inside_wider(arguments[1])
    run_checked(kernel, problem, arguments, device)


@KERNELS
def test_zero_rows_and_zero_blocks_give_exact_zeros(kernel, device, half):
    problem, arguments = case(kernel, 5, 256, 256, half, device)
    weight = Draw(1, device.torch).normal(256, 256) / 16
    weight[128:] = 0
    arguments[1:3] = quantize(weight, (128, 128))
    out = run_checked(kernel, problem, arguments, device)
    assert not out[2].any() and not out[:, 128:].any()
    assert out[0, :128].all()


@pytest.mark.parametrize("kernel", PORTABLE)  # the others have no float32
def test_tiny_scales_stay_finite(kernel, device):
    problem, arguments = case(kernel, 5, 128, 256, torch.float32, device)
    arguments[2] *= 1e-23 / arguments[2].max()
    out = run_checked(kernel, problem, arguments, device)
    assert 0 < out.abs().max() < 1e-15


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_finite_code_decodes_exactly(dtype, device):
    problem = linear_problem(1, 256, 128, dtype, (256, 128))
    codes = torch.zeros(256, 128, dtype=torch.uint8, device=device.torch)
    every = torch.arange(256, device=device.torch).to(torch.uint8)
    every[every & 0x7F == 0x7F] = 0
    codes[range(256), [row % 128 for row in range(256)]] = every  # in each byte of a packed word
    ones = torch.ones(1, 128, dtype=dtype, device=device.torch)
    scale = torch.full((1, 1), 0.75, device=device.torch)
    arguments = ones, codes.view(FP8), scale, problem.block
    out = assert_agrees(LINEAR, problem, device, arguments=arguments, kernel="triton_w8a16")
    assert torch.equal(out[0].float(), every.view(FP8).float() * 0.75)


def test_long_sums_are_promoted_out_of_the_fp8_accumulator(device):
    """Left in Hopper's accumulator, a sum of 16,384 positive terms loses the late ones' low bits."""
    problem, arguments = case("triton_w8a8", 130, 64, 16384, torch.float32, device, block=(64, 16384))
    arguments[0] = quantize(Draw(2, device.torch).uniform(0.5, 1, 130, 16384))
    arguments[1] = arguments[1].float().abs().to(FP8)
    assert_agrees(LINEAR, problem, device, arguments=arguments, kernel="triton_w8a8")


@KERNELS
def test_a_nan_row_spoils_no_other(kernel, device, half):
    problem, arguments = case(kernel, 20, 128, 256, half, device)
    run = kernel_named(LINEAR, kernel, problem, device, hardware_for(kernel, 20)).build(problem, device)
    clean = run(*arguments)
    (arguments[0].scale if isinstance(arguments[0], Quantized) else arguments[0])[1:] = torch.nan
    out = run(*arguments)
    assert torch.equal(out[0], clean[0]) and out[1:].isnan().all()


@pytest.mark.parametrize("kernel", [*PORTABLE, "cuda_sm90"])
def test_offsets_past_two_to_the_31(kernel, card, half):
    """70,000 rows of 34,816 outputs also pass the 65,535 limit of grid axis 1."""
    problem, arguments = case(kernel, 70_000, 34_816, 128, half, card)
    out = kernel_named(LINEAR, kernel, problem, card).build(problem, card)(*arguments)
    x = arguments[0]
    arguments[0] = Quantized(x.codes[-600:], x.scale[-600:]) if isinstance(x, Quantized) else x[-600:]
    assert torch.equal(out[-600:], assert_agrees(LINEAR, problem, card, arguments=arguments, kernel=kernel))


def test_fine_blocks_are_left_to_the_weight_only_kernel(device, half):
    w8a8, w8a16 = (kernel for kernel in LINEAR.kernels if kernel.name.startswith("triton_w8"))
    problem = linear_problem(64, 128, 400, half, (128, 16))
    assert any("too fine" in reason for reason in w8a8.objections(problem, device))
    assert w8a16.objections(problem, device) == []
    assert not any(
        "too fine" in reason for reason in w8a8.objections(replace(problem, block=(8, 64)), device)
    )


@pytest.mark.parametrize("bias", [False, True])
def test_decoding_in_several_bands(bias, device, half, monkeypatch):
    monkeypatch.setattr("eightfold.kernels.gemm.decode_blas._BAND_BYTES", 2**16)
    run_case("decode_blas", 520, 300, 200, half, device, bias=bias)


@triton.jit
def convert(Codes):
    tl.store(Codes + tl.arange(0, 256), as_fnuz(tl.load(Codes + tl.arange(0, 256))))


def test_fnuz_bytes_are_exactly_half_of_every_code(device):
    every = torch.arange(256).to(torch.uint8)
    converted = every.to(device.torch, copy=True)
    convert[(1,)](converted)
    doubled = 2 * converted.cpu().view(torch.float8_e4m3fnuz).float()
    torch.testing.assert_close(doubled, every.view(FP8).float(), rtol=0, atol=0, equal_nan=True)
