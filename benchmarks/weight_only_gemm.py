"""Weight-only FP8 GEMM at up to 16 tokens, beside Marlin on the same inputs in the same run.

python benchmarks/weight_only_gemm.py [--arch sm_80] [--vllm FOLDER]

FOLDER holds `_C_stable_libtorch.abi3.so` and `scalar_type.py` from a vLLM 0.33 wheel. Calls are replayed in a
CUDA graph over copies of the weight that total 300 MB, so none is read from L2. Each result is checked.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import microseconds, settled_plan
from torch import Tensor

from eightfold.dispatch import Draw
from eightfold.dispatch.cards import find_device
from eightfold.dispatch.compare import mismatch
from eightfold.kernels.linear import BUCKETS, LINEAR, LinearProblem, bucket_index

# (N, K): DeepSeek-R1's at eight ranks, two small ones, and Qwen3-8B's.
DEEPSEEK = [(2112, 7168), (3072, 1536), (7168, 2048), (4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]
QWEN = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
PROBLEMS = [(1, *shape) for shape in [*DEEPSEEK, (256, 128), (16384, 1024), *QWEN]] + [(16, *s) for s in QWEN]

Call = Callable[[Tensor], Tensor]


def checked_time(call: Call, weight: Tensor, expected: Tensor) -> float:
    if fault := mismatch(call(weight), expected, 0.02):
        raise SystemExit(f"wrong result: {fault}")
    return microseconds(
        [partial(call, weight.clone()) for _ in range(min(300 * 10**6 // weight.nbytes + 1, 200))]
    )


def marlin(x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Call, Tensor]:
    """The call, and the weight in Marlin's layout."""
    from scalar_type import scalar_types

    (m, k), n = x.shape, len(weight)
    packed = torch.ops._C.gptq_marlin_repack(weight.view(torch.int32).T.contiguous(), k, n, 8, False)
    # Its decoder leaves the exponent bias to the scales. It shuffles them too, but only within a block.
    bias = 2.0 ** (120 if x.dtype == torch.bfloat16 else 8)
    scales = (scale.T.repeat_interleave(128, dim=1)[:, :n] * bias).to(x.dtype).contiguous()
    locks = torch.zeros(1024, dtype=torch.int32, device=x.device)
    rest = None, scales, None, None, None, locks, scalar_types.float8_e4m3fn.id, m, n, k, False, True, False
    return lambda weight: torch.ops._C.marlin_gemm(x, None, weight, *rest), packed


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--arch")
    parser.add_argument("--vllm", type=Path)
    flags = parser.parse_args()
    if flags.vllm:
        sys.path.append(str(flags.vllm))
        torch.ops.load_library(flags.vllm / "_C_stable_libtorch.abi3.so")
    device = find_device("cuda", flags.arch)
    dtype = torch.bfloat16 if device.has_bf16 else torch.float16
    problems = [
        LinearProblem(dtype=dtype, tokens=BUCKETS[bucket_index(m)], n=n, k=k, block=(128, 128))
        for m, n, k in PROBLEMS
    ]
    plan = settled_plan(device, lambda plan: [plan.bind(LINEAR, problem) for problem in problems])

    print(f"{device}, microseconds a call\n{'M':>3}{'N':>7}{'K':>7}  {'kernel':<14}{'ours':>7}{'Marlin':>8}")
    ratios = []
    for (m, n, k), problem in zip(PROBLEMS, problems, strict=True):
        binding = plan.bind(LINEAR, problem)
        x, weight, scale, *rest = LINEAR.make_inputs(problem, m, False, Draw(0, device.torch))
        expected = LINEAR.reference(x, weight, scale, *rest)
        ours = checked_time(lambda w: binding.run(x, w, scale, *rest), weight, expected)  # noqa: B023
        theirs = checked_time(*marlin(x, weight, scale), expected) if flags.vllm else float("nan")
        ratios.append(theirs / ours)
        print(f"{m:>3}{n:>7}{k:>7}  {binding.kernel.name:<14}{ours:>7.2f}{theirs:>8.2f}")
    if flags.vllm:
        mean = statistics.geometric_mean(ratios)
        print(f"Marlin's time over ours: geometric mean {mean:.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
