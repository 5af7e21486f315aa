"""The plug-in in real vLLM's models, loaders and compiler, without a GPU. It is skipped without vLLM.

Run it with VLLM_TARGET_DEVICE=cpu. vLLM's CUDA wheel will do: PyTorch stands in for its compiled CPU kernels.
"""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from eightfold.integrations.vllm import register
from tests.support.vllm_models import write_for_vllm

vllm = pytest.importorskip("vllm")
if not pytest.importorskip("vllm.platforms").current_platform.is_cpu():
    pytest.skip("needs VLLM_TARGET_DEVICE=cpu", allow_module_level=True)
pytestmark = pytest.mark.slow

TOKENS = torch.arange(3, 27)
EAGER = {"mode": "NONE", "custom_ops": ["none"]}
COMPILED = {
    "mode": "VLLM_COMPILE",
    "backend": "inductor",
    "cudagraph_mode": "NONE",
    "compile_sizes": [],
    "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},  # these exist only for GPUs
}


def causal_attention(self, layer, query, key, value, kv_cache, metadata, output, **_):
    heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
    result = F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale, enable_gqa=True)
    return output.copy_(result.transpose(0, 1))


def topk_softmax(weights, ids, _, logits, renormalize, is_padding):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)
    if is_padding is not None:
        ids[is_padding] = -1


def plain_gemm(layer, remove_weight):
    layer.cpu_linear = F.linear


@pytest.fixture(autouse=True)
def plugged_in(monkeypatch, tmp_path):
    monkeypatch.setenv("EIGHTFOLD_IN_VLLM", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    register()
    # This check wants Triton for CPUs, and turns vLLM's own compiler off.
    monkeypatch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", lambda *_: None)
    monkeypatch.setattr(
        "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackendImpl.forward", causal_attention
    )
    monkeypatch.setattr("vllm._custom_ops.topk_softmax", topk_softmax)
    monkeypatch.setattr("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", plain_gemm)
    # This pass only rewrites calls of vLLM's compiled kernels, and looks them all up.
    rewrite = "vllm.compilation.passes.utility.fix_functionalization.FixFunctionalizationPass.__call__"
    monkeypatch.setattr(rewrite, lambda *_: None)


@contextmanager
def loaded(folder, **options):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    arguments = vllm.EngineArgs(str(folder), skip_tokenizer_init=True, dtype="float16", **options)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        try:
            yield get_model(vllm_config=config), config
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
            (folder / "rendezvous").unlink(missing_ok=True)
            torch.compiler.reset()


def assert_like_twin(model, config, tiny, tokens=TOKENS, padding=0):
    from vllm.forward_context import set_forward_context

    padded = F.pad(tokens, (0, padding))
    positions = torch.arange(len(padded))
    with set_forward_context(None, config, num_tokens=len(padded), is_padding=positions >= len(tokens)):
        logits = model.compute_logits(model(padded, positions))[: len(tokens)]
    error = (logits.float().log_softmax(-1) - tiny.logprobs(tokens.tolist())).abs().max()
    print(f"largest error of a log-probability: {error:.4f}")
    assert error < 0.03  # float16 against float32


def served_by(model):
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    fp8 = [name for name, weight in model.named_parameters() if weight.dtype == torch.float8_e4m3fn]
    return {type(methods[name.rpartition(".")[0]]).__name__ for name in fp8}


@pytest.mark.parametrize(("family", "hidden_size"), [("qwen3", 192), ("qwen3_moe", 320), ("qwen2_moe", 256)])
def test_a_model_gives_the_log_probabilities_of_its_decoded_weights(tmp_path, family, hidden_size):
    tiny = write_for_vllm(tmp_path, family, hidden_size=hidden_size)
    with loaded(tmp_path, compilation_config=EAGER) as (model, config):
        experts = {"EightfoldMoEMethod"} if family.endswith("moe") else set()
        assert served_by(model) == {"EightfoldLinearMethod"} | experts
        assert_like_twin(model, config, tiny, padding=8)


def test_a_compiled_model_and_its_cached_graph_serve_any_token_count(tmp_path):
    from vllm.compilation.counter import compilation_counter

    tiny = write_for_vllm(tmp_path, "qwen2_moe")
    for expected in ({"num_aot_compiles": 1}, {"num_aot_compiles": 0, "num_aot_artifacts_loaded": 1}):
        with loaded(tmp_path, compilation_config=COMPILED) as (model, config):
            with compilation_counter.expect(**expected):
                assert_like_twin(model, config, tiny)
                assert_like_twin(model, config, tiny, TOKENS[:1])


def test_the_compile_cache_has_another_key_with_the_plug_in():
    assert "EIGHTFOLD_IN_VLLM" in vllm.envs.compile_factors()


def test_reloaded_weights_serve(tmp_path):
    from vllm.model_executor.model_loader import get_model_loader, reload

    tiny = write_for_vllm(tmp_path, "qwen3_moe")
    with loaded(tiny.folder, compilation_config=EAGER) as (model, config):
        for name, parameter in model.named_parameters():
            if "weight" in name:
                parameter.data.zero_()
        reload.initialize_layerwise_reload(model)
        model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
        reload.finalize_layerwise_reload(model, config.model_config)
        assert_like_twin(model, config, tiny)
