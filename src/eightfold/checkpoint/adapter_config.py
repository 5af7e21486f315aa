"""A PEFT adapter's config: each module's LoRA rank and scale, and the features that the adapter needs."""

import math
import re
from typing import Any, cast

from eightfold.config.rules import number
from eightfold.errors import EightfoldError

CONFIG = "adapter_config.json"
_NUMBER = number(-1e30, 1e30)

_UNSUPPORTED = {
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
# PEFT's key for each LoRA variant has one of these forms, so an unknown variant is rejected, not overlooked.
_VARIANT = re.compile(r"use_.+|.+_config")
_ONLY_FOR_TRAINING = {"eva", "loftq", "corda", "astra", "lora_ga", "velora", "megatron", "runtime"}
_UNDERSTOOD = {"use_rslora", *(f"{name}_config" for name in _ONLY_FOR_TRAINING)}
# Other values of `init_lora_weights` initialize the adapter from the base weights, and modify those.
_SUPPORTED_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    """The constructor raises if the adapter could not be served exactly."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        kind = values.get("peft_type", "LORA")
        if kind != "LORA":
            raise EightfoldError(f"peft_type is {kind!r}, and only LORA is supported.")
        for key, value in values.items():
            enabled = value and value != "none"
            unknown_variant = _VARIANT.fullmatch(key) and key not in _UNDERSTOOD
            if enabled and (key in _UNSUPPORTED or unknown_variant):
                feature = _UNSUPPORTED.get(key, "A variant of LoRA")
                raise EightfoldError(
                    f"{feature} ({key}={repr(value)[:80]}) is not supported. "
                    "Merge the adapter into its model."
                )
        init = values.get("init_lora_weights")
        if init not in _SUPPORTED_INITS:
            raise EightfoldError(
                f"init_lora_weights={init!r} is not supported, as it changes the base model's weights. "
                "Convert the adapter to plain LoRA with PEFT, or merge it into its model."
            )

    def rank(self, module: str) -> float:
        return self._number(module, "rank_pattern", "r")

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        return self._number(module, "alpha_pattern", "lora_alpha") / divisor

    def _number(self, module: str, patterns_key: str, key: str) -> float:
        """The value of the first pattern that matches a dotted suffix of `module`, or else that of `key`."""
        patterns = self._values.get(patterns_key) or {}
        value = self._values.get(key, 8)
        try:
            for suffix, override in patterns.items():
                if re.fullmatch(rf"(.*\.)?({suffix})", module):
                    value = override
                    break
        except (re.error, AttributeError) as error:
            raise EightfoldError(
                f"{patterns_key} in {CONFIG} should map regexes to numbers: {error}."
            ) from error
        _NUMBER.check(f"{key} in {CONFIG}", value)
        return cast(float, value)  # as it was written, so that a rank stays an integer
