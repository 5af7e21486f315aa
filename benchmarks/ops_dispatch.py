"""Host time that `eightfold.ops` adds to a call, in microseconds.

    python benchmarks/ops_dispatch.py

It runs on the CPU. Each prepared module is bound as on an H100, and every kernel is replaced by a function
that returns a stored result. What remains is the checks, the choice of a bucket, the views and the chain.
Launching the kernels comes on top, and so does sorting the experts' pairs, which is work for the device.
With a GPU, a second table has the host time of whole calls, launches included, beside a bfloat16 `nn.Linear`.
"""

import platform
import timeit
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from eightfold import ops
from eightfold.dispatch import Draw, Plan, Run
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.on_demand import bind_on_demand
from eightfold.kernels.gemm.op import LINEAR, LinearProblem, bucket_of
from eightfold.ops.prepared import PreparedModule

HIDDEN = 2048
WIDTH = 768
EXPERTS = 16
TOP_K = 8
CALLS = 2000
LAUNCHES = 40  # few enough calls that the queue of launches never fills


def microseconds(call: Callable[[], object]) -> float:
    """The best of many short rounds, which leaves out what other processes took."""
    return min(timeit.repeat(call, number=CALLS, repeat=20)) / CALLS * 1e6


def returning(result: object) -> Run:
    return lambda *_: result


def zero_weight(*shape: int) -> tuple[Tensor, Tensor]:
    *experts, n, k = shape
    return torch.zeros(shape, dtype=torch.uint8), torch.ones(*experts, n // 128, k // 128)


def zero_experts() -> ops.FP8Experts:
    weights = *zero_weight(EXPERTS, 2 * WIDTH, HIDDEN), *zero_weight(EXPERTS, HIDDEN, WIDTH)
    return ops.FP8Experts(*weights, top_k=TOP_K)


def time_module(module: PreparedModule, x: Tensor, *routing: Tensor) -> float:
    plan = Plan(absent_device("h100"))
    chains = module.bind(plan)
    out = x.flatten(0, -2)
    for binding in plan:
        is_grouped = binding.op.name.startswith("grouped")
        binding.run = returning(out.repeat(TOP_K, 1) if is_grouped else out)
    module.install(chains, plan)
    return microseconds(partial(module, x, *routing))


def time_experts(x: Tensor) -> float:
    module = zero_experts()
    inputs = module.usual_inputs(len(x), Draw(0, x.device))[0]
    # As on a GPU, where the sorted pairs are not checked.
    sorted_pairs = (torch.empty(0, device="meta"),) * 2
    with mock.patch("eightfold.ops.modules.sort_pairs", returning(sorted_pairs)):
        return time_module(module, *inputs)


def time_function(x: Tensor) -> float:
    weight, scale = zero_weight(HIDDEN, HIDDEN)
    problem = LinearProblem(dtype=x.dtype, tokens=bucket_of(len(x)), n=HIDDEN, k=HIDDEN, block=(128, 128))
    with mock.patch.object(bind_on_demand(LINEAR, problem, x.device), "run", lambda *_: x.new_empty(x.shape)):
        return microseconds(lambda: ops.fp8_linear(x, weight, scale))


def microseconds_to_launch(module: torch.nn.Module, *inputs: Tensor) -> float:
    call = partial(module, *inputs)
    return min(timeit.repeat(call, torch.cuda.synchronize, number=LAUNCHES, repeat=20)) / LAUNCHES * 1e6


def whole_calls() -> dict[str, Callable[[Tensor], float]]:
    plain = torch.nn.Linear(HIDDEN, HIDDEN, bias=False, device="cuda", dtype=torch.bfloat16)
    linear = ops.FP8Linear(*zero_weight(HIDDEN, HIDDEN)).cuda()
    experts = zero_experts().cuda()
    direct = ops.FP8Linear(linear.weight, linear.scale)
    ops.prepare(linear, experts)
    ops.prepare(direct, graphs=False)

    def launch_experts(x: Tensor) -> float:
        return microseconds_to_launch(experts, *experts.usual_inputs(len(x), Draw(0, experts.device))[0])

    return {
        "nn.Linear, x [M, K]": lambda x: microseconds_to_launch(plain, x.cuda()),
        "FP8Linear, x [M, K]": lambda x: microseconds_to_launch(linear, x.cuda()),
        "FP8Linear, no graphs": lambda x: microseconds_to_launch(direct, x.cuda()),
        "FP8Experts": launch_experts,
    }


def print_table(title: str, cases: dict[str, Callable[[Tensor], float]]) -> None:
    print(f"{title:24}{'M = 1':>8}{'M = 256':>10}")
    for name, measure in cases.items():
        few, many = (measure(torch.zeros(tokens, HIDDEN, dtype=torch.bfloat16)) for tokens in (1, 256))
        print(f"{name:24}{few:8.1f}{many:10.1f}")


def without_kernels() -> dict[str, Callable[[Tensor], float]]:
    linear = ops.FP8Linear(*zero_weight(HIDDEN, HIDDEN))
    return {
        "FP8Linear, x [M, K]": lambda x: time_module(linear, x),
        "FP8Linear, x [M, 1, K]": lambda x: time_module(linear, x[:, None]),
        "FP8Experts": time_experts,
        "fp8_linear": time_function,
    }


@torch.inference_mode()
def main() -> None:
    print(f"{platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}")
    print_table("Without kernels", without_kernels())
    if torch.cuda.is_available():
        print_table("With their launches", whole_calls())


if __name__ == "__main__":
    main()
