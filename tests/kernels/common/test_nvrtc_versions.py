"""The NVRTC that PyTorch brings may be as old as CUDA 12.6's. Its version number is the stand-in here."""

import pytest
import torch
from cuda.bindings import nvrtc as bindings

from eightfold.dispatch.hardware import versions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.run import Job, compile_only
from eightfold.errors import summarize
from eightfold.kernels.common import nvrtc
from eightfold.kernels.gemm.op import LINEAR
from tests.support.kernels import assert_agrees, linear_problem

STREAM = "stream_w8a16"
# Few columns and long rows, so that a cluster of blocks shares each tile.
CLUSTERED = linear_problem(4, 1024, 8192, torch.bfloat16)


@pytest.fixture
def as_cuda_12_6(monkeypatch):
    """Sources see the version of CUDA 12.6. Returns a list that gains the PTX of each."""
    compile_source, load = nvrtc._compile, nvrtc._load.__wrapped__
    assemblies = []

    def compile_as_12_6(source, arch, defines):
        version = (("__CUDACC_VER_MAJOR__", 12), ("__CUDACC_VER_MINOR__", 6))
        binary, ptx = compile_source(source, arch, defines + version)
        assemblies.append(ptx)
        return binary, ptx

    monkeypatch.setattr(nvrtc, "_compile", compile_as_12_6)
    monkeypatch.setattr(nvrtc, "_load", load)  # without its cache of other tests' binaries
    return assemblies


def test_the_streaming_gemm_does_without_sync_restrict(as_cuda_12_6):
    (kernel,) = (kernel for kernel in LINEAR.kernels if kernel.name == STREAM)
    verdict = compile_only(Job(LINEAR, kernel, CLUSTERED, absent_device("h100")))
    assert verdict.fault is None
    (ptx,) = as_cuda_12_6
    assert "barrier.cluster.arrive.release" in ptx
    assert "sync_restrict" not in ptx


def test_the_streaming_gemm_is_right_without_sync_restrict(as_cuda_12_6, gpu):
    assert_agrees(LINEAR, CLUSTERED, gpu, tokens=4, kernel=STREAM)
    assert "barrier.cluster.arrive.release" in as_cuda_12_6[0]


@pytest.mark.parametrize(("version", "has_remedy"), [((12, 6), True), ((13, 0), False)])
def test_an_old_compilers_complaint_comes_with_the_remedy(version, has_remedy, monkeypatch):
    monkeypatch.setattr(bindings, "nvrtcVersion", lambda: (0, *version))
    with pytest.raises(RuntimeError) as raised:
        nvrtc._run_compiler("broken.cu", "#error unknown instruction", {}, "sm_90a")
    line = summarize(raised.value)
    assert "unknown instruction" in line
    assert ("install PyTorch for CUDA 13" in line) == has_remedy


def test_a_missing_compiler_comes_with_the_remedy(monkeypatch):
    def not_found():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(bindings, "nvrtcVersion", not_found)
    assert versions._loaded_nvrtc("none") == "none"
    with pytest.raises(RuntimeError) as raised:
        nvrtc._nvrtc_version()
    assert "Install PyTorch for CUDA" in summarize(raised.value)


@pytest.mark.parametrize(
    ("loaded", "expected"), [((13, 0), "13.0.88"), ((12, 6), "12.6.85"), ((12, 8), "12.8")]
)
def test_verdicts_are_keyed_by_the_compiler_that_is_loaded(loaded, expected, monkeypatch):
    monkeypatch.setattr(bindings, "nvrtcVersion", lambda: (0, *loaded))
    monkeypatch.setattr(
        versions, "_installed", lambda *wheels: "13.0.88, 12.6.85" if "nvrtc" in wheels[0] else ""
    )
    assert dict(versions.library_versions.__wrapped__("nvidia"))["nvrtc"] == expected
