"""The trial of one kernel on one problem. It runs in a child process, which the kernel may bring down."""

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

_MOST_TOKENS = 1024


class Job(NamedTuple):
    op: Op
    kernel: Kernel
    problem: Problem
    device: Device
    seed: int = 0
    stopwatch: Callable[["Job"], Sequence[float]] | None = None  # for a job that is to be timed

    @property
    def tolerance(self) -> float:
        return self.op.tolerance(self.problem, self.kernel.takes_fp8)

    def inputs(self, tokens: int, draw: Draw) -> tuple[Any, ...]:
        return self.op.make_inputs(self.problem, tokens, self.kernel.takes_fp8, draw)


def token_counts(bucket: Bucket) -> list[int]:
    """Both edges, and odd and even counts between. The last is odd."""
    low, high = bucket.low, bucket.high or _MOST_TOKENS
    return list(dict.fromkeys([low, low + 1, high, high - 1, min(low + 32, (low + high) // 2) | 1]))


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


def run_trial(job: Job, on_the_clock: Callable[[], AbstractContextManager[None]]) -> Verdict:
    """`on_the_clock` marks the stretches in which the kernel itself runs, and waits for the device."""
    draw, bare = Draw(job.seed, job.device.torch), job.kernel.build(job.problem, job.device)

    def run(*arguments: Any) -> Any:
        with on_the_clock():
            return bare(*arguments)

    for tokens in token_counts(job.problem.tokens):
        result, fault = check(job.op, run, job.inputs(tokens, draw), job.tolerance)
        if fault:
            return Verdict(f"at {tokens} tokens, {fault}")

    earlier, capturable = map_tensors(torch.clone, result), True
    # Kernels often have a path of their own for the fewest tokens.
    for count in (tokens, job.problem.tokens.low):
        arguments = job.inputs(count, draw)
        with on_the_clock():
            capturable &= _runs_without_waiting(bare, arguments, job.device)
        if not same_bits(result, earlier):
            return Verdict("a call overwrites the result of the call before")
        if capturable and job.device.is_gpu:
            fault = _replay_fault(job, bare, arguments, partial(job.inputs, count, draw), on_the_clock)
            if fault:
                return Verdict(f"in a CUDA graph, {fault}")
    return Verdict(capturable=capturable)


def _runs_without_waiting(run: Run, arguments: tuple[Any, ...], device: Device) -> bool:
    """A kernel that waits for the GPU may be right, but no graph can hold it."""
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
    on_the_clock: Callable[[], AbstractContextManager[None]],
) -> str | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with on_the_clock(), torch.cuda.graph(graph):
            result = run(*arguments)
    except RuntimeError as error:
        if "captur" not in str(error):
            raise
        raise NotCapturable from error

    for _ in range(2):  # the second finds state that the first did not reset
        fresh = new_inputs()
        for target, source in zip(tensors_in(arguments), tensors_in(fresh), strict=True):
            target.copy_(source)
        for tensor in tensors_in(result):
            tensor.view(torch.uint8).fill_(0xFF)
        with on_the_clock():
            graph.replay()
        if fault := disagreement(job.op, result, arguments, fresh, job.tolerance):
            return fault
    return None
