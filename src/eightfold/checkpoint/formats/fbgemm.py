"""`quant_method: fbgemm_fp8`, as in Meta's own FP8 Llamas."""

from typing import Any

from eightfold.checkpoint.formats.scheme import PER_ROW, Scheme, ignoring


def read(config: dict[str, Any]) -> Scheme:
    rules = (ignoring(config.get("modules_to_not_convert")),)
    # `activation_scale_ub` protects per-token scales from outliers; groups of 128 need no such bound.
    return Scheme("fbgemm_fp8", (PER_ROW,), rules=rules, fuses_experts=True)
