"""Other people's kernels, from wherever they are defined."""

import os
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import pytest
import torch

import eightfold
from eightfold import EightfoldError, ops
from tests.support.engines import generate, greedy, on_cpu, on_kernels, random_tokens
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_kernels")]
SMALL = {"max_num_batched_tokens": 16, "skip_tokenizer_init": True}

REGISTER = """
import eightfold
def mine(*arguments):
    return eightfold.reference("linear")(*arguments)
def register():
    eightfold.register_kernel(op="linear", name="mine", run=mine)
"""
START = """
import sys, eightfold
print("starting")
llm = eightfold.LLM(sys.argv[1], device="cpu", max_num_batched_tokens=16, skip_tokenizer_init=True)
print({row.kernel + " " + row.check for row in llm.plan.rows() if row.op == "linear"})
"""


def kernels_of(llm, op="linear"):
    return {binding.kernel.name for binding in llm.plan if binding.op.name == op}


def run_python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("home", ["script", "imported module", "no file"])
def test_from_code_with_no_main_guard(home, tiny, tmp_path, empty_cache):
    source = f"{REGISTER}register(){START}"
    (tmp_path / "job.py").write_text(source)
    command = {"script": ["job.py"], "imported module": ["-c", "import job"], "no file": ["-c", source]}[home]
    assert run_python(tmp_path, *command, tiny.folder).stdout == "starting\n{'mine tried'}\n"


def test_registered_kernels_reach_the_engines_process(tiny, tmp_path, empty_cache):
    """They are copied twice: to the engine's process, and from there to the trial's."""
    helper = """
        import functools

        @functools.cache
        def factor():
            return {}

        def scale(x):
            return x * factor()
    """
    script = """
        import eightfold, eightfold.cli
        from helper import scale

        def mine(*arguments):
            return scale(eightfold.reference("linear")(*arguments))

        eightfold.register_kernel("linear", "mine", mine)
        eightfold.cli.main()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    flags = ["--device", "cpu", "--skip-tokenizer-init", "--max-num-batched-tokens", 16]
    # After the edit, the first run's verdict must not count.
    for factor, is_sound in (("1", True), ("1.5", False)):
        (tmp_path / "helper.py").write_text(textwrap.dedent(helper).format(factor))
        with Server(tiny.folder, *flags, program=[tmp_path / "job.py"]) as server:
            rows = server.http.get("/plan").json()["plan"]
            kernels = {row["kernel"] for row in rows if row["op"] == "linear"}
            if is_sound:
                assert kernels == {"mine"}, server.log
            else:
                assert "mine" not in kernels and "relative error" in server.log, server.log


def test_entry_points(tiny, tmp_path):
    holdings = "import ctypes\nlibrary = ctypes.CDLL(None)\nprint('noise')"
    (tmp_path / "plugin.py").write_text(holdings + REGISTER.replace("return ", "return library and "))
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[eightfold.kernels]\nbroken = absent:f\nquits = sys:exit\nsound = plugin:register\n"
    )
    done = run_python(tmp_path, "-c", START, tiny.folder)
    assert (
        done.stdout == "starting\n{'mine tried'}\n"
        and "'broken' are left out: ModuleNotFoundError" in done.stderr
    )


def test_kernels_that_are_awkward_to_copy(tiny, tmp_path):
    (tmp_path / "locked.py").write_text(
        "import threading, eightfold\nlock = threading.Lock()\n"
        "def run(*arguments):\n    with lock:\n        return eightfold.reference('add_norm')(*arguments)"
    )
    script = """
        import functools, torch, triton, eightfold, locked
        gemm = torch.ops.aten.linear.default

        @triton.jit
        def kernel(X):
            pass

        @functools.lru_cache
        def tile(n):
            return kernel and torch.backends.cudnn and torch.ops.aten.add

        eightfold.register_kernel("linear", "mine", lambda x, weight, *_: tile(1) and gemm(x, weight))
        eightfold.register_kernel("add_norm", "locked", locked.run)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script) + START)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        done = run_python(tmp_path, "job.py", tiny.folder)
    assert done.stdout.endswith("{'mine tried'}\n") and "aside" not in done.stderr


