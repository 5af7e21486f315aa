"""Hopper's decode attention takes no larger cluster than the driver allows, as on an H20 or a MIG slice."""

import pytest
import torch

from eightfold.dispatch import Draw
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.kernels.attention.op import ATTENTION, AttentionProblem, inputs_for
from eightfold.kernels.attention.sm90 import launch as sm90
from eightfold.kernels.common.nvrtc import CudaKernel
from tests.support.kernels import assert_agrees, kernel_named

# One KV head, so that one sequence wants the largest cluster.
PROBLEM = AttentionProblem(dtype=torch.bfloat16, heads=8, kv_heads=1, head_size=128, decode_only=True)


@pytest.mark.parametrize(("allowed", "expected"), [(16, 16), (14, 8), (8, 8), (7, 4), (1, 1), (0, 1)])
def test_the_launch_obeys_the_driver(allowed, expected, monkeypatch):
    clusters = []
    monkeypatch.setattr(CudaKernel, "largest_cluster", lambda *_: allowed)
    monkeypatch.setattr(
        CudaKernel, "launch", lambda *_, cluster, unused_shared_memory: clusters.append(cluster)
    )
    monkeypatch.setattr(sm90, "tensor_map", lambda *_, **__: None)
    run = sm90.build(PROBLEM, absent_device("h100"))
    run(*inputs_for(PROBLEM, [(1, 700)], Draw(0, torch.device("cpu"))))
    assert clusters == [expected]


def test_an_h100_keeps_its_sizes():
    h100 = absent_device("h100")
    sizes = {clusters: sm90.count_splits(clusters, h100, 16) for clusters in (4, 5, 16, 17, 34, 67, 200)}
    assert sizes == {4: 16, 5: 8, 16: 8, 17: 4, 34: 2, 67: 1, 200: 1}


def test_the_driver_allows_16_on_a_whole_h100(gpu):
    kernel_named(ATTENTION, "cuda_sm90", PROBLEM, gpu)
    if gpu.sm_count != 132:
        pytest.skip("needs a whole H100 or H200")
    assert sm90._Decode(PROBLEM, gpu, quantized=False)._largest_cluster == 16


@pytest.mark.parametrize("allowed", [1, 7, 14])
def test_a_smaller_cluster_is_right(allowed, gpu, monkeypatch):
    monkeypatch.setattr(CudaKernel, "largest_cluster", lambda *_: allowed)
    arguments = inputs_for(PROBLEM, [(1, 9001)], Draw(0, gpu.torch))
    assert_agrees(ATTENTION, PROBLEM, gpu, arguments=arguments, kernel="cuda_sm90")
