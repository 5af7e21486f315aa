"""The trial of one kernel on one problem. It runs in a child process, because the kernel may crash."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from eightfold.dispatch.draw import Draw
from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import Bucket, Kernel, Op, Problem, Run
from eightfold.dispatch.trial.ahead_of_time import compiling_for
from eightfold.dispatch.trial.check import check, disagreement
from eightfold.dispatch.trial.compare import map_tensors, same_bits, tensors_in
from eightfold.dispatch.trial.verdicts import Verdict

_MAX_TOKENS = 1024


class Job(NamedTuple):
    op: Op
    kernel: Kernel
    problem: Problem
    device: Device
    seed: int = 0
    stopwatch: Callable[["Job"], Sequence[float]] | None = (
        None  # if set, the job is timed with it, not checked
    )

    @property
    def op_name(self) -> str:
        """The name by which users know the op for this problem."""
        return self.op.named_for(self.problem).name

    @property
    def tolerance(self) -> float:
        return self.op.tolerance(self.problem, self.kernel.takes_fp8)

    def inputs(self, tokens: int, draw: Draw) -> tuple[Any, ...]:
        return self.op.make_inputs(self.problem, tokens, self.kernel.takes_fp8, draw)


def token_counts(bucket: Bucket) -> list[int]:
    """The bucket's two edges, and odd and even token counts between them. The last count is odd."""
    low = bucket.low
    high = bucket.high or _MAX_TOKENS
    odd_middle = min(low + 32, (low + high) // 2) | 1
    return list(dict.fromkeys([low, low + 1, high, high - 1, odd_middle]))


def compile_only(job: Job) -> Verdict:
    """Needs no GPU. What it compiles stays in Triton's cache, where `run_trial` finds it."""
    arguments = job.inputs(job.problem.tokens.low, Draw(0, torch.device("meta")))
    with compiling_for(job.device) as binaries:
        job.kernel.build(job.problem, job.device)(*arguments)
    needed = max((binary.shared_memory for binary in binaries), default=0)
    if needed > job.device.shared_memory:
        return Verdict(
            f"needs {needed:,} bytes of shared memory, and the card has {job.device.shared_memory:,}"
        )
    instructions = sorted(set().union(*(binary.matrix_instructions for binary in binaries)))
    return Verdict(matrix_instructions=" ".join(instructions))


def run_trial(job: Job, kernel_timeout: Callable[[], AbstractContextManager[None]]) -> Verdict:
    """`kernel_timeout` surrounds each run of the kernel itself, and waits for the device at the end."""
    draw = Draw(job.seed, job.device.torch)
    kernel = job.kernel.build(job.problem, job.device)

    def run(*arguments: Any) -> Any:
        with kernel_timeout():
            return kernel(*arguments)

    for tokens in token_counts(job.problem.tokens):
        result, fault = check(job.op, run, job.inputs(tokens, draw), job.tolerance)
        if fault:
            return Verdict(f"at {tokens} tokens, {fault}")

    earlier = map_tensors(torch.clone, result)
    capturable = True
    # Also at the lowest token count, for which kernels often have a special path.
    for count in (tokens, job.problem.tokens.low):
        arguments = job.inputs(count, draw)
        with kernel_timeout():
            capturable &= _runs_without_sync(kernel, arguments, job.device)
        if not same_bits(result, earlier):
            return Verdict("a call overwrites the result of the call before")
        if capturable and job.device.is_gpu:
            fault = _replay_fault(job, kernel, arguments, partial(job.inputs, count, draw), kernel_timeout)
            if fault:
                return Verdict(f"in a CUDA graph, {fault}")
    return Verdict(capturable=capturable)


def _runs_without_sync(run: Run, arguments: tuple[Any, ...], device: Device) -> bool:
    """A kernel that synchronizes with the GPU may be correct, but a CUDA graph cannot capture it."""
    if not device.is_gpu:
        run(*arguments)
        return True
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(*arguments)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


class NotCapturable(Exception):
    """A capture failed. That leaves PyTorch's CUDA state unfit for further trials."""


def _replay_fault(
    job: Job,
    run: Run,
    arguments: tuple[Any, ...],
    new_inputs: Callable[[], tuple[Any, ...]],
    kernel_timeout: Callable[[], AbstractContextManager[None]],
) -> str | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with kernel_timeout(), torch.cuda.graph(graph):
            result = run(*arguments)
    except RuntimeError as error:
        if "captur" not in str(error):
            raise
        raise NotCapturable from error

    for _ in range(2):  # the second replay exposes any state that the first did not reset
        fresh = new_inputs()
        for target, source in zip(tensors_in(arguments), tensors_in(fresh), strict=True):
            target.copy_(source)
        for tensor in tensors_in(result):
            tensor.view(torch.uint8).fill_(0xFF)
        with kernel_timeout():
            graph.replay()
        if fault := disagreement(job.op, result, arguments, fresh, job.tolerance):
            return fault
    return None
