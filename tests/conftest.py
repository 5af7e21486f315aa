"""Without a GPU, the Triton kernels run in the interpreter. Triton settles that when it is imported."""

import gc
import os
import signal
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import eightfold
from eightfold.dispatch.hardware.cards import absent_device, find_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.dispatch.trial import judge
from tests.support import forking

# A run in the background ignores SIGINT, and would pass that on to the servers that it interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# Commands that tests start must find the same code, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(eightfold.__file__).parents[1]), os.getenv("PYTHONPATH", "")]
)
if "EIGHTFOLD_CACHE_DIR" not in os.environ:  # one for the run, shared by its workers
    _cache = tempfile.TemporaryDirectory(prefix="eightfold-tests-")
    os.environ["EIGHTFOLD_CACHE_DIR"] = _cache.name
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for trial processes too
    judge._MAX_COMPILERS = max(os.cpu_count() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), 1)


def nan_like(_, like):
    copy = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    copy.untyped_storage().fill_(0xFF)
    return copy


def pytest_addoption(parser):
    parser.addoption("--arch", help="run the GPU tests on an older generation's path, such as sm_80")
    parser.addoption("--whole-matrix", action="store_true", help="compile every kernel for every GPU")
    parser.addoption("--no-guards", action="store_true", help="for memcheck, to which guard bytes are valid")


@pytest.fixture(autouse=True)
def no_guards_if_asked(pytestconfig, monkeypatch):
    if pytestconfig.getoption("no_guards"):
        monkeypatch.setattr("eightfold.dispatch.trial.check.GuardedMemory._allocate_like", nan_like)


@pytest.fixture(autouse=True)
def gpu_memory_given_back():
    """Some tests take many GiB, which workers that share the card must not keep from each other."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device(pytestconfig):
    """Where Triton kernels run."""
    if HAS_GPU:
        return find_device("cuda", pytestconfig.getoption("arch"))
    from tests.support.interpreter import skip_idle_work

    skip_idle_work()
    return INTERPRETER


@pytest.fixture(scope="session")
def gpu(device):
    if not device.is_gpu:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(scope="session")
def card(device):
    """For a kernel's test that needs a real GPU. Without one, an absent H100, whose tensors are only shapes.

    So the test goes on as far as `kernel_named`, which checks the kernel's objections before it skips.
    """
    return device if device.is_gpu else absent_device("h100")


@pytest.fixture(scope="session")
def half(device):
    """The 16-bit type that models run in here. The interpreter computes bfloat16 wrongly."""
    return torch.bfloat16 if device.has_bf16 else torch.float16


def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
    if "PYTEST_XDIST_WORKER" in os.environ:  # the longest go first, so that the workers end together
        items.sort(key=lambda item: item.path.name not in ("test_compile_matrix.py", "test_smollm2.py"))


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection walks all that the imports made, for a third of a second


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A block-FP8 Llama with a byte tokenizer. Tests must not change its files."""
    from tests.support.tiny import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"), fmt="block", tokenizer=True)


@pytest.fixture(scope="session")
def llm(tiny):
    from tests.support.engines import on_cpu

    return on_cpu(tiny.folder)


@pytest.fixture(scope="session")
def real_configs():
    """A folder for each large model, with its config.json alone."""
    return Path(__file__).parents[1] / "benchmarks/models"


@pytest.fixture
def own_kernels(monkeypatch):
    """Kernels that the test registers are gone after it."""
    monkeypatch.setattr("eightfold.dispatch.registry._registered", {})


@pytest.fixture
def forked_trials():
    """Without a GPU, trial processes start at once. Not for a test of what a fresh interpreter can find."""
    with nullcontext() if HAS_GPU else forking.forked(forking.TRIAL_MODULE):
        yield


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("EIGHTFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
