import pytest
import torch

import eightfold
from eightfold import CompilationConfig, EightfoldError, PassConfig
from eightfold.config.compilation_config import (
    ACTIVATION_FUSIONS,
    ATTENTION_FUSIONS,
    NORM_FUSIONS,
    CompilationSettings,
)
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import new_plan
from eightfold.kernels.rowwise.op import ADD_NORM_QUANTIZE, NormProblem
from tests.support.engines import on_cpu

NORM, ACT, ATTENTION = FUSIONS = "add_norm_quantize", "silu_mul_quantize", "attention_quantize"


@pytest.fixture
def unfused_on_an_h100(real_configs):
    def unfused(**keywords):
        options, device = (
            EngineOptions(model=real_configs / "qwen3-30b-a3b", **keywords),
            absent_device("h100"),
        )
        plan = new_plan(options, device)
        read_spec(options, device).with_dummy_weights().bind(plan, 512, 16)
        served = {binding.op.name: binding.kernel.name for binding in plan}
        return {op for op in FUSIONS if served.get(op) == "unfused"}  # absent where a larger fusion holds it

    return unfused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "off"),
    [
        (None, set()),
        (3, set()),
        ({"fuse_act_quant": "FALSE", "use_breakable_cudagraph": True}, {ACT}),
        ({"pass_config": {"fuse_act_quant": False, "fuse_norm_quant": None}}, {ACT}),
        ('{"pass_config": {"enable_attn_fusion": false}}', {ATTENTION}),
        (CompilationConfig(level=3, pass_config={"enable_fusion": False}), {NORM, ACT}),
        ({"fuse_norm_quant": True, "enable_fusion": False, "fuse_attn_quant": False}, {ACT, ATTENTION}),
    ],
)
def test_the_switches_turn_fused_ops_off(config, off, unfused_on_an_h100):
    assert unfused_on_an_h100(compilation_config=config) == off


@pytest.mark.parametrize("name", NORM_FUSIONS + ACTIVATION_FUSIONS + ATTENTION_FUSIONS)
def test_each_switched_fusion_is_an_op(name):
    assert callable(eightfold.reference(name))


def test_a_fusion_gives_way_to_the_users_kernel(unfused_on_an_h100, own_kernels):
    assert unfused_on_an_h100(kernel="attention=reference") == {ATTENTION}
    eightfold.register_kernel("silu_mul", "mine", eightfold.reference("silu_mul"))
    eightfold.register_kernel("add_norm", "shy", eightfold.reference("add_norm"), lambda *_: ["not today"])
    assert unfused_on_an_h100() == {ACT}


def test_the_plan_says_why():
    plan = new_plan(
        EngineOptions(model="", compilation_config={"enable_fusion": False}), absent_device("h100")
    )
    plan.bind(ADD_NORM_QUANTIZE, NormProblem(dtype=torch.bfloat16, width=128))
    assert "triton: turned off in compilation_config" in plan.table(verbose=True)


def test_keys_for_vllms_compiler_get_one_line(tiny, caplog):
    config = {
        "level": 3,
        "compile_sizes": [1, 2, 4],
        "pass_config": {"enable_async_tp": True, "fuse_act_quant": True},
    }
    on_cpu(tiny.folder, compilation_config=config)
    (line,) = caplog.messages
    assert line.endswith("level, compile_sizes.") and "pass_config" in config


@pytest.mark.parametrize(
    ("config", "graphs"),
    [
        ({"cudagraph_mode": "none"}, False),
        ({"use_cudagraph": False}, False),
        ({"cudagraph_mode": "PIECEWISE"}, True),
    ],
)
def test_graphs_can_be_turned_off(config, graphs):
    assert CompilationSettings.read(CompilationConfig(**config)).graphs == graphs


def test_attributes_may_be_assigned_later():
    config = CompilationConfig(pass_config=PassConfig(fuse_norm_quant=False))
    config.pass_config.fuse_act_quant, config.cudagraph_mode = False, "NONE"
    assert CompilationSettings.read(config)[:2] == ({*NORM_FUSIONS, *ACTIVATION_FUSIONS}, False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"compile_size": [1]}, "no key 'compile_size'. Did you mean 'compile_sizes'"),
        ({"pass_config": {"fuse_act_qaunt": False}}, "Did you mean 'fuse_act_quant'"),
        ({"pass_config": {"fuse_act_quant": "no"}}, "fuse_act_quant must be True or False"),
        ({"pass_config": False}, "pass_config must be a dict"),
        ({"cudagraph_mode": "HALF"}, "cudagraph_mode must be one of"),
        ({"self": 1}, "no key 'self'"),
        ("{level: 3}", "not valid JSON"),
        ([3], "must be a dict"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(EightfoldError, match=message):
        EngineOptions(model="", compilation_config=config)
