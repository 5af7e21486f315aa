"""A plug-in that runs vLLM's block-FP8 layers on Eightfold's kernels.

Every vLLM process imports this module wherever Eightfold is installed, so it must stay cheap to import.
"""

import os

from eightfold.console import notice
from eightfold.errors import one_line

_SWITCH = "EIGHTFOLD_IN_VLLM"
# The plug-in relies on vLLM's layers and loaders, which change with most releases.
_KNOWN_RELEASE = "0.34"


def register() -> None:
    """The entry point in `vllm.general_plugins`. vLLM calls it in each of its processes."""
    switch = os.environ.get(_SWITCH, "")
    if switch != "1":
        if switch not in ("", "0"):
            notice(f"{_SWITCH} must be 0 or 1, not {switch!r}. vLLM keeps its own kernels.")
        return

    import vllm

    if not vllm.__version__.startswith(f"{_KNOWN_RELEASE}."):
        notice(
            f"Eightfold's plug-in is written for vLLM {_KNOWN_RELEASE}, and this is {vllm.__version__}. "
            "vLLM keeps its own kernels."
        )
        return
    try:
        from vllm.envs import environment_variables
        from vllm.model_executor.layers.quantization import register_quantization_config

        from eightfold.integrations.vllm.config import EightfoldFp8Config
    except (ImportError, AttributeError) as error:
        notice(f"Eightfold's plug-in cannot load, so vLLM keeps its own kernels: {one_line(error)}")
        return

    register_quantization_config("fp8")(EightfoldFp8Config)
    # These variables are part of the key of vLLM's compile cache. Without an entry, vLLM would load a graph
    # that it compiled for its own kernels.
    environment_variables[_SWITCH] = lambda: True
