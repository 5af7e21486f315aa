"""The flags of `eightfold bench serve`. Names and defaults are those of `vllm bench serve`."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, urlsplit

from eightfold.config.rules import (
    BOOLEAN,
    JSON_OBJECT,
    TEXT,
    TEXTS,
    choice,
    integer,
    invalid,
    number,
    option,
    positive_number,
    validate,
)
from eightfold.errors import EightfoldError

LIST_FLAGS = ("--header", "--lora-modules", "--goodput", "--metadata")  # they take values up to the next flag

_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_VISIBLE_ASCII = "[!-~]"
_OPTIONAL_TEXT = TEXT.or_none()
_LENGTH = integer(1, 2**24)
_SAMPLING = number(-1e6, 1e6).or_none()  # the server checks the range
_SAMPLING_HELP = "Sent with each request. Default: the server's."


@dataclass(kw_only=True, repr=False)  # its headers may hold a key
class BenchOptions:
    backend: str = option(
        "openai", choice("openai", "vllm", "openai-chat"), "openai or vllm for completions; openai-chat."
    )
    base_url: str | None = option(
        None, _OPTIONAL_TEXT, "The server's URL without /v1, in place of --host and --port."
    )
    host: str = option("127.0.0.1", TEXT, "The server's address.")
    port: int = option(8000, integer(1, 65535), "The server's port.")
    endpoint: str | None = option(
        None, _OPTIONAL_TEXT, "The route. Default: /v1/completions, or /v1/chat/completions."
    )
    header: list[str] = option(None, TEXTS, "Headers, each as NAME=VALUE. The key is $OPENAI_API_KEY.")
    insecure: bool = option(False, BOOLEAN, "Do not verify the server's certificate.")
    model: str | None = option(None, _OPTIONAL_TEXT, "The model. Default: the first in /v1/models.")
    served_model_name: str | None = option(None, _OPTIONAL_TEXT, "Its name in the API. Default: --model.")
    tokenizer: str | None = option(None, _OPTIONAL_TEXT, "A folder or hub name. Default: --model.")
    skip_tokenizer_init: bool = option(False, BOOLEAN, "Load no tokenizer, and send random token ids.")
    tokenizer_mode: str = option("auto", TEXT, "Accepted and ignored: the tokenizer's usual files are read.")
    trust_remote_code: bool = option(
        False, BOOLEAN, "Accepted and ignored: a checkpoint's code is never run."
    )
    lora_modules: list[str] = option(None, TEXTS, "Each request names one of these adapters, at random.")

    dataset_name: str = option(
        "random", choice("random", "sharegpt", "custom"), "random, sharegpt or custom."
    )
    dataset_path: str | None = option(
        None, _OPTIONAL_TEXT, 'ShareGPT\'s JSON file; for custom, a line {"prompt": TEXT} for each prompt.'
    )
    num_prompts: int = option(1000, integer(1, 2**24), "Number of requests.")
    seed: int = option(0, integer(0), "Seed for the prompts and their times.")
    input_len: int | None = option(None, _LENGTH.or_none(), "Overrides --random-input-len.")
    output_len: int | None = option(None, _LENGTH.or_none(), "Overrides the dataset's output length.")
    random_input_len: int = option(1024, _LENGTH, "Tokens in a random prompt.")
    random_output_len: int = option(128, _LENGTH, "Tokens in its output.")
    random_range_ratio: float = option(0.0, number(0, 1), "Both lengths vary by this share, up and down.")
    random_prefix_len: int = option(0, integer(0, 2**24), "Further tokens with which every prompt starts.")
    sharegpt_output_len: int | None = option(
        None, _LENGTH.or_none(), "Maximum output tokens. Default: as many as the recorded answer has."
    )
    custom_output_len: int = option(256, _LENGTH, "Maximum output tokens for a custom prompt.")
    skip_chat_template: bool = option(False, BOOLEAN, "Send a custom prompt without the chat template.")

    request_rate: float = option(
        math.inf, positive_number(math.inf), "Requests a second; inf for all at once."
    )
    burstiness: float = option(
        1.0, positive_number(math.inf), "1 for Poisson arrivals. Less is burstier, and more is steadier."
    )
    max_concurrency: int | None = option(None, integer(1).or_none(), "Maximum requests in flight.")
    num_warmups: int = option(0, integer(0, 2**24), "Untimed requests that are sent first.")
    ready_check_timeout_sec: int = option(0, integer(0), "Wait this long for the server to answer.")
    request_id_prefix: str | None = option(
        None, _OPTIONAL_TEXT, "X-Request-Id is this and a number. Default: bench- and a random part."
    )

    ignore_eos: bool = option(False, BOOLEAN, "Generate up to the limit. The random dataset always does.")
    logprobs: int | None = option(None, integer(0).or_none(), "Logprobs to ask for at each token.")
    temperature: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    top_p: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    top_k: int | None = option(None, integer(-1).or_none(), _SAMPLING_HELP)
    min_p: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    frequency_penalty: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    presence_penalty: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    repetition_penalty: float | None = option(None, _SAMPLING, _SAMPLING_HELP)
    extra_body: dict[str, Any] = option(None, JSON_OBJECT, "JSON object of further fields for each request.")

    percentile_metrics: str = option("ttft,tpot,itl", TEXT, "Latencies to report, of ttft,tpot,itl,e2el.")
    metric_percentiles: str = option("99", TEXT, "Percentiles to report, such as 50,90,99.")
    goodput: list[str] = option(None, TEXTS, "Count the requests within these limits, such as ttft:500 (ms).")
    disable_tqdm: bool = option(False, BOOLEAN, "Show no progress bar.")
    save_result: bool = option(False, BOOLEAN, "Write the result to a JSON file.")
    save_detailed: bool = option(False, BOOLEAN, "Include each request's lengths, times, text and error.")
    append_result: bool = option(False, BOOLEAN, "Add the result to the file, as a new line.")
    result_dir: str = option(".", TEXT, "The folder for that file.")
    result_filename: str | None = option(None, _OPTIONAL_TEXT, "Default: from the rate, model and time.")
    label: str | None = option(None, _OPTIONAL_TEXT, "Starts the default file name. Default: --backend.")
    metadata: list[str] = option(None, TEXTS, "Further entries for the file, each as KEY=VALUE.")

    def __post_init__(self) -> None:
        validate(self)
        self._read_server_flags()
        needs_file = self.dataset_name != "random"
        if needs_file != bool(self.dataset_path):
            raise EightfoldError("Give --dataset-path together with --dataset-name sharegpt or custom.")
        if self.skip_tokenizer_init and (self.chat or self.dataset_path):
            raise EightfoldError("--skip-tokenizer-init is only for random prompts, sent as completions.")
        self._read_report_flags()

    def _read_server_flags(self) -> None:
        self.chat: bool = self.backend == "openai-chat"
        self.route = self.endpoint or ("/v1/chat/completions" if self.chat else "/v1/completions")
        if not re.fullmatch(f"/{_VISIBLE_ASCII}*", self.route):
            raise invalid("--endpoint", "a path such as /v1/completions", self.route)
        if self.route.endswith("/chat/completions") and not self.chat:
            raise EightfoldError(f"--endpoint {self.route} needs --backend openai-chat.")
        host = f"[{self.host.strip('[]')}]" if ":" in self.host else self.host
        self.url = _read_url(self.base_url or f"http://{host}:{self.port}")
        self.headers = _read_headers(self.header, self.request_id_prefix)

    def _read_report_flags(self) -> None:
        latency = choice("ttft", "tpot", "itl", "e2el")
        names = self.percentile_metrics.split(",")
        self.latencies = [latency.check("--percentile-metrics", name.strip()) for name in names]
        percentiles = self.metric_percentiles.split(",")
        self.percentiles = [_read_number("--metric-percentiles", text, 100) for text in percentiles]
        self.goodput_limits = {}  # in seconds
        for name, text in _read_pairs("--goodput", self.goodput, ":").items():
            choice("ttft", "tpot", "e2el").check("A name in --goodput", name)
            self.goodput_limits[name] = _read_number("--goodput", text, math.inf) / 1000
        self.saved_metadata = _read_pairs("--metadata", self.metadata, "=")

    def common_fields(self) -> dict[str, Any]:
        """What every request's body has."""
        fields = {name: getattr(self, name) for name in _SAMPLING_FIELDS if getattr(self, name) is not None}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.ignore_eos or self.dataset_name == "random":
            fields["ignore_eos"] = True
        if self.logprobs is not None and self.chat:
            fields |= {"logprobs": True, "top_logprobs": self.logprobs}
        elif self.logprobs is not None:
            fields["logprobs"] = self.logprobs
        return fields | self.extra_body


