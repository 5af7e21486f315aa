"""The `HfQuantizer` through which Transformers hands a block-FP8 checkpoint over."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from eightfold import ops
from eightfold.checkpoint.formats import Scheme, read_scheme
from eightfold.checkpoint.formats.scheme import WHOLE
from eightfold.console import notice
from eightfold.errors import EightfoldError
from eightfold.integrations.transformers.loader import FP8Loader
from eightfold.ops.prepared import PreparedModule


def install() -> None:
    """Transformers' registries go by `quant_method`, but one method has formats that we serve and others."""
    if not hasattr(modeling_utils, "get_hf_quantizer"):
        raise AttributeError("from_pretrained no longer calls get_hf_quantizer")
    modeling_utils.get_hf_quantizer = _choose_quantizer


def _choose_quantizer(config: Any, requested: Any, device_map: Any, *others: Any, **options: Any) -> Any:
    """`requested` is the `quantization_config` argument of `from_pretrained`."""
    text_config = config.get_text_config(decoder=True)
    stored = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if stored:
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        try:
            scheme = _block_fp8_scheme(stored, requested)
        except EightfoldError as error:
            notice(f"Transformers loads this checkpoint without Eightfold's kernels. {error}")
        else:
            _check_device_map(device_map)
            config.quantization_config = StoredConfig(stored)
            return Quantizer(config.quantization_config, scheme), config, device_map
    return get_hf_quantizer(config, requested, device_map, *others, **options)


def _block_fp8_scheme(stored: dict[str, Any], requested: object) -> Scheme:
    if requested is not None:
        raise EightfoldError("from_pretrained was given a quantization_config.")
    scheme = read_scheme({"quantization_config": stored}, None)
    formats = [each.format for each in scheme.quantizations]
    has_blocks = any(format.group < WHOLE for format in formats)
    if not has_blocks or not all(format.is_fp8 for format in formats):
        raise EightfoldError("Its weights are not block-FP8.")
    return scheme


def _check_device_map(device_map: object) -> None:
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "meta" in places:
        raise EightfoldError(
            "Eightfold reads the FP8 weights at load, so the device_map cannot have 'meta'. "
            "For a model without weights, call from_config under torch.device('meta')."
        )
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise EightfoldError(
            "Eightfold's kernels cannot run offloaded weights, and the device_map has "
            f"{sorted(places)}. Put the whole model on GPUs, or on the CPU."
        )


class StoredConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The checkpoint's `quantization_config`. Transformers has no class for some, or needs a package."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.__dict__.update({"quant_method": None} | stored)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    is_compileable = True

    def __init__(self, config: StoredConfig, scheme: Scheme) -> None:
        # Transformers loads only unquantized tensors. With `pre_quantized`, it would not cast renamed ones.
        super().__init__(config, pre_quantized=False)
        self._scheme = scheme

    def is_serializable(self, *_: object, **__: object) -> bool:
        """Only `save_pretrained` asks, and its error points to the log for the reason."""
        notice(
            "save_pretrained cannot write Eightfold's FP8 modules in a checkpoint's layout. "
            "Copy the original checkpoint, or load it without calling enable()."
        )
        return False

    def preprocess_model(self, model: Any, dtype: torch.dtype, checkpoint_files: Any, **_: object) -> None:
        """`model` is still on the meta device."""
        paths = [Path(file) for file in checkpoint_files or ()]
        if not paths or any(path.suffix != ".safetensors" for path in paths):
            raise EightfoldError("Eightfold reads FP8 weights from safetensors files only.")
        model.is_quantized = True
        model.quantization_method = self.quantization_config.quant_method
        self._loader = FP8Loader(model, paths, self._scheme, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        _check_device_map(getattr(model, "hf_device_map", None))
        if getattr(model, "_device_mesh", None) is not None:
            raise EightfoldError("Eightfold's kernels do not run under Transformers' tensor parallelism.")
        self._loader.load()
        del self._loader  # it keeps the files open
        # A submodel may be called by itself, as `generate` calls an encoder.
        for submodel in model.modules():
            if isinstance(submodel, PreTrainedModel) and (layers := _prepared_modules(submodel)):
                submodel.register_forward_pre_hook(partial(_prepare_if_moved, layers))
        _prepare_if_moved(_prepared_modules(model))
        return model


def _prepared_modules(model: nn.Module) -> list[PreparedModule]:
    return [module for module in model.modules() if isinstance(module, PreparedModule)]


# With `fullgraph=True`, Dynamo's error quotes the reason.
_prepare_eagerly = torch.compiler.disable(
    ops.prepare,
    reason="The model was moved, cast or copied. Call eightfold.ops.prepare(model) before compiling it.",
)


def _prepare_if_moved(layers: list[PreparedModule], *_: object) -> None:
    """So `from_pretrained(...).to("cuda")` works: the next forward pass holds all trials in one batch."""
    unprepared = [layer for layer in layers if not layer.is_prepared]
    if unprepared:
        _prepare_eagerly(*unprepared)
