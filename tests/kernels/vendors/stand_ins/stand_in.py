"""What the stand-ins share. They assert the layouts that the real sources read, and compute with torch."""

import os
import time

import torch

from eightfold.kernels.common.fp8 import FP8, dequantize

ROWS_SEEN = set()  # the real libraries may compile a binary for each


def planted(fault):
    return os.environ.get("STAND_IN_FAULT") == fault


def on_import():
    if planted("broken"):
        raise OSError("undefined symbol: planted")


def with_faults(result):
    if planted("refusal"):
        raise RuntimeError("planted refusal")
    if planted("hang"):
        time.sleep(3600)
    if planted("slow compile"):
        del os.environ["STAND_IN_FAULT"]
        time.sleep(1)
    return result * 1.1 if planted("wrong") else result


def activations(codes, scale):
    """TMA reads the scales by columns, each padded to 16 bytes, whatever the tensor's strides say."""
    m, k = codes.shape
    ROWS_SEEN.add(m)
    assert codes.dtype == FP8 and codes.is_contiguous() and k % 128 == 0
    assert scale.dtype == torch.float32 and scale.shape == (m, k // 128) and scale.data_ptr() % 16 == 0
    return dequantize(codes, scale.as_strided(scale.shape, (1, m + -m % 4)))


def weights(codes, scale):
    n, k = codes.shape
    assert codes.dtype == FP8 and codes.is_contiguous() and n % 64 == 0
    assert scale.dtype == torch.float32 and scale.is_contiguous() and scale.shape == (-(-n // 128), k // 128)
    return dequantize(codes, scale, (128, 128))
