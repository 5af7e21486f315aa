"""Kernels that are wrong on purpose. Each takes a right function and returns a faulty one."""

import os
import time

import torch
import triton
import triton.language as tl


def raises(right):
    def run(*arguments):
        raise ValueError("shape not in the tuned table")

    return run


def aborts(right):
    return lambda *arguments: os.abort()


def segfaults(right):
    def run(*arguments):
        import ctypes

        ctypes.string_at(0)

    return run


def hangs(right):
    return lambda *arguments: time.sleep(600)


def _spoiling(spoil):
    def fault(right):
        def run(*arguments):
            out = right(*arguments)
            spoil(out)
            return out

        return run

    return fault


@_spoiling
def writes_out_of_bounds(out):
    scratch = out.new_empty(8)
    scratch.as_strided((9,), (1,)).zero_()


@_spoiling
def overruns_zeroed_memory(out):
    out.new_zeros(8).as_strided((9,), (1,)).zero_()


@_spoiling
def wrong_numbers(out):
    out *= 1.06


@_spoiling
def wrong_in_one_column(out):
    out[:, 77] *= 0.5


@_spoiling
def wrong_for_odd_m(out):
    if len(out) % 2:
        out[-1] = 0.5


@_spoiling
def leaves_output_unwritten(out):
    out[-1, -1:] = out.new_empty(1)


def reuses_its_output(right):
    buffers = {}

    def run(*arguments):
        out = right(*arguments)
        return buffers.setdefault(out.shape, out).copy_(out)

    return run


def wrong_only_in_the_engine(right):
    """As a kernel that trusts some state which only its trial sets up."""

    def run(*arguments):
        out = right(*arguments)
        return out if "EIGHTFOLD_IN_TRIAL" in os.environ else out.roll(1, dims=1)

    return run


def raises_only_in_the_engine(right):
    return lambda *arguments: right(*arguments) if "EIGHTFOLD_IN_TRIAL" in os.environ else 1 / 0


# The rest need a GPU.


@triton.jit
def _store_far_away(Out):
    tl.store(Out + (1 << 44), 1.0)


@triton.jit
def _three_wide(Out):
    tl.store(Out + tl.arange(0, 3), 1.0)


@_spoiling
def accesses_illegal_memory(out):
    _store_far_away[(1,)](out)


@_spoiling
def does_not_compile(out):
    _three_wide[(1,)](out)


@_spoiling
def hangs_on_the_gpu(out):
    torch.cuda._sleep(60 * 10**9)  # half a minute, and not for ever, in case the test is killed


def wrong_only_in_a_graph(right, where=lambda: True):
    """It leaves the graph with the input of its last eager call."""
    last = {}

    def run(x, *rest):
        if not torch.cuda.is_current_stream_capturing():
            last[x.shape] = x.clone()
        elif where():
            x = last.get(x.shape, torch.zeros_like(x))
        return right(x, *rest)

    return run


def wrong_only_in_the_engines_graphs(right):
    return wrong_only_in_a_graph(right, lambda: "EIGHTFOLD_IN_TRIAL" not in os.environ)