def _read_url(text: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(text.rstrip("/"))
        is_plain = re.fullmatch(f"{_VISIBLE_ASCII}+", text) and not (url.username or url.query)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and is_plain:
            return url
    raise EightfoldError("The server's URL must be like http://HOST:PORT, with no user name or query.")


def _read_headers(entries: list[str], request_id_prefix: str | None) -> dict[str, str]:
    """By lower-case name. No error quotes a value, because it may be a key."""
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {name.lower(): value for name, value in _read_pairs("--header", entries, "=").items()}
    for name, value in (*headers.items(), ("x-request-id", request_id_prefix or "")):
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not value.isprintable():
            raise EightfoldError(
                "--header, --request-id-prefix or OPENAI_API_KEY has a character that a header cannot hold."
            )
    return headers


def _read_pairs(flag: str, entries: list[str], separator: str) -> dict[str, str]:
    if not all(separator in entry for entry in entries):
        raise EightfoldError(f"Each value of {flag} must be NAME{separator}VALUE.")
    pairs = (entry.split(separator, 1) for entry in entries)
    return {name.strip(): value.strip() for name, value in pairs}


def _read_number(flag: str, text: str, high: float) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= high:
            return float(text)
    raise invalid(f"A value of {flag}", f"a number from 0 to {high:g}", text)
