"""The vLLM plug-in, on stand-ins for vLLM's classes. The other `test_vllm_*` files use the real ones."""

import importlib.util
import os
import pkgutil
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Namespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from eightfold import EightfoldError, ops
from eightfold.integrations.vllm import register
from tests.support.tiny import FP8, encode_blocks

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("vllm") is not None, reason="the stand-ins cannot share a process with vLLM"
)

VLLMS_OWN = "vLLM's own method"
BLOCK = (128, 128)
HIDDEN = 200


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class LinearBase(nn.Module):
    pass


class RoutedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe_config = Namespace(
            moe_parallel_config=Namespace(use_ep=False, enable_eplb=False, dp_size=1, pcp_size=1, sp_size=1),
            moe_backend="auto",
            is_lora_enabled=False,
            has_bias=False,
            activation=Namespace(value="silu"),
            intermediate_size_per_partition=128,
        )
        self.activation = self.moe_config.activation
        self.expert_map_manager = Namespace(num_fused_shared_experts=0)
        self.swiglu_limit = self.swiglu_alpha = self.swiglu_beta = None
        self.apply_router_weight_on_input = False
        self.top_k = 2
        self.orig_dtype = torch.float32


class Fp8Config:
    weight_block_size = BLOCK
    ignored_layers = ("router",)
    packed_modules_mapping = ignored_layers_match_mode = store_dtype = online_quantization_config = None

    def get_quant_method(self, layer, prefix):
        return VLLMS_OWN


class FusedMoEMethodBase:
    def __init__(self, moe):
        self.moe = moe


