"""What a PEFT adapter's config says: each module's rank and scale, and which features it needs."""

import math
import re
from typing import Any

from eightfold.errors import EightfoldError

CONFIG = "adapter_config.json"

_LACKING = {
    "use_dora": "DoRA",
    "modules_to_save": "Replacing whole modules",
    "bias": "Training biases",
    "lora_bias": "A bias on lora_B",
    "target_parameters": "LoRA on parameters, such as routed experts,",
    "trainable_token_indices": "Training tokens",
    "layer_replication": "Replicating layers",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
}
# PEFT names each new variant in one of these ways, so an unknown one is refused and not overlooked.
_VARIANT = re.compile(r"use_.+|.+_config")
_ONLY_FOR_TRAINING = {"eva", "loftq", "corda", "astra", "lora_ga", "velora", "megatron", "runtime"}
_UNDERSTOOD = {"use_rslora", *(f"{name}_config" for name in _ONLY_FOR_TRAINING)}
# The others take their first values out of the base model's weights, and leave those changed.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    """Making one refuses whatever could not be served exactly."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        if (kind := values.get("peft_type", "LORA")) != "LORA":
            raise EightfoldError(f"peft_type is {kind!r}, and only LORA is supported.")
        for key, value in values.items():
            wanted = value and value != "none"
            if wanted and (key in _LACKING or (_VARIANT.fullmatch(key) and key not in _UNDERSTOOD)):
                raise EightfoldError(
                    f"{_LACKING.get(key, 'A variant of LoRA')} ({key}={repr(value)[:80]}) is not supported. "
                    "Merge the adapter into its model."
                )
        if (start := values.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise EightfoldError(
                f"init_lora_weights={start!r} is not supported, as it changes the base model's weights. "
                "Convert the adapter to plain LoRA with PEFT, or merge it into its model."
            )

    def rank(self, module: str) -> float:
        return self._number(module, "rank_pattern", "r")

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        return self._number(module, "alpha_pattern", "lora_alpha") / divisor

    def _number(self, module: str, patterns_key: str, key: str) -> float:
        """That of the first pattern to match a whole dotted tail of the name, or else the adapter's own."""
        patterns, value = self._values.get(patterns_key) or {}, self._values.get(key, 8)
        try:
            tails = (own for tail, own in patterns.items() if re.fullmatch(rf"(.*\.)?({tail})", module))
            value = next(tails, value)
        except (re.error, AttributeError) as error:
            raise EightfoldError(
                f"{patterns_key} in {CONFIG} should map regexes to numbers: {error}."
            ) from error
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
            raise EightfoldError(f"{key} in {CONFIG} should be a number, not {repr(value)[:80]}.")
        return value
