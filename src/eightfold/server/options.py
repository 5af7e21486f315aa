"""The flags of `eightfold serve` that are not the engine's. Where vLLM has one, the name is vLLM's."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eightfold.config.checks import Checks
from eightfold.config.lora_request import LoRARequest
from eightfold.config.sampling_params import SamplingParams
from eightfold.errors import EightfoldError, one_line
from eightfold.text.tokenizer import read_text

_check = Checks(EightfoldError)

Several = list[str] | None
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\$[A-Z_]*(KEY|TOKEN|SECRET)[A-Z_]*")


def _flag(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(kw_only=True, repr=False)  # it holds secrets
class ServerOptions:
    host: str = _flag("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = _flag(8000, "The port to listen on; 0 for any free one.")
    api_key: Several = _flag(None, "Keys, of which clients must send one. Default: $VLLM_API_KEY.")
    served_model_name: Several = _flag(None, "Names by which clients ask for the model. Default: MODEL.")
    lora_modules: Several = _flag(None, "Adapters to serve, each as NAME=PATH.")
    chat_template: str | None = _flag(None, "A Jinja file, or its text, in place of the model's template.")
    default_chat_template_kwargs: Any = _flag(None, "JSON object of variables for the chat template.")
    trust_request_chat_template: bool = _flag(False, "Let a request bring its own chat template.")
    override_generation_config: Any = _flag(None, "JSON object of sampling defaults.")
    reasoning_parser: str | None = _flag(None, "Sets thinking apart from the answer: qwen3 or deepseek_r1.")
    enable_auto_tool_choice: bool = _flag(False, "Let the model decide whether to call a tool.")
    tool_call_parser: str | None = _flag(None, "How the model writes its tool calls: hermes.")
    enable_prompt_tokens_details: bool = _flag(False, "Report cached tokens in usage.")
    enable_force_include_usage: bool = _flag(False, "End every stream with its usage.")
    return_tokens_as_token_ids: bool = _flag(False, "Write the tokens of logprobs as token_id:N.")
    max_logprobs: int = _flag(20, "Most logprobs that a request may ask for at one position; -1 for all.")
    max_num_queued_reqs: int = _flag(4096, "Most completions running or waiting; more get 429.")
    max_request_bytes: int = _flag(16 * 2**20, "The largest request body; a larger one gets 413.")
    client_timeout: float = _flag(30.0, "Seconds for which a client may stall a request or its reply.")
    shutdown_timeout: float | None = _flag(
        None, "Seconds that requests get after SIGTERM. Default: no limit."
    )
    allowed_origins: Any = _flag(None, "JSON list of the web origins that may call the server.")
    root_path: str = _flag("", "The path under which a proxy shows the server.")
    ssl_certfile: str | None = _flag(None, "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = _flag(None, "The certificate's key, if it is in another file.")
    uvicorn_log_level: str = _flag("info", "critical, error, warning, info, debug or trace.")
    disable_uvicorn_access_log: bool = _flag(False, "Log no line for each request.")
    download_dir: str | None = _flag(None, "Where hub models are kept.")
    hf_token: str | None = _flag(None, "The token for a private hub model.")

    def __post_init__(self) -> None:
        _check.integer("port", self.port, 0, 65535)
        for name in ("max_num_queued_reqs", "max_request_bytes"):
            _check.integer(name, getattr(self, name), 1)
        _check.integer("max_logprobs", self.max_logprobs, -1)
        _check.number("shutdown_timeout", self.shutdown_timeout or 0, 0, 1e6)
        _check.number("client_timeout", self.client_timeout, 0.1, 1e6)
        _check.choice("uvicorn_log_level", self.uvicorn_log_level, _LOG_LEVELS)
        if self.reasoning_parser:
            _check.choice("reasoning_parser", self.reasoning_parser, ["qwen3", "deepseek_r1"])
        if self.tool_call_parser:
            _check.choice("tool_call_parser", self.tool_call_parser, ["hermes"])
        elif self.enable_auto_tool_choice:
            raise EightfoldError("--enable-auto-tool-choice needs --tool-call-parser hermes.")
        # An unset shell variable leaves these empty. That would mean every address, or no encryption.
        for name in ("host", "ssl_certfile", "ssl_keyfile"):
            if (value := getattr(self, name)) is not None and not value.strip("[] "):
                raise EightfoldError(f"--{name.replace('_', '-')} is empty. Give a value, or leave it out.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise EightfoldError("--ssl-keyfile needs --ssl-certfile.")
        self.api_key = _api_keys(self.api_key)
        self.default_chat_template_kwargs = self._json("default_chat_template_kwargs", dict)
        self.allowed_origins = self._json("allowed_origins", list)
        given = dict(self._json("override_generation_config", dict))
        # Guides to Llama 4 put this key of the model's config there.
        self.hf_overrides = {key: given.pop(key) for key in ["attn_temperature_tuning"] if key in given}
        self.override_generation_config = _sampling_defaults(given)
        self.chat_template = self.chat_template and _template(self.chat_template)
        self.adapters = _adapters(self.lora_modules or [])

    def _json(self, name: str, kind: type) -> Any:
        value = _check.parsed(name, getattr(self, name))
        if not isinstance(value, kind | None):
            raise _check.refuse(name, "a JSON object" if kind is dict else "a JSON list", value)
        return value or kind()


def _api_keys(given: list[str] | None) -> list[str]:
    source = "--api-key"
    if not given and "VLLM_API_KEY" in os.environ:
        source, given = "VLLM_API_KEY", [os.environ["VLLM_API_KEY"]]
    keys = [key.strip() for key in given or ()]
    for key in keys:
        if not key:
            raise EightfoldError(f"An API key is empty. To serve without a key, leave {source} out.")
        if _PLACEHOLDER.fullmatch(key):
            raise EightfoldError(f"A key in {source} is a template's variable that was never filled in.")
        if "\n" in key:
            raise EightfoldError(f"A key in {source} has several lines, so no client could send it.")
    return keys


def _sampling_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = {"max_tokens" if key == "max_new_tokens" else key: value for key, value in given.items()}
    try:
        params = SamplingParams(**defaults)
        for name in ("n", "logprobs", "prompt_logprobs", "detokenize"):  # they shape the answer
            if getattr(params, name) != getattr(SamplingParams, name):
                raise EightfoldError(f"{name} cannot have a default.")
    except EightfoldError as error:
        raise EightfoldError(f"In --override-generation-config: {error}") from error
    return defaults


def _template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        text = read_text(Path(given).expanduser())
    except (OSError, ValueError, RuntimeError) as error:
        raise EightfoldError(f"Cannot read the chat template {given!r}: {one_line(error)}") from error
    if not text.strip():
        raise EightfoldError(f"The chat template {given!r} is empty.")
    return text


def _adapters(entries: list[str]) -> dict[str, LoRARequest]:
    adapters: dict[str, LoRARequest] = {}
    for number, entry in enumerate(entries, 1):
        name, _, path = entry.partition("=")
        if entry.lstrip().startswith("{"):
            described = _check.parsed("lora_modules", entry)
            name, path = described.get("name"), described.get("path")
        if not all(isinstance(part, str) and part for part in (name, path)):
            example = json.dumps({"name": "NAME", "path": "PATH"})
            raise _check.refuse("An entry of --lora-modules", f"NAME=PATH or {example}", entry)
        if name in adapters:
            raise EightfoldError(f"--lora-modules has two adapters named {name!r}.")
        adapters[name] = LoRARequest(name, number, path)
    return adapters
