"""Whatever a kernel does, the engine starts, names it, and gives the right output."""

import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import eightfold
from eightfold import EightfoldError
from eightfold.dispatch.chain import Call
from eightfold.dispatch.trial.child import TrialProcess
from eightfold.engine.runner.step_buffer import StepBuffer
from eightfold.kernels.attention.op import ATTENTION, AttentionProblem
from tests.support import faults
from tests.support.engines import generate, greedy, on_cpu, on_kernels, random_tokens, unwrapped
from tests.support.internals import graph_count, runner_of
from tests.support.kernels import kernel_named

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_kernels", "forked_trials")]

PROMPTS = [random_tokens(19), random_tokens(4, seed=1)]
SMALL = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4, "skip_tokenizer_init": True}
OPS = pytest.mark.parametrize("op", ["linear", "attention"])

ANYWHERE = {
    "raises": "raised ValueError: shape not in the tuned table",
    "aborts": "crashed its process (Aborted)",
    "segfaults": "crashed its process (Segmentation fault)",
    "hangs": "hung for more than",
    "writes_out_of_bounds": "wrote out of bounds",
    "overruns_zeroed_memory": "wrote out of bounds",
    "wrong_numbers": "relative error 0.06",
    "wrong_in_one_column": "relative error",
    "wrong_for_odd_m": "at {fewest} tokens",
    "leaves_output_unwritten": "is nan",
    "reuses_its_output": "overwrites the result of the call before",
    "wrong_only_in_the_engine": "canary: differs from its reference",
    "raises_only_in_the_engine": "canary: raised ZeroDivisionError",
}
ON_A_GPU = {
    "does_not_compile": "power of 2",
    "accesses_illegal_memory": "illegal memory access",
    "hangs_on_the_gpu": "hung for more than",
    "writes_out_of_bounds": "wrote out of bounds",
    "wrong_only_in_a_graph": "in a CUDA graph",
    "wrong_only_in_the_engines_graphs": "canary: gives other bits in a CUDA graph",
    "wrong_only_in_the_engine": "canary: differs from its reference",
}


def capturable(op, device):
    """A right kernel that a graph can hold, as attention's reference cannot."""
    if op == "linear":
        return eightfold.reference(op)
    problem = AttentionProblem(dtype=torch.float32, heads=6, kv_heads=2, head_size=32, decode_only=False)

    def run(*arguments):
        return kernel_named(ATTENTION, "triton", problem, device).build(problem, device)(*arguments)

    return run


def assert_right(llm, tiny):
    assert generate(llm, PROMPTS, greedy(6)) == [tiny.greedy(prompt, 6) for prompt in PROMPTS]


def assert_survives(start, op, reason, tiny, caplog):
    llm = start()
    bindings = [binding for binding in llm.plan if binding.op.name == op]
    assert all(binding.kernel.name != "planted" for binding in bindings)
    for binding in bindings:
        assert reason.format(fewest=binding.problem.tokens.low) in binding.set_aside["planted"][0], llm.plan
    assert f"planted: {bindings[0].set_aside['planted'][0]}" in unwrapped(llm.plan)
    (line,) = [message for message in caplog.messages if "'planted'" in message]
    assert "\n" not in line
    assert_right(llm, tiny)
    return llm


@OPS
@pytest.mark.parametrize("fault", ANYWHERE)
def test_on_the_cpu(op, fault, tiny, caplog, monkeypatch):
    if fault == "hangs":
        monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "1")
    eightfold.register_kernel(op, "planted", getattr(faults, fault)(eightfold.reference(op)))
    assert_survives(lambda: on_cpu(tiny.folder, **SMALL), op, ANYWHERE[fault], tiny, caplog)


@OPS
@pytest.mark.parametrize("fault", ON_A_GPU)
def test_on_the_gpu(op, fault, tiny, gpu, caplog, monkeypatch):
    on_kernels(tiny.folder, gpu, **SMALL).close()  # the built-in kernels' trials, with the usual patience
    if fault == "hangs_on_the_gpu":
        monkeypatch.setenv("EIGHTFOLD_TRIAL_TIMEOUT", "10")
    eightfold.register_kernel(op, "planted", getattr(faults, fault)(capturable(op, gpu)))
    llm = assert_survives(lambda: on_kernels(tiny.folder, gpu, **SMALL), op, ON_A_GPU[fault], tiny, caplog)
    assert graph_count(llm) > 0


def test_a_right_kernel_that_no_graph_can_hold_runs_eagerly(tiny, gpu, caplog):
    eightfold.register_kernel("attention", "loops", eightfold.reference("attention"))
    llm = on_kernels(tiny.folder, gpu, **SMALL)
    assert "cannot capture attention (loops)" in caplog.text and graph_count(llm) == 0
    assert_right(llm, tiny)


def test_a_kernel_that_waits_at_one_token_only_runs_eagerly(tiny, gpu, caplog):
    right = eightfold.reference("silu_mul")
    eightfold.register_kernel(
        "silu_mul", "waits", lambda x: right(x) + (0 * x[0, 0].item() if len(x) == 1 else 0)
    )
    assert_right(on_kernels(tiny.folder, gpu, **SMALL), tiny)
    assert "cannot capture silu_mul (waits)" in caplog.text


