"""DeepSeek-R1 after a library upgrade: a block GEMM refuses one shape, which others meet in capture."""

from contextlib import closing

import pytest
import torch

import eightfold
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.check import check
from eightfold.dispatch.trial.judge import Trials
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import Shapes
from eightfold.engine.startup.model_spec import read_spec
from eightfold.kernels.gemm.op import LINEAR
from tests.support.commands import engine_of_serve
from tests.support.engines import logprob_errors, on_kernels, random_tokens
from tests.support.forking import forked_ranks
from tests.support.internals import graph_count, runner_of
from tests.support.kernels import inputs, linear_problem
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_kernels")]

FLAGS = "--tensor-parallel-size 8 --trust-remote-code --compilation_config.pass_config.fuse_act_quant=false"
# (N, K) at eight ranks.
SHAPES = [(2112, 7168), (3072, 1536), (7168, 2048), (4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]
BATCH_SIZES = sorted({shape.tokens for shape in Shapes(Limits(512, 512, 512)).all} | {72})


def register_a_kernel_that_refuses(shape):
    right = eightfold.reference("linear")

    def run(x, weight, *rest):
        if weight.shape == shape and 64 < len(x) <= 80:
            raise RuntimeError("this GEMM is not supported")
        return right(x, weight, *rest)

    eightfold.register_kernel(
        "linear", "tuned", run, lambda problem, _: ["untuned"] * (problem.k != shape[1])
    )


def test_the_users_command_on_eight_ranks(tmp_path, caplog):
    tiny = write_tiny(
        tmp_path, "deepseek_v3", "block", tokenizer=True, num_attention_heads=8, num_key_value_heads=8
    )
    register_a_kernel_that_refuses((80, 128))  # a rank's share of q_b_proj
    small = "--device cpu --dtype float32 --max-num-batched-tokens 128"
    with forked_ranks() as others, engine_of_serve(f"{tmp_path} {FLAGS} {small}") as llm:
        assert len(others) == 7
        assert_serves_the_refused_batch(llm, tiny)
    (note,) = caplog.messages
    assert "'tuned' is set aside for 1 problem(s)" in note


def test_these_are_the_shapes_of_a_rank_and_it_fits_an_mi300(real_configs):
    device = absent_device("mi300x")
    options = EngineOptions(model=real_configs / "deepseek-r1", tensor_parallel_size=8)
    model = read_spec(options, device, rank=7).with_dummy_weights()
    model.bind(plan := Plan(device), 8192, 256)
    gemms = {(b.problem.n, b.problem.k) for b in plan if b.op.name.endswith("linear") and b.problem.block}
    assert gemms == set(SHAPES) and model.size < 0.5 * device.memory
    assert not any(binding.is_last_resort for binding in plan)


def test_every_shape_has_a_kernel_on_an_mi300():
    plan = Plan(absent_device("mi300x"))
    for shape in SHAPES:
        for tokens in BATCH_SIZES:
            assert not plan.bind(LINEAR, linear_problem(tokens, *shape, torch.bfloat16)).is_last_resort


def test_every_shape_at_every_captured_batch_size(gpu, half, caplog):
    register_a_kernel_that_refuses(SHAPES[1])
    plan, cases = Plan(gpu), [(m, linear_problem(m, *shape, half)) for shape in SHAPES for m in BATCH_SIZES]
    with closing(Trials(gpu)) as trials:
        plan.settle(lambda plan: [plan.bind(LINEAR, problem) for _, problem in cases], trials)
    assert (
        "'tuned' is set aside for 1 problem(s): raised RuntimeError: this GEMM is not supported"
        in caplog.text
    )
    for tokens, problem in cases:
        binding = plan.bind(LINEAR, problem)
        arguments = inputs(LINEAR, problem, tokens, gpu, binding.kernel.takes_fp8)
        assert not binding.is_last_resort
        assert (binding.kernel.name == "tuned") == (problem.k == 1536 and not 64 < tokens <= 128)
        tolerance = LINEAR.tolerance(problem, binding.kernel.takes_fp8)
        assert check(LINEAR, binding.run, tuple(arguments), tolerance)[1] is None


def assert_serves_the_refused_batch(llm, tiny):
    refused = [binding.problem.tokens.low for binding in llm.plan if "raised" in str(binding.set_aside)]
    assert refused == [65]
    assert logprob_errors(llm, tiny, [random_tokens(1, seed) for seed in range(72)], 3).abs().max() < 1e-3


def test_the_engine_captures_every_batch_size(gpu, tmp_path):
    tiny = write_tiny(tmp_path, "deepseek_v3", "block")
    register_a_kernel_that_refuses((480, 128))  # q_b_proj
    llm = on_kernels(tmp_path, gpu, dtype="float32", max_num_seqs=80, max_num_batched_tokens=128)
    assert_serves_the_refused_batch(llm, tiny)
    assert graph_count(llm) == len(runner_of(llm).shapes.all)