def test_a_triton_kernel_from_a_notebook_cell(tiny, gpu):
    import linecache

    cell = textwrap.dedent("""
        import torch, triton, triton.language as tl

        @triton.jit
        def gated(gate, up):
            return gate * tl.sigmoid(gate) * up

        @triton.autotune([triton.Config({}, num_warps=4)], key=[])
        @triton.jit
        def kernel(X, Out, WIDTH: tl.constexpr):
            row, column = tl.program_id(0), tl.arange(0, 512)
            X += row * 2 * WIDTH + column
            out = gated(tl.load(X, mask=column < WIDTH), tl.load(X + WIDTH, mask=column < WIDTH))
            tl.store(Out + row * WIDTH + column, out, mask=column < WIDTH)

        def run(x):
            out = x.new_empty(len(x), x.shape[1] // 2)
            kernel[(len(x),)](x, out, out.shape[1])
            return out
    """)
    name, namespace = "<ipython-input-1>", {"__name__": "__main__"}
    linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
    exec(compile(cell, name, "exec"), namespace)
    eightfold.register_kernel("silu_mul", "cell", namespace["run"])
    torch.ones(1, device=gpu.torch)  # CUDA is initialized already
    llm = on_kernels(tiny.folder, gpu, dtype="float32", **SMALL)
    assert kernels_of(llm, "silu_mul") == {"cell"}, llm.plan
    assert generate(llm, [[1, 2, 3]], greedy(5)) == [tiny.greedy([1, 2, 3], 5)]


def test_objections_order_forcing_and_layout(tiny, forked_trials):
    def transposed(x, weight, *_):
        return (weight @ x.T).T

    eightfold.register_kernel(
        "linear", "fussy", transposed, lambda problem, _: ["too wide"] * (problem.n > 300)
    )
    eightfold.register_kernel("linear", "confused", transposed, lambda problem, _: problem.missing)
    eightfold.register_kernel("linear", "any", transposed)
    llm = on_cpu(tiny.folder, **SMALL)
    assert kernels_of(llm) == {"fussy", "any"}
    assert "fussy: too wide" in str(llm.plan) and "objections raised AttributeError" in str(llm.plan)
    assert generate(llm, [random_tokens(9)], greedy(5)) == [tiny.greedy(random_tokens(9), 5)]
    for name in ("any", "torch", "reference"):
        assert kernels_of(on_cpu(tiny.folder, kernel={"linear": name}, **SMALL)) == {name}


def test_a_name_that_a_built_in_kernel_has_too(tiny, forked_trials):
    eightfold.register_kernel("linear", "cublaslt", eightfold.reference("linear"))
    assert kernels_of(on_cpu(tiny.folder, kernel="linear=cublaslt", **SMALL)) == {"cublaslt"}
    with pytest.raises(EightfoldError, match="other than reference, unfused, triton_w8a16"):
        eightfold.register_kernel("linear", "triton_w8a16", eightfold.reference("linear"))


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ("linear=triton_w8a16", "cannot serve: needs a GPU"),
        ("linear=troch", "Did you mean 'torch'"),
        ("liner=torch", "Did you mean 'linear'"),
        ("linear", "OP=NAME"),
    ],
)
def test_forcing_what_cannot_serve(forced, message, tiny):
    with pytest.raises(EightfoldError, match=message):
        on_cpu(tiny.folder, kernel=[forced], **SMALL)


def test_a_kernel_that_cannot_be_tried_is_not_trusted(tiny):
    lock, right = threading.Lock(), eightfold.reference("linear")
    eightfold.register_kernel("linear", "locked", lambda *arguments: lock and right(*arguments))
    assert "locked: cannot be handed to the trial process" in str(on_cpu(tiny.folder, **SMALL).plan)


def test_the_public_ops_try_registered_kernels_too():
    x, (weight, scale) = torch.randn(3, 64), ops.quantize_fp8(torch.randn(8, 64), (128, 128))
    expected, right, calls = ops.fp8_linear(x, weight, scale), eightfold.reference("linear"), []
    eightfold.register_kernel("linear", "wrong", lambda *arguments: -right(*arguments))
    eightfold.register_kernel("linear", "right", lambda *arguments: calls.append(1) or right(*arguments))
    assert torch.equal(ops.fp8_linear(x, weight, scale), expected) and calls == [1]


@pytest.mark.parametrize("arguments", [("gemm", "x", abs), ("linear", "reference", abs), ("linear", "x", 3)])
def test_bad_registrations(arguments):
    with pytest.raises(EightfoldError):
        eightfold.register_kernel(*arguments)