def test_a_kernel_that_waits_in_large_steps_only_leaves_the_small_ones_their_graphs(tiny, gpu, caplog):
    def only_large(problem, _):
        return ["for large steps only"] if problem.tokens.low <= 16 else []

    def waits(x, *rest):
        return eightfold.reference("linear")(x, *rest) + 0 * x[0, 0].item()

    eightfold.register_kernel("linear", "waits", waits, only_large)
    llm = on_kernels(tiny.folder, gpu, **SMALL | {"max_num_batched_tokens": 32})
    assert "steps of more than 16 tokens without CUDA graphs" in caplog.text
    assert graph_count(llm) == sum(shape.tokens <= 16 for shape in runner_of(llm).shapes.all)
    assert_right(llm, tiny)


def test_graphs_of_the_head_that_are_wired_wrongly_are_dropped(tiny, gpu, caplog):
    sampled_rows = StepBuffer.sampled_rows

    def miswired(buffer, count):
        sampled = sampled_rows(buffer, count)
        return (
            sampled._replace(rows=sampled.rows * 0) if torch.cuda.is_current_stream_capturing() else sampled
        )

    with mock.patch.object(StepBuffer, "sampled_rows", miswired):
        llm = on_kernels(tiny.folder, gpu, **SMALL)
    assert "samples other tokens in a CUDA graph" in caplog.text and graph_count(llm) == 0
    assert_right(llm, tiny)


def test_graphs_that_are_wired_wrongly_are_dropped(tiny, gpu, caplog):
    """No kernel is at fault: the graphs were given positions that no step updates."""
    stale, inputs = torch.zeros(16, dtype=torch.int32, device=gpu.torch), StepBuffer.inputs
    captures = iter(range(10**6))

    def miswired(buffer, shape, prepare_step):
        token_ids, step = inputs(buffer, shape, prepare_step)
        if torch.cuda.is_current_stream_capturing() and next(captures) < 4:
            step = step._replace(positions=stale[: shape.tokens])
        return token_ids, step

    with mock.patch.object(StepBuffer, "inputs", miswired):
        llm = on_kernels(tiny.folder, gpu, **SMALL)
    assert "Running without CUDA graphs: the canary" in caplog.text and graph_count(llm) == 0
    assert all(binding.kernel.name != "reference" for binding in llm.plan)
    assert_right(llm, tiny)


def test_without_agreement_the_engine_refuses_to_start(tiny):
    eightfold.register_kernel("linear", "right", eightfold.reference("linear"))

    def embed_at_random(ids):
        return tuple(torch.randn(2, len(ids[1]), 192))

    nodes = [Call(embed_at_random, ("token ids",), ("hidden", "residual"))]
    with mock.patch("eightfold.layers.embedding.Embedding.nodes", return_value=nodes):
        with pytest.raises(EightfoldError, match="Refusing to start"):
            on_cpu(tiny.folder, **SMALL)


def test_a_refusal_costs_one_problem_and_a_crash_costs_the_op(tiny, empty_cache, caplog):
    right = eightfold.reference("linear")

    def on_the_head(fault):
        return lambda x, weight, *rest: (fault(right) if len(weight) == 272 else right)(x, weight, *rest)

    eightfold.register_kernel("linear", "crashes", on_the_head(faults.aborts))
    eightfold.register_kernel("linear", "refuses", on_the_head(faults.raises))
    with mock.patch.object(TrialProcess, "_start", autospec=True, side_effect=TrialProcess._start) as started:
        llm = on_cpu(tiny.folder, **SMALL)
    served = {binding.problem.n: binding.kernel.name for binding in llm.plan if binding.op.name == "linear"}
    assert served == {320: "refuses", 192: "refuses", 656: "refuses", 272: "torch"}
    assert started.call_count == 2  # once, and once more after the crash
    log = Path(caplog.messages[-1].rpartition("(log: ")[2].removesuffix(")")).read_text()
    assert "Fatal Python error: Aborted" in log and "Traceback" in log
    assert_right(llm, tiny)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (torch.OutOfMemoryError, "memory ran out"),
        (PermissionError, "raised"),
        (None, "its trial was stopped"),
    ],
)
def test_trouble_with_the_machine_is_no_verdict(error, reason, tiny, tmp_path):
    flag, right = tmp_path / "trouble", eightfold.reference("attention")

    def run(*arguments):
        if flag.exists():
            raise error or signal.raise_signal(signal.SIGTERM)
        return right(*arguments)

    eightfold.register_kernel("attention", "hungry", run)
    flag.touch()
    assert f"hungry: {reason}" in unwrapped(on_cpu(tiny.folder, **SMALL).plan)
    flag.unlink()
    assert "hungry" in {binding.kernel.name for binding in on_cpu(tiny.folder, **SMALL).plan}


@pytest.mark.parametrize("fault", ["wrong_numbers", "wrong_only_in_the_engine"])
def test_a_forced_kernel_that_fails_is_an_error(fault, tiny):
    eightfold.register_kernel("linear", "planted", getattr(faults, fault)(eightfold.reference("linear")))
    with pytest.raises(EightfoldError, match="forced linear kernel 'planted' failed"):
        on_cpu(tiny.folder, kernel="linear=planted", **SMALL)
