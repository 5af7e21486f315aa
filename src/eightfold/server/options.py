"""The flags of `eightfold serve` that are not the engine's. Where vLLM has one, the name is vLLM's."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from eightfold.api.frontend_options import FrontendOptions
from eightfold.config.lora_request import LoRARequest
from eightfold.config.rules import (
    BOOLEAN,
    JSON_LIST,
    JSON_OBJECT,
    TEXT,
    TEXTS,
    choice,
    integer,
    invalid,
    number,
    option,
    parse_json,
)
from eightfold.errors import EightfoldError
from eightfold.text.parsers.formats import TOOL_FORMATS

_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\$[A-Z_]*(KEY|TOKEN|SECRET)[A-Z_]*")

_OPTIONAL_TEXT = TEXT.or_none()

# The options that are not about connections, and so also apply to a batch file.
REQUEST_OPTIONS = {
    *FrontendOptions.__dataclass_fields__,
    "lora_modules",
    "default_chat_template_kwargs",
    "trust_request_chat_template",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "enable_prompt_tokens_details",
    "enable_force_include_usage",
    "return_tokens_as_token_ids",
    "max_num_queued_reqs",
    "max_request_bytes",
}


@dataclass(kw_only=True, repr=False)  # it holds secrets
class ServerOptions(FrontendOptions):
    host: str = option("127.0.0.1", TEXT, "The address to listen on; 0.0.0.0 for all addresses.")
    port: int = option(8000, integer(0, 65535), "The port to listen on; 0 for any free port.")
    api_key: list[str] = option(None, TEXTS, "Clients must send one of these keys. Default: $VLLM_API_KEY.")
    public_metrics: bool = option(False, BOOLEAN, "Serve /metrics without the API key.")
    lora_modules: list[str] = option(None, TEXTS, "LoRA adapters to serve, each as NAME=PATH.")
    default_chat_template_kwargs: dict[str, Any] = option(
        None, JSON_OBJECT, "JSON object of variables for the chat template."
    )
    trust_request_chat_template: bool = option(False, BOOLEAN, "Let a request supply its own chat template.")
    enable_auto_tool_choice: bool = option(False, BOOLEAN, "Let the model decide whether to call a tool.")
    tool_call_parser: str | None = option(
        None,
        choice("auto", *TOOL_FORMATS).or_none(),
        f"The format of the model's tool calls: auto, {', '.join(TOOL_FORMATS)}.",
    )
    enable_prompt_tokens_details: bool = option(False, BOOLEAN, "Report cached tokens in usage.")
    enable_force_include_usage: bool = option(False, BOOLEAN, "End every stream with its usage.")
    return_tokens_as_token_ids: bool = option(False, BOOLEAN, "Write the tokens in logprobs as token_id:N.")
    max_num_queued_reqs: int = option(
        4096, integer(1), "Maximum completions running or waiting. Further requests get 429."
    )
    max_request_bytes: int = option(
        16 * 2**20, integer(1), "Maximum size of a request body. A larger one gets 413."
    )
    client_timeout: float = option(
        30.0, number(0.1, 1e6), "Seconds for which a client may stall a request or its response."
    )
    shutdown_timeout: float | None = option(
        None,
        number(0, 1e6).or_none(),
        "Seconds that requests get to finish after SIGTERM. Default: no limit.",
    )
    allowed_origins: list[str] = option(
        None, JSON_LIST, "JSON list of the web origins that may call the server."
    )
    root_path: str = option("", TEXT, "The path prefix under which a proxy exposes the server.")
    ssl_certfile: str | None = option(None, _OPTIONAL_TEXT, "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = option(None, _OPTIONAL_TEXT, "The certificate's key, if it is in another file.")
    uvicorn_log_level: str = option(
        "info",
        choice("critical", "error", "warning", "info", "debug", "trace"),
        "critical, error, warning, info, debug or trace.",
    )
    disable_uvicorn_access_log: bool = option(False, BOOLEAN, "Do not log a line for each request.")

    def __post_init__(self) -> None:
        self.tool_call_parser = self.tool_call_parser or None  # as in vLLM, an empty name means no parser
        super().__post_init__()
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise EightfoldError("--enable-auto-tool-choice needs --tool-call-parser, which may be auto.")
        # An unset shell variable leaves these empty. That would mean every address, or no encryption.
        for name in ("host", "ssl_certfile", "ssl_keyfile"):
            value = getattr(self, name)
            if value is not None and not value.strip("[] "):
                raise EightfoldError(f"--{name.replace('_', '-')} is empty. Give a value, or leave it out.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise EightfoldError("--ssl-keyfile needs --ssl-certfile.")
        self.api_key = self._read_api_keys()
        switch = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
        self.allow_adapter_updates = switch.strip().lower() in ("1", "true")
        self.adapters = _adapters(self.lora_modules)

    def names_of(self, model: str) -> list[str]:
        """The names under which `model` is served."""
        names = self.served_model_name or [model]
        if clashes := self.adapters.keys() & names:
            raise EightfoldError(f"An adapter has the model's own name, {clashes.pop()!r}. Rename it.")
        return names

    def _read_api_keys(self) -> list[str]:
        if not self.api_key and "VLLM_API_KEY" in os.environ:
            return _checked_keys([os.environ["VLLM_API_KEY"]], "VLLM_API_KEY")
        return _checked_keys(self.api_key, "--api-key")


class BatchOptions(ServerOptions):
    """For `run-batch`. It opens no port, so it has no key, whatever VLLM_API_KEY holds."""

    def _read_api_keys(self) -> list[str]:
        return []


def _checked_keys(given: list[str], source: str) -> list[str]:
    keys = [key.strip() for key in given]
    for key in keys:
        if not key:
            raise EightfoldError(f"An API key is empty. To serve without a key, leave {source} out.")
        if _PLACEHOLDER.fullmatch(key):
            raise EightfoldError(f"A key in {source} is a template's variable that was never filled in.")
        if "\n" in key:
            raise EightfoldError(f"A key in {source} has several lines, so no client could send it.")
    return keys


def _adapters(entries: list[str]) -> dict[str, LoRARequest]:
    adapters: dict[str, LoRARequest] = {}
    for adapter_id, entry in enumerate(entries, 1):
        name, _, path = entry.partition("=")
        if entry.lstrip().startswith("{"):
            described = parse_json("lora_modules", entry)
            name = described.get("name")
            path = described.get("path")
        if not all(isinstance(part, str) and part for part in (name, path)):
            example = json.dumps({"name": "NAME", "path": "PATH"})
            raise invalid("An entry of --lora-modules", f"NAME=PATH or {example}", entry)
        if name in adapters:
            raise EightfoldError(f"--lora-modules has two adapters named {name!r}.")
        adapters[name] = LoRARequest(name, adapter_id, path)
    return adapters
