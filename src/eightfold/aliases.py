"""Where each public name lives, and vLLM's import paths for those names.

A name's module is imported on first use: torch takes seconds to load, and `eightfold --help` should not.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The names that each module defines, separated by spaces.
_NAMES_BY_MODULE = {
    "eightfold": "__version__",
    "eightfold.api.async_llm": "AsyncLLM AsyncLLMEngine random_uuid",
    "eightfold.api.engine_args": "AsyncEngineArgs EngineArgs FlexibleArgumentParser UsageContext",
    "eightfold.api.engine_client": "EngineDeadError ReplicaLostError",
    "eightfold.api.inputs": "PromptType TextPrompt TokensPrompt",
    "eightfold.api.llm": "LLM",
    "eightfold.api.llm_engine": "LLMEngine",
    "eightfold.api.metrics": "Counter Gauge Histogram Metric Vector",
    "eightfold.api.outputs": "CompletionOutput RequestOutput",
    "eightfold.config.compilation_config": "CompilationConfig PassConfig",
    "eightfold.config.lora_request": "LoRARequest",
    "eightfold.config.sampling_params": "RequestOutputKind SamplingParams StructuredOutputsParams",
    "eightfold.engine.logprobs": "Logprob",
    "eightfold.plugins": "reference register_kernel",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

# The names that each path below `eightfold` offers. A path with none is only a parent of others.
PATHS = {
    # vLLM's paths.
    "config": "CompilationConfig PassConfig",
    "engine": "",
    "engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "engine.async_llm_engine": "AsyncEngineArgs AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints": "",
    "entrypoints.llm": "LLM",
    "inputs": "PromptType TextPrompt TokensPrompt",
    "inputs.data": "PromptType TextPrompt TokensPrompt",
    "logprobs": "Logprob",
    "lora": "",
    "lora.request": "LoRARequest",
    "outputs": "CompletionOutput RequestOutput",
    "sampling_params": "RequestOutputKind SamplingParams StructuredOutputsParams",
    "usage": "",
    "usage.usage_lib": "UsageContext",
    "utils": "FlexibleArgumentParser random_uuid",
    "utils.argparse_utils": "FlexibleArgumentParser",
    "v1": "",
    "v1.engine": "",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.exceptions": "EngineDeadError",
    "v1.engine.llm_engine": "LLMEngine",
    "v1.metrics": "",
    "v1.metrics.reader": "Counter Gauge Histogram Metric Vector",
    "version": "__version__",
    # Results and parameters that users pickled with the first release look for their classes here.
    "engine.compilation_config": "CompilationConfig PassConfig",
    "engine.lora_request": "LoRARequest",
    "engine.outputs": "CompletionOutput Logprob RequestOutput",
    "engine.sampling_params": "SamplingParams",
}


def lazy_getattr(module: str, names: list[str]) -> Callable[[str], Any]:
    """A `__getattr__` for a module that offers these public names, and the paths right below it."""

    def find(name: str) -> Any:
        path = f"{module}.{name}"
        if path.removeprefix("eightfold.") in PATHS:  # programs write `vllm.inputs.X` after `import vllm`
            return importlib.import_module(path)
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    return find


class _AliasImporter:
    """Makes a module for each of `PATHS` that has no file. It is both the finder and the loader."""

    def find_spec(self, module: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, alias = module.partition(".")
        if package != "eightfold" or alias not in PATHS:
            return None
        is_package = any(other.startswith(f"{alias}.") for other in PATHS)
        return ModuleSpec(module, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returns None, which makes Python create an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        names = PATHS[module.__name__.removeprefix("eightfold.")].split()
        vars(module).update(__all__=names, __getattr__=lazy_getattr(module.__name__, names))


def install() -> None:
    sys.meta_path.append(_AliasImporter())
