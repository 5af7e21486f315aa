"""Builds the commands' flags from the declarations of the engine, server and sampling options."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from eightfold.config.engine_options import EngineOptions
from eightfold.config.sampling_params import SamplingParams
from eightfold.server.options import REQUEST_OPTIONS, BatchOptions, ServerOptions

Command = Callable[..., None]


def with_engine_flags(
    combine: Callable[..., Any] = EngineOptions, /, **defaults: Any
) -> Callable[[Command], Command]:
    """Turns a command's `options` parameter into the MODEL argument and a flag for each engine option.

    The command receives the result of calling `combine` with their values.
    """

    def decorate(command: Command) -> Command:
        argument = typer.Argument(
            metavar="[MODEL]" if "model" in defaults else "MODEL", help="A folder or a hub name."
        )
        model = _parameter("model", str, defaults.get("model", inspect.Parameter.empty), argument)
        flags = _flags(EngineOptions, defaults)
        return _expand(command, "options", [model], flags, combine)

    return decorate


def with_server_flags(command: Command) -> Command:
    """Turns a command's `server` parameter into a flag for each server option. It receives a dict."""
    return _expand(command, "server", [], _flags(ServerOptions, {}), dict)


def with_request_flags(command: Command) -> Command:
    """Turns a command's `server` parameter into the server's flags that matter without a socket."""
    flags = [flag for flag in _flags(ServerOptions, {}) if flag.name in REQUEST_OPTIONS]
    return _expand(command, "server", [], flags, BatchOptions)


def with_flags(name: str, options_class: Any) -> Callable[[Command], Command]:
    """Turns a command's parameter `name` into a flag for each option of the dataclass."""
    return lambda command: _expand(command, name, [], _flags(options_class, {}), options_class)


def with_sampling_flags(command: Command) -> Command:
    """Turns a command's `sampling` parameter into flags. It receives a dict of the ones that were given."""

    def given(**values: Any) -> dict[str, Any]:
        values = {name: value for name, value in values.items() if value not in (None, [])}
        SamplingParams(**values)  # reject a wrong value before the model loads
        return values

    # A flag that is left out takes the model's default, not that of SamplingParams.
    unset = dict.fromkeys(field.name for field in fields(SamplingParams))
    return _expand(command, "sampling", [], _flags(SamplingParams, unset), given)


def _flags(options_class: Any, defaults: dict[str, Any]) -> list[inspect.Parameter]:
    """A flag for each field of the dataclass that has a help text."""
    return [
        _flag(field, defaults.get(field.name, field.default))
        for field in fields(options_class)
        if field.metadata["help"]
    ]


def _flag(field: Field[Any], default: Any) -> inspect.Parameter:
    name = field.name.replace("_", "-")
    flag_type = field.metadata["rule"].flag_type
    spellings = [f"--{name}/--no-{name}" if flag_type is bool else f"--{name}"]
    if field.metadata["short_flag"]:
        spellings.append(field.metadata["short_flag"])
    if default is None:
        flag_type = flag_type | None
    return _parameter(field.name, flag_type, default, typer.Option(*spellings, help=field.metadata["help"]))


def _parameter(name: str, kind: Any, default: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _expand(
    command: Command,
    name: str,
    before: list[inspect.Parameter],
    after: list[inspect.Parameter],
    combine: Callable[..., Any],
) -> Command:
    """Typer reads flags from a signature, so this replaces the parameter `name` by `before` and `after`.

    The command still receives `name`, as the result of calling `combine` with their values.
    """

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        gathered = {parameter.name: values.pop(parameter.name) for parameter in before + after}
        command(**values, **{name: combine(**gathered)})

    own = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != name
    ]
    parameters = before + own + after
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
