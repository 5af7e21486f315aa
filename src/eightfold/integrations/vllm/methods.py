"""vLLM's quantization methods for linear layers and experts, on the prepared modules of `eightfold.ops`.

vLLM creates, shards and loads the weights. A prepared module shares their memory, in the checkpoint's layout.
"""

from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.parameter import BlockQuantScaleParameter
from vllm.utils.torch_utils import set_default_torch_dtype

from eightfold import ops
from eightfold.console import status
from eightfold.errors import EightfoldError
from eightfold.ops.prepared import PreparedModule

ACTIVATIONS = ("silu", "gelu_tanh")  # vLLM's names for them are also ours

_unprepared_layers: WeakSet[Any] = WeakSet()
# A compiled graph finds a module by its weight. A module's own handle would be a constant in the graph, and
# vLLM reuses graphs from its cache in other processes, where that number may stand for another layer.
_by_weight_address: WeakValueDictionary[int, PreparedModule] = WeakValueDictionary()


class _PreparedMethod(ABC):
    """vLLM makes one method for each layer."""

    module: PreparedModule | None = None
    supports_pre_processed_weights = False  # another process may have laid them out for vLLM's kernels

    @abstractmethod
    def build(self, layer: Any) -> PreparedModule:
        """An unprepared module on the layer's weights."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this for each layer, before it sizes its memory. The first call prepares all layers.

        After a reload there is nothing to do, because vLLM puts the new weights where the old ones were.
        """
        if self.module is None:
            _prepare_layers()


@register_weight_loader_v2_supported_method
class EightfoldLinearMethod(_PreparedMethod, LinearMethodBase):  # type: ignore[misc]
    def __init__(self, quant_config: Any) -> None:
        self.quant_config = quant_config
        self.weight_block_size = quant_config.weight_block_size

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Creates what `Fp8LinearMethod` does, which would also set up one of vLLM's kernels."""
        block = self.weight_block_size
        n = sum(output_partition_sizes)
        k = input_size_per_partition
        loader = extra_weight_attrs.get("weight_loader")
        layer.logical_widths = output_partition_sizes
        layer.input_size_per_partition = k
        layer.output_size_per_partition = n
        layer.orig_dtype = params_dtype
        layer.weight_block_size = block
        fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, k, output_partition_sizes, block)
        layer.weight = fp8_utils.create_fp8_weight_parameter(n, k, loader)
        layer.weight_scale_inv = fp8_utils.create_fp8_scale_parameter(
            BlockQuantScaleParameter, output_partition_sizes, k, block, loader
        )
        _unprepared_layers.add(layer)

    def build(self, layer: Any) -> PreparedModule:
        weight = layer.weight.data
        scale = layer.weight_scale_inv.data
        module = ops.FP8Linear(weight, scale, self.weight_block_size, dtype=layer.orig_dtype)
        _by_weight_address[weight.data_ptr()] = module
        return module

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = _call(x, layer.weight)
        # The layer decides in each call whether its bias is added, so the module has none.
        return out if bias is None else out + bias


class EightfoldMoEMethod(_PreparedMethod, Fp8MoEMethod):  # type: ignore[misc]
    """Inherits the creation of the weights. vLLM routes, runs any shared experts, and reduces over ranks."""

    accepts_quantized_input = False
    supports_eplb = False

    def __init__(self, quant_config: Any, layer: Any) -> None:
        # `Fp8MoEMethod.__init__` would choose one of vLLM's kernels, which may want to do the routing too.
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        self.quant_config = quant_config
        self.block_quant = True
        self.weight_block_size = quant_config.weight_block_size
        self.moe_block_shape = quant_config.weight_block_size
        self.weight_scale_name = "weight_scale_inv"
        self.weight_scale_refine = None
        _unprepared_layers.add(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def build(self, layer: Any) -> PreparedModule:
        module = ops.FP8Experts(
            layer.w13_weight.data,
            layer.w13_weight_scale_inv.data,
            layer.w2_weight.data,
            layer.w2_weight_scale_inv.data,
            top_k=layer.top_k,
            block=self.weight_block_size,
            activation=layer.activation.value,
            dtype=layer.orig_dtype,
        )
        _by_weight_address[layer.w2_weight.data_ptr()] = module
        self._padding_ids = torch.arange(layer.top_k, dtype=torch.int32, device=module.device)
        return module

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        # vLLM routes the rows that pad a CUDA graph's batch to expert -1, and never reads their results.
        # Our kernels need valid experts, and distinct ones for each token.
        ids = torch.where(topk_ids < 0, self._padding_ids, topk_ids)
        return _call(x, layer.w2_weight, ids, topk_weights)


def _prepare_layers() -> None:
    """Holds the trials of all new layers in one batch."""
    # A model may have given a layer another method since it was created.
    layers = [layer for layer in _unprepared_layers if isinstance(layer.quant_method, _PreparedMethod)]
    _unprepared_layers.clear()
    modules = [layer.quant_method.build(layer) for layer in layers]
    experts = sum(isinstance(module, ops.FP8Experts) for module in modules)
    status(f"Eightfold serves {len(modules) - experts} linear layer(s) and {experts} layer(s) of experts.")
    with set_default_torch_dtype(torch.float32):  # while vLLM loads, the default is the model's type
        ops.prepare(*modules, graphs=False)  # vLLM captures its own
    for layer, module in zip(layers, modules, strict=True):
        layer.quant_method.module = module


def _call(x: Tensor, weight: Tensor, *routing: Tensor) -> Tensor:
    """Calls the module whose last projection has this weight."""
    # The custom op costs more than the rest of a call, so only the compiler gets it.
    run = _run_op if torch.compiler.is_compiling() else _run
    out: Tensor = run(x, weight, *routing)
    return out


def _run(
    x: Tensor, weight: Tensor, ids: Tensor | None = None, router_weights: Tensor | None = None
) -> Tensor:
    module = _by_weight_address.get(weight.data_ptr())
    if module is None:
        raise EightfoldError(
            "vLLM has moved or replaced an FP8 weight since it was loaded, so Eightfold's kernels cannot "
            "serve it. Run without EIGHTFOLD_IN_VLLM."
        )
    out: Tensor = module(x) if ids is None else module(x, ids, router_weights)
    return out


_run_op = torch.library.custom_op("eightfold::_run_for_vllm", _run, mutates_args=())


@_run_op.register_fake
def _(x: Tensor, weight: Tensor, ids: object = None, router_weights: object = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2]))
