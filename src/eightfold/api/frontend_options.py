"""The options that apply before a request reaches the engine. `serve` and the Python classes share them."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eightfold.config.engine_options import EngineOptions
from eightfold.config.rules import (
    JSON_OBJECT,
    PATH,
    TEXT,
    TEXTS,
    choice,
    expand_home,
    integer,
    option,
    validate,
)
from eightfold.config.sampling_params import SamplingParams
from eightfold.errors import EightfoldError, RequestError, one_line
from eightfold.text.parsers.formats import REASONING_FORMATS
from eightfold.text.tokenizer import read_text

_NAMES = TEXTS.before(lambda names: [names] if isinstance(names, str) else names)


@dataclass(kw_only=True, repr=False)  # it holds a secret
class FrontendOptions:
    served_model_name: list[str] = option(
        None, _NAMES, "Names that clients use for the model. Default: MODEL."
    )
    chat_template: str | None = option(
        None, PATH.or_none(), "A Jinja file, or its text, to use instead of the model's template."
    )
    override_generation_config: dict[str, Any] = option(
        None, JSON_OBJECT, "JSON object of sampling defaults."
    )
    reasoning_parser: str | None = option(
        None,
        choice("auto", *REASONING_FORMATS).or_none(),
        f"Separate the reasoning from the answer: auto, {', '.join(REASONING_FORMATS)}.",
    )
    max_logprobs: int = option(
        20, integer(-1), "Maximum logprobs that a request may ask for at one position; -1 for all."
    )
    download_dir: str | None = option(None, PATH.or_none(), "The folder in which hub models are cached.")
    hf_token: str | None = option(None, TEXT.or_none(), "The access token for a private hub model.")

    def __post_init__(self) -> None:
        self.reasoning_parser = self.reasoning_parser or None  # as in vLLM, an empty name means no parser
        validate(self)
        given = dict(self.override_generation_config)
        # Guides to Llama 4 put this key of the model's config in --override-generation-config.
        self._hf_overrides = {key: given.pop(key) for key in ["attn_temperature_tuning"] if key in given}
        self.override_generation_config = _sampling_defaults(given)
        if self.chat_template:
            self.chat_template = _read_template(self.chat_template)

    def pass_hf_overrides_to(self, engine: EngineOptions) -> None:
        """Adds the keys of override_generation_config that belong to the model's config."""
        engine.hf_overrides = self._hf_overrides | engine.hf_overrides

    def configure_hub(self) -> None:
        """Sets environment variables, which the engine's process and every rank inherit."""
        for name, value in (("HF_HUB_CACHE", self.download_dir), ("HF_TOKEN", self.hf_token)):
            if value:
                os.environ[name] = value
        hub_settings = sys.modules.get("huggingface_hub.constants")
        if hub_settings and self.download_dir:  # it read the variable when it was imported
            vars(hub_settings)["HF_HUB_CACHE"] = str(expand_home(self.download_dir))

    def check_logprobs(self, params: SamplingParams) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if self.max_logprobs >= 0 and not 0 <= (getattr(params, name) or 0) <= self.max_logprobs:
                raise RequestError(f"Ask for 0 to {self.max_logprobs} logprobs (--max-logprobs).", name)


def _sampling_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = {"max_tokens" if key == "max_new_tokens" else key: value for key, value in given.items()}
    try:
        params = SamplingParams(**defaults)
        # These change the response's shape.
        for name in ("n", "logprobs", "prompt_logprobs", "detokenize", "output_kind"):
            if getattr(params, name) != getattr(SamplingParams, name):
                raise EightfoldError(f"{name} cannot have a default.")
    except EightfoldError as error:
        raise EightfoldError(f"In --override-generation-config: {error}") from error
    return defaults


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        text = read_text(Path(given).expanduser())
    except (OSError, ValueError, RuntimeError) as error:
        raise EightfoldError(f"Cannot read the chat template {given!r}: {one_line(error)}") from error
    if not text.strip():
        raise EightfoldError(f"The chat template {given!r} is empty.")
    return text
