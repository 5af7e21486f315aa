"""Eightfold: an LLM inference engine for FP8 checkpoints.

The names in `__all__`, in `eightfold.ops` and at vLLM's import paths (see `aliases.py`) are public. So is
`eightfold.integrations.transformers.enable`. Everything else is private and may change.
"""

from typing import TYPE_CHECKING

from eightfold import aliases
from eightfold.errors import EightfoldError

if TYPE_CHECKING:
    from eightfold.api.async_llm import AsyncLLM, AsyncLLMEngine
    from eightfold.api.engine_args import AsyncEngineArgs, EngineArgs
    from eightfold.api.engine_client import ReplicaLostError
    from eightfold.api.inputs import PromptType, TextPrompt, TokensPrompt
    from eightfold.api.llm import LLM
    from eightfold.api.llm_engine import LLMEngine
    from eightfold.api.outputs import CompletionOutput, RequestOutput
    from eightfold.config.compilation_config import CompilationConfig, PassConfig
    from eightfold.config.lora_request import LoRARequest
    from eightfold.config.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from eightfold.engine.logprobs import Logprob
    from eightfold.plugins import reference, register_kernel

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompilationConfig",
    "CompletionOutput",
    "EightfoldError",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PassConfig",
    "PromptType",
    "ReplicaLostError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "reference",
    "register_kernel",
]

aliases.install()
__getattr__ = aliases.lazy_getattr(__name__, __all__)