def stand_ins(state):
    """What the plug-in imports, by module."""
    layers = "vllm.model_executor.layers"
    return {
        "vllm": {"__version__": "0.34.0"},
        "vllm.envs": {"environment_variables": {}, "VLLM_BATCH_INVARIANT": False},
        "vllm.config": {"get_current_vllm_config": lambda: state.engine},
        "vllm.platforms": {
            "current_platform": Namespace(is_cuda=lambda: state.is_cuda, is_cpu=lambda: False)
        },
        "vllm.utils.torch_utils": {"set_default_torch_dtype": nullcontext},
        "vllm.model_executor.parameter": {"BlockQuantScaleParameter": None},
        "vllm.model_executor.model_loader.utils": {
            "get_model_architecture": lambda _: (type("Model", (), {"__module__": state.package}), "Model")
        },
        f"{layers}.fused_moe": {"RoutedExperts": RoutedExperts, "FusedMoEMethodBase": FusedMoEMethodBase},
        f"{layers}.linear": {
            "LinearBase": LinearBase,
            "LinearMethodBase": type("LinearMethodBase", (), {}),
            "register_weight_loader_v2_supported_method": lambda method: method,
        },
        f"{layers}.quantization": {
            "register_quantization_config": lambda name: lambda config: state.configs.update({name: config})
        },
        f"{layers}.quantization.fp8": {
            "Fp8Config": Fp8Config,
            "Fp8MoEMethod": type("Fp8MoEMethod", (FusedMoEMethodBase,), {}),
        },
        f"{layers}.quantization.utils.quant_utils": {
            "is_layer_skipped": lambda prefix, ignored_layers, **_: prefix in ignored_layers
        },
        f"{layers}.quantization.utils.fp8_utils": {
            "validate_fp8_block_shape": lambda *_: None,
            "create_fp8_weight_parameter": lambda n, k, _: parameter(torch.empty(n, k, dtype=FP8)),
            "create_fp8_scale_parameter": lambda _, sizes, k, *__: parameter(
                torch.empty(-(-sum(sizes) // 128), -(-k // 128))
            ),
        },
    }


@pytest.fixture
def vllm(monkeypatch):
    """The state behind the stand-ins. The plug-in is switched on, and not yet registered."""
    state = Namespace(configs={}, is_cuda=True, package="vllm.model_executor.models.qwen3")
    state.engine = Namespace(
        model_config=Namespace(enable_sleep_mode=False),
        kernel_config=Namespace(linear_backend="auto"),
        offload_config=Namespace(uva=Namespace(cpu_offload_gb=0), prefetch=Namespace(offload_group_size=0)),
    )
    for name, contents in stand_ins(state).items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(contents)
    utils = ModuleType("vllm.model_executor.layers.quantization.utils")
    utils.fp8_utils = sys.modules[f"{utils.__name__}.fp8_utils"]
    monkeypatch.setitem(sys.modules, utils.__name__, utils)
    state.envs = sys.modules["vllm"].envs = sys.modules["vllm.envs"]
    monkeypatch.setenv("EIGHTFOLD_IN_VLLM", "1")
    yield state
    for name in ("config", "methods"):
        sys.modules.pop(f"eightfold.integrations.vllm.{name}", None)


@pytest.fixture
def config(vllm):
    register()
    return vllm.configs["fp8"]()


def load_linear(layer):
    """Writes new weights in place, as vLLM's loaders do. Returns them decoded."""
    codes, scale, decoded = encode_blocks(torch.randn(layer.weight.shape) / 16, BLOCK)
    layer.weight.copy_(codes)
    layer.weight_scale_inv.copy_(scale)
    return decoded


def make_linear(config):
    layer = LinearBase()
    layer.quant_method = config.get_quant_method(layer, "qkv_proj")
    layer.quant_method.create_weights(layer, HIDDEN, [128, 72], HIDDEN, 200, torch.float32)
    return layer, load_linear(layer)


def make_experts(config):
    layer = RoutedExperts()
    layer.quant_method = config.get_quant_method(layer, "experts")
    decoded = []
    for name, shape in (("w13_weight", (256, HIDDEN)), ("w2_weight", (HIDDEN, 128))):
        encoded = [encode_blocks(torch.randn(shape) / 16, BLOCK) for _ in range(4)]
        codes, scales, values = map(torch.stack, zip(*encoded, strict=True))
        setattr(layer, name, parameter(codes))
        setattr(layer, f"{name}_scale_inv", parameter(scales))
        decoded.append(values)
    return layer, *decoded


def finish_loading(*layers):
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)


def test_switched_off_the_entry_point_imports_nothing_heavy():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    entry_point = project["entry-points"]["vllm.general_plugins"]["eightfold"]
    assert pkgutil.resolve_name(entry_point) is register
    script = f"import pkgutil, sys; pkgutil.resolve_name({entry_point!r})(); print(*sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name != "EIGHTFOLD_IN_VLLM"}
    imported = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert {"torch", "triton", "vllm", "numpy"}.isdisjoint(imported)


@pytest.mark.parametrize(("value", "notices"), [("", 0), ("0", 0), ("true", 1)])
def test_only_1_switches_it_on(vllm, monkeypatch, caplog, value, notices):
    monkeypatch.setenv("EIGHTFOLD_IN_VLLM", value)
    register()
    assert not vllm.configs
    assert len(caplog.messages) == notices


@pytest.mark.parametrize("version", ["0.33.2", "0.35.0", "0.340.0", "1.0.0", "dev"])
def test_it_steps_aside_on_another_release(vllm, caplog, version):
    sys.modules["vllm"].__version__ = version
    register()
    assert not vllm.configs and not vllm.envs.environment_variables
    assert f"this is {version}" in caplog.text


def test_it_steps_aside_if_vllm_lacks_a_name(vllm, caplog):
    del sys.modules["vllm.model_executor.layers.fused_moe"].FusedMoEMethodBase
    register()
    assert not vllm.configs and not vllm.envs.environment_variables
    assert "FusedMoEMethodBase" in caplog.text


def test_it_joins_the_key_of_the_compile_cache(vllm, config):
    assert vllm.envs.environment_variables["EIGHTFOLD_IN_VLLM"]()


def test_other_layers_stay_with_vllm_without_a_notice(config, caplog):
    assert config.get_quant_method(nn.Identity(), "attention") == VLLMS_OWN
    assert config.get_quant_method(LinearBase(), "router") == VLLMS_OWN
    assert not caplog.messages


BOTH = ("linear", "experts")


@pytest.mark.parametrize(
    ("setting", "value", "left", "reason"),
    [
        ("config.weight_block_size", None, BOTH, "not per block"),
        ("config.online_quantization_config", object(), BOTH, "online"),
        ("vllm.is_cuda", False, BOTH, "NVIDIA"),
        ("vllm.envs.VLLM_BATCH_INVARIANT", True, BOTH, "VLLM_BATCH_INVARIANT"),
        ("vllm.engine.model_config.enable_sleep_mode", True, BOTH, "sleep"),
        ("vllm.engine.offload_config.uva.cpu_offload_gb", 4, BOTH, "offloaded"),
        ("vllm.engine.offload_config.prefetch.offload_group_size", 4, BOTH, "offloaded"),
        ("vllm.package", "vllm.models.deepseek_v4", BOTH, "kernels of its own"),
        ("vllm.engine.kernel_config.linear_backend", "cutlass", ["linear"], "--linear-backend"),
        ("config.store_dtype", "mxfp4", ["experts"], "MXFP4"),
        ("experts.moe_config.moe_backend", "triton", ["experts"], "--moe-backend"),
        ("experts.moe_config.moe_parallel_config.use_ep", True, ["experts"], "expert parallelism"),
        ("experts.moe_config.moe_parallel_config.dp_size", 2, ["experts"], "among ranks"),
        ("experts.moe_config.is_lora_enabled", True, ["experts"], "LoRA"),
        ("experts.moe_config.activation.value", "relu2_no_mul", ["experts"], "relu2_no_mul"),
        ("experts.moe_config.has_bias", True, ["experts"], "biases"),
        ("experts.moe_config.intermediate_size_per_partition", 192, ["experts"], "192"),
        ("experts.swiglu_limit", 7.0, ["experts"], "clamped"),
        ("experts.apply_router_weight_on_input", True, ["experts"], "their input"),
        ("experts.expert_map_manager.num_fused_shared_experts", 1, ["experts"], "shared experts"),
    ],
)
def test_what_it_cannot_serve_stays_with_vllm(vllm, config, caplog, setting, value, left, reason):
    layers = {"linear": LinearBase(), "experts": RoutedExperts()}
    owner = Namespace(vllm=vllm, config=config, **layers)
    *path, attribute = setting.split(".")
    for name in path:
        owner = getattr(owner, name)
    setattr(owner, attribute, value)
    for kind, layer in [*layers.items()] * 2:
        assert (config.get_quant_method(layer, kind) == VLLMS_OWN) == (kind in left)
    assert len(caplog.messages) == len(left)
    assert all(reason in message for message in caplog.messages)


def test_the_first_loaded_layer_prepares_all_in_one_batch(config):
    layers = [make_linear(config)[0], make_experts(config)[0], make_linear(config)[0]]
    with mock.patch.object(ops, "prepare", wraps=ops.prepare) as prepare:
        finish_loading(layers[0])
        assert all(layer.quant_method.module.is_prepared for layer in layers)
        finish_loading(*layers)
    prepare.assert_called_once()


def test_a_linear_layer_follows_its_weights_through_a_reload(config):
    layer, decoded = make_linear(config)
    x = torch.randn(2, 3, HIDDEN)
    bias = torch.randn(200)
    finish_loading(layer)
    torch.testing.assert_close(layer.quant_method.apply(layer, x, bias), F.linear(x, decoded, bias))
    decoded = load_linear(layer)
    finish_loading(layer)
    torch.testing.assert_close(layer.quant_method.apply(layer, x), F.linear(x, decoded))


def test_a_replaced_weight_is_an_error(config):
    layer, _ = make_linear(config)
    finish_loading(layer)
    layer.weight = parameter(layer.weight.clone())
    with pytest.raises(EightfoldError, match="moved or replaced"):
        layer.quant_method.apply(layer, torch.randn(1, HIDDEN))


def test_experts_serve_a_batch_with_padding(config):
    layer, gate_up, down = make_experts(config)
    finish_loading(layer)
    x = torch.randn(3, HIDDEN)
    weights = torch.rand(3, 2)
    ids = torch.tensor([[3, 0], [1, 2], [-1, -1]], dtype=torch.int32)
    out = layer.quant_method.apply(layer, x, weights, ids, None, None)
    for token in range(2):
        gate, up = (gate_up[ids[token]] @ x[token]).chunk(2, dim=-1)
        expected = torch.einsum("e,ehw,ew->h", weights[token], down[ids[token]], F.silu(gate) * up)
        torch.testing.assert_close(out[token], expected)


def test_a_graph_that_was_traced_for_one_layer_serves_another(config):
    """vLLM loads compiled graphs from its cache without checking their guards."""
    first, _ = make_linear(config)
    second, decoded = make_linear(config)
    finish_loading(first, second)
    traced = []

    def record(graph, inputs):
        traced.append((graph, inputs))
        return graph

    x = torch.randn(5, HIDDEN)
    torch.compile(lambda x: first.quant_method.apply(first, x), backend=record, fullgraph=True)(x)
    [(graph, inputs)] = traced
    [out] = graph(*(second.weight if tensor.dtype == FP8 else x for tensor in inputs))
    torch.testing.assert_close(out, F.linear(x, decoded))
