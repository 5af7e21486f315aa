"""Takes the place of vLLM's `fp8` config, and decides which layers Eightfold serves."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

from eightfold.console import notice
from eightfold.integrations.vllm.methods import ACTIVATIONS, EightfoldLinearMethod, EightfoldMoEMethod


class EightfoldFp8Config(Fp8Config):  # type: ignore[misc]
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts) or self._is_unquantized(prefix):
            return super().get_quant_method(layer, prefix)
        if objection := next(self._objections(layer), None):
            _step_aside("linear layers" if isinstance(layer, LinearBase) else "experts", objection)
            return super().get_quant_method(layer, prefix)
        if isinstance(layer, LinearBase):
            return EightfoldLinearMethod(self)
        return EightfoldMoEMethod(self, layer)

    def _is_unquantized(self, prefix: str) -> bool:
        skipped: bool = is_layer_skipped(
            prefix=prefix,
            ignored_layers=self.ignored_layers,
            fused_mapping=self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )
        return skipped

    def _objections(self, layer: Any) -> Iterator[str]:
        if self.weight_block_size is None:
            yield "the checkpoint's scales are not per block"
            return
        if self.online_quantization_config is not None:
            yield "online quantization is on"
        engine = get_current_vllm_config()
        yield from _engine_objections(engine)
        if isinstance(layer, RoutedExperts):
            yield from self._experts_objections(layer)
        elif engine.kernel_config.linear_backend != "auto":
            yield "--linear-backend names a kernel"

    def _experts_objections(self, layer: Any) -> Iterator[str]:
        moe = layer.moe_config
        parallel = moe.moe_parallel_config
        if self.store_dtype == "mxfp4":
            yield "they are stored in MXFP4"
        if moe.moe_backend != "auto":
            yield "--moe-backend names a kernel"
        if parallel.use_ep or parallel.enable_eplb:
            yield "expert parallelism is on"
        if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1:
            yield "their tokens are split among ranks"
        if moe.is_lora_enabled:
            yield "LoRA is on"
        if moe.activation.value not in ACTIVATIONS:
            yield f"their activation is {moe.activation.value}"
        if any(value is not None for value in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
            yield "their activation is clamped or scaled"
        if moe.has_bias:
            yield "they have biases"
        if layer.apply_router_weight_on_input:
            yield "the router's weights apply to their input"
        if layer.expert_map_manager.num_fused_shared_experts:
            yield "the shared experts are fused with them"
        width = moe.intermediate_size_per_partition
        if any(width % size for size in self.weight_block_size):
            yield f"their width on a rank, {width}, ends inside a scale block"


def _engine_objections(engine: Any) -> Iterator[str]:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield "the device is not an NVIDIA GPU"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT is set"
    # Split-K counters would be allocated among the weights, whose memory a deep sleep discards.
    if engine.model_config.enable_sleep_mode:
        yield "sleep mode is on"
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "weights are offloaded"
    # Models in this package read weights directly, in the layouts of vLLM's kernels.
    model_class, architecture = get_model_architecture(engine.model_config)
    if model_class.__module__.startswith("vllm.models."):
        yield f"{architecture} has kernels of its own"


@cache
def _step_aside(layers: str, objection: str) -> None:
    """Cached, so that a model gives one notice and not one for each layer."""
    notice(f"vLLM's own kernels serve the {layers}, not Eightfold's: {objection}.")
