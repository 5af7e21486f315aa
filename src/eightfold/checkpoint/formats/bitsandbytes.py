"""`quant_method: bitsandbytes`, in 4 bits."""

from typing import Any

from eightfold.checkpoint.formats.scheme import Scheme, ignoring, require
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.four_bit.coding import TABLES

METHOD = "bitsandbytes"
_USUAL_BLOCK = (1, 64)  # the block size is stored with each tensor, not in the config


def read(config: dict[str, Any]) -> Scheme:
    if config.get("load_in_8bit", config.get("_load_in_8bit")):
        raise EightfoldError(
            f"This {METHOD} checkpoint is 8-bit (load_in_8bit), which is not supported. "
            "Use its 4-bit version, or the 16-bit one with --quantization fp8."
        )
    kind = config.get("bnb_4bit_quant_type") or "fp4"
    require(METHOD, "bnb_4bit_quant_type", kind, *TABLES)
    rules = (ignoring(config.get("llm_int8_skip_modules")),)
    return Scheme(METHOD, (_USUAL_BLOCK,), weight_only=True, table=TABLES[kind], rules=rules)
