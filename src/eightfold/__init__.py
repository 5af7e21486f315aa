"""Eightfold: an LLM inference engine for FP8 checkpoints.

The names in `__all__` and in `eightfold.ops` are public. Everything else is private and may change.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from eightfold.errors import EightfoldError

if TYPE_CHECKING:
    from eightfold.api.llm import LLM
    from eightfold.config.compilation_config import CompilationConfig, PassConfig
    from eightfold.config.lora_request import LoRARequest
    from eightfold.config.sampling_params import SamplingParams, StructuredOutputsParams
    from eightfold.plugins import reference, register_kernel

__all__ = [
    "LLM",
    "CompilationConfig",
    "EightfoldError",
    "LoRARequest",
    "PassConfig",
    "SamplingParams",
    "StructuredOutputsParams",
    "reference",
    "register_kernel",
]

# Imported on first use: torch takes seconds to load, and `eightfold --help` should not.
_MODULE_OF = {
    "LLM": "eightfold.api.llm",
    "CompilationConfig": "eightfold.config.compilation_config",
    "LoRARequest": "eightfold.config.lora_request",
    "PassConfig": "eightfold.config.compilation_config",
    "SamplingParams": "eightfold.config.sampling_params",
    "StructuredOutputsParams": "eightfold.config.sampling_params",
    "reference": "eightfold.plugins",
    "register_kernel": "eightfold.plugins",
    "CompletionOutput": "eightfold.api.outputs",
    "Logprob": "eightfold.engine.logprobs",
    "RequestOutput": "eightfold.api.outputs",
}

# Results and parameters that users pickled with the first release look for their classes in these modules.
for _old_module in ("outputs", "sampling_params", "lora_request", "compilation_config"):
    sys.modules[f"eightfold.engine.{_old_module}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("eightfold")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'eightfold' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
