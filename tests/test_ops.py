"""The public `eightfold.ops`."""

import pytest
import torch

from eightfold import EightfoldError, ops
from eightfold.dispatch import Draw
from eightfold.dispatch.trial.compare import mismatch
from eightfold.kernels.common.fp8 import FP8


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Draw(0, torch.device(request.param))


def decoded(codes, scale, block):
    """The format's definition, element by element."""
    rows, columns = (torch.arange(size, device=codes.device) for size in codes.shape)
    return codes.float() * scale[rows[:, None] // block[0], columns[None, :] // block[1]]


def operands(draw, m=5, n=200, k=300):
    weight = draw.normal(n, k) * draw.uniform(0.1, 3, n, 1) / k**0.5
    return draw.activations(m, k, torch.bfloat16), *ops.quantize_fp8(weight, (128, 128))


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 300), (7, 11), (1000, 1000)], ids=str)
def test_quantize_round_trip(block, draw):
    t = draw.activations(130, 300, torch.float32)
    codes, scale = ops.quantize_fp8(t, block)
    assert codes.dtype == FP8 and scale.shape == (-(-130 // block[0]), -(-300 // block[1]))
    assert codes.float().abs().max() == 448
    torch.testing.assert_close(decoded(codes, scale, block), t, rtol=2**-4, atol=float(scale.max()) / 1000)


def test_fp8_linear_with_leading_axes_and_bias(draw):
    x, weight, scale = operands(draw, m=6)
    bias = draw.normal(200).bfloat16()
    expected = (x.float() @ decoded(weight, scale, (128, 128)).T + bias).bfloat16()
    out = ops.fp8_linear(x.view(2, 3, 300), weight, scale, bias=bias)
    assert mismatch(out, expected.view(2, 3, 200), 0.01) is None


def test_many_rows_stay_within_activation_quantization_error(draw):
    x, weight, scale = operands(draw, m=100)
    expected = x.float() @ decoded(weight, scale, (128, 128)).T
    assert (ops.fp8_linear(x, weight, scale) - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1)], ids=str)
def test_per_tensor_and_per_row_scales(shape, draw):
    x, weight, _ = operands(draw)
    scale = draw.uniform(0.003, 0.009, *shape).bfloat16()
    expected = (x.float() @ (weight.float() * scale.float().view(-1, 1)).T).bfloat16()
    assert mismatch(ops.fp8_linear(x, weight, scale, block=None), expected, 0.01) is None


def test_scaled_mm_takes_scales_with_any_strides(draw):
    x, weight, scale = operands(draw, m=33)
    xq, x_scale = ops.quantize_fp8(x)
    expected = (decoded(xq, x_scale, (1, 128)) @ decoded(weight, scale, (128, 128)).T).half()
    for layout in (x_scale, x_scale.T.contiguous().T, x_scale.repeat_interleave(2, dim=1)[:, ::2]):
        assert (
            mismatch(ops.scaled_mm(xq, layout, weight, scale, out_dtype=torch.half), expected, 0.01) is None
        )


def test_transposed_inputs(draw):
    x, weight, scale = operands(draw)
    transposed = (tensor.T.contiguous().T for tensor in (x, weight, scale))
    assert torch.equal(ops.fp8_linear(*transposed), ops.fp8_linear(x, weight, scale))


def test_zero_rows(draw):
    x, weight, scale = operands(draw)
    xq, x_scale = ops.quantize_fp8(x[:0])
    assert (xq.shape, x_scale.shape) == ((0, 300), (0, 3))
    assert (
        ops.fp8_linear(x[:0], weight, scale).shape
        == ops.scaled_mm(xq, x_scale, weight, scale).shape
        == (0, 200)
    )


def test_opcheck(draw):
    x, weight, scale = operands(draw)
    xq, x_scale = ops.quantize_fp8(x)
    torch.library.opcheck(ops.quantize_fp8, (x,))
    torch.library.opcheck(ops.quantize_fp8, (x, (2, 128)))
    for op, arguments in (
        (ops.fp8_linear, (x, weight, scale)),
        (ops.scaled_mm, (xq, x_scale, weight, scale)),
    ):
        # The schema test calls allclose on its inputs, which torch lacks for FP8, so it gets them as bytes.
        torch.library.opcheck(op, tuple(t.view(torch.uint8) if t.dtype == FP8 else t for t in arguments))
        others = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(op, arguments, test_utils=others)


def both_forms(x, weight, scale):
    return ops.fp8_linear(x, weight, scale), ops.scaled_mm(*ops.quantize_fp8(x), weight, scale)


def test_torch_compile(draw):
    backend = "inductor" if draw.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(both_forms, fullgraph=True, dynamic=True, backend=backend)
    for m in (5, 33):
        arguments = operands(draw, m)
        assert all(map(torch.equal, compiled(*arguments), both_forms(*arguments)))


@pytest.mark.parametrize("m", [1, 33])
def test_graph_capture(m, gpu):
    draw = Draw(0, gpu.torch)
    x, weight, scale = operands(draw, m, k=2048)
    both_forms(x, weight, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both_forms(x, weight, scale)
    for _ in range(3):
        x.copy_(draw.normal(*x.shape))
        graph.replay()
        assert all(map(torch.equal, captured, both_forms(x, weight, scale)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, s: ops.fp8_linear(x, w.float(), s), "weight must be float8_e4m3fn"),
        (lambda x, w, s: ops.fp8_linear(x, w.view(torch.float8_e4m3fnuz), s), "not torch.float8_e4m3fnuz"),
        (lambda x, w, s: ops.fp8_linear(x[:, 1:], w, s), r"\[5, 299\] and \[200, 300\]"),
        (lambda x, w, s: ops.fp8_linear(x, w, s.T), r"must have shape \[2, 3\], not \[3, 2\]"),
        (lambda x, w, s: ops.fp8_linear(x, w, s, None), "needs 1 or 200 entries"),
        (lambda x, w, s: ops.fp8_linear(x, w, s, (0, 128)), "two positive sizes"),
        (lambda x, w, s: ops.fp8_linear(x.int(), w, s), "x must be bfloat16"),
        (lambda x, w, s: ops.fp8_linear(x, w, s, bias=s), "bias must have shape"),
        (lambda x, w, s: ops.scaled_mm(x.to(FP8), s, w, s), r"x_scale must have shape \[5, 3\]"),
        (lambda x, w, s: ops.quantize_fp8(x[None], (128, 128)), "pass a 2-D tensor"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(EightfoldError, match=message):
        call(*operands(Draw(0, torch.device("cpu"))))


def test_parameters_may_be_inputs_but_there_is_no_gradient():
    x, weight, scale = operands(Draw(0, torch.device("cpu")))
    bias = torch.nn.Parameter(torch.ones(200))

    def layer(x):
        x = x + bias[0].bfloat16()
        return ops.fp8_linear(x, weight, scale, (128, 128), bias) + both_forms(x, weight, scale)[1]

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    for function in (layer, compiled):
        with pytest.raises(EightfoldError, match="no gradients"):
            function(x).sum().backward()
