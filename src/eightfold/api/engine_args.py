"""The engine's options as vLLM's programs give them: as keywords, as `EngineArgs`, or through argparse."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, field, fields, make_dataclass
from enum import StrEnum
from typing import Any, Self, TypeVar

from eightfold.api.frontend_options import FrontendOptions
from eightfold.config import vllm_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.config.rules import JSON_OBJECT, from_array, require_fields
from eightfold.errors import EightfoldError

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)

# These belong to vLLM's HTTP server, not to its engine. Programs often declare them themselves.
_SERVER_FLAG_PREFIXES = (
    "--ssl-",
    "--enable-ssl-",
    "--log-level",
    "--max-log-len",
    "--uds",
    "--grpc-",
    "--middleware",
    "--allow-credentials",
    "--allowed-methods",
    "--allowed-headers",
    "--api-server-count",
    "--headless",
    "--response-role",
    "--chat-template-content-format",
)
_PYTHON_DEFAULTS = {"max_logprobs": -1}  # a server must limit its clients; a program need not limit itself


def _flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _keyword_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


# Eightfold's own options, and then the keywords that only vLLM has, which get a notice or an error.
_OWN_FIELDS = {declared.name: declared for declared in (*fields(EngineOptions), *fields(FrontendOptions))}
_VLLM_KEYWORDS = [
    _keyword_of(flag)
    for flag in sorted({*vllm_flags.ALL, *vllm_flags.OTHER_SPELLINGS})
    if flag.startswith("--") and not flag.startswith(_SERVER_FLAG_PREFIXES)
]
_DEFAULTS = {
    **dict.fromkeys(_VLLM_KEYWORDS),
    **{name: None if own.default is MISSING else own.default for name, own in _OWN_FIELDS.items()},
    **_PYTHON_DEFAULTS,
}
# A dataclass, because programs call `asdict` and `fields` on it.
_Fields: Any = make_dataclass(
    "_Fields",
    [
        (name, Any, field(default=default, repr=name in EngineOptions.__dataclass_fields__))
        for name, default in _DEFAULTS.items()
    ],
    kw_only=True,
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A field for each engine option of `eightfold serve`. The values are checked when an engine starts."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        require_fields("engine option", options, self)
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds a flag for each field. `vars` of the parsed flags can be passed to `LLM`."""
        group = parser.add_argument_group("engine options")
        for name, default in _DEFAULTS.items():
            if name == "chat_template":  # vLLM's programs declare that one themselves
                continue
            spellings = dict.fromkeys([_flag_of(name), f"--{name}", *_short_flags(name)])
            own = _OWN_FIELDS.get(name)
            settings = _own_flag_settings(own) if own else _vllm_flag_settings(_flag_of(name))
            group.add_argument(*spellings, dest=name, default=default, **settings)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the flags of `add_cli_args`, and leaves the program's own."""
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})


class AsyncEngineArgs(EngineArgs):
    pass


class UsageContext(StrEnum):
    """Programs pass one to `from_engine_args`, for vLLM's usage reports. Eightfold sends none."""

    UNKNOWN_CONTEXT = "UNKNOWN_CONTEXT"
    LLM_CLASS = "LLM_CLASS"
    API_SERVER = "API_SERVER"
    OPENAI_API_SERVER = "OPENAI_API_SERVER"
    OPENAI_BATCH_RUNNER = "OPENAI_BATCH_RUNNER"
    ENGINE_CONTEXT = "ENGINE_CONTEXT"


# vLLM's parser also takes flags that are spelt with underscores. Here `add_cli_args` declares both spellings.
FlexibleArgumentParser = argparse.ArgumentParser


def options_of(engine_args: EngineArgs) -> tuple[EngineOptions, FrontendOptions]:
    if not isinstance(engine_args, EngineArgs):
        raise EightfoldError(f"engine_args must be an EngineArgs, not {type(engine_args).__name__}.")
    return read_options(vars(engine_args))


def read_options(keywords: Mapping[str, Any]) -> tuple[EngineOptions, FrontendOptions]:
    """None takes an option's default. One that only vLLM has gets the notice or the error of its flag."""
    values: dict[str, Any] = {"model": None, **_PYTHON_DEFAULTS}
    nested = []  # keywords that set one key of a JSON option, as rope_theta does in hf_overrides
    for keyword, value in keywords.items():
        flag, _, json_key = vllm_flags.standard_spelling(_flag_of(keyword)).partition(".")
        name = _keyword_of(flag)
        if name not in _OWN_FIELDS and vllm_flags.is_vllm_only(flag):
            _warn_or_reject(flag, from_array(value))
            continue
        require_fields("engine option", [name], EngineArgs)
        if value is None:
            continue
        if json_key:
            nested.append((name, json_key, value))
        else:
            values[name] = value
    for name, json_key, value in nested:
        values[name] = JSON_OBJECT.check(name, values.get(name)) | {json_key: value}

    engine = EngineOptions(**_values_for(EngineOptions, values))
    frontend = FrontendOptions(**_values_for(FrontendOptions, values))
    frontend.pass_hf_overrides_to(engine)
    return engine, frontend


def _values_for(options_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in options_class.__dataclass_fields__}


def _warn_or_reject(flag: str, value: object) -> None:
    if value in (None, "", [], {}):  # it asks for nothing
        return
    if value is False:
        flag = flag.replace("--", "--no-", 1)
    vllm_flags.warn_or_reject(flag, [] if isinstance(value, bool) else [str(value)])


def _short_flags(name: str) -> Iterable[str]:
    own = _OWN_FIELDS.get(name)
    if own and own.metadata["short_flag"]:
        yield own.metadata["short_flag"]
    for spelling, flag in vllm_flags.OTHER_SPELLINGS.items():
        if flag == _flag_of(name) and not spelling.startswith("--"):
            yield spelling


def _own_flag_settings(own: Field[Any]) -> dict[str, Any]:
    """Keywords for `add_argument`. Only `model` has no help text of its own."""
    flag_type = own.metadata["rule"].flag_type
    settings = {"help": (own.metadata["help"] or "A folder or a hub name.").replace("%", "%%")}
    if flag_type is bool:
        return settings | {"action": argparse.BooleanOptionalAction}
    if flag_type == list[str]:
        return settings | {"action": "extend", "nargs": "+"}
    return settings | {"type": flag_type}


def _vllm_flag_settings(flag: str) -> dict[str, Any]:
    """Keywords for `add_argument` that only parse the flag. `read_options` judges it later."""
    settings = {"help": argparse.SUPPRESS}
    if flag in vllm_flags.NO_EFFECT_SWITCHES:
        return settings | {"action": argparse.BooleanOptionalAction}
    if flag in vllm_flags.NO_EFFECT_LISTS:
        return settings | {"nargs": "+"}
    if flag in vllm_flags.OTHER_SPELLINGS:
        return settings | {"type": _json_or_text}
    return settings | {"nargs": "?", "const": True}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
