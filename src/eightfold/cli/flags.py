"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from eightfold.config.engine_options import Count, EngineOptions
from eightfold.config.sampling_params import SamplingParams
from eightfold.server.options import ServerOptions

Command = Callable[..., None]

_SAMPLING: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "Most tokens to generate. Default: the model's, or 1024."),
    "temperature": (float, "0 is greedy. Default: the model's, or 1."),
    "top_p": (float, "Sample from the likeliest tokens that make up this much probability."),
    "top_k": (int, "Sample from this many of the likeliest tokens."),
    "min_p": (float, "Drop tokens less likely than this share of the likeliest."),
    "repetition_penalty": (float, "Above 1, discourages tokens that have occurred."),
    "stop": (list[str], "Stop at this text. May be repeated."),
}


def with_engine_flags(**defaults: Any) -> Callable[[Command], Command]:
    """Turns a command's `options` parameter into the MODEL argument and a flag for each engine option."""

    def decorate(command: Command) -> Command:
        model, *flags = _engine_parameters(defaults)
        return _expand(command, "options", [model], flags, EngineOptions)

    return decorate


def with_server_flags(command: Command) -> Command:
    """Turns a command's `server` parameter into a flag for each server option."""
    flags = [_flag_for(field, field.default) for field in fields(ServerOptions)]
    return _expand(command, "server", [], flags, ServerOptions)


def with_sampling_flags(command: Command) -> Command:
    """Turns a command's `sampling` parameter into flags. It gets a dict of those that were given."""

    def given(**values: Any) -> dict[str, Any]:
        values = {name: value for name, value in values.items() if value not in (None, [])}
        SamplingParams(**values)  # a wrong value is refused before the model loads
        return values

    flags = [
        _parameter(name, kind | None, None, typer.Option(help=text))
        for name, (kind, text) in _SAMPLING.items()
    ]
    return _expand(command, "sampling", [], flags, given)


def _engine_parameters(defaults: dict[str, Any]) -> Iterator[inspect.Parameter]:
    argument = typer.Argument(
        metavar="[MODEL]" if "model" in defaults else "MODEL", help="A folder or a hub name."
    )
    yield _parameter("model", str, defaults.get("model", inspect.Parameter.empty), argument)
    for field in fields(EngineOptions)[1:]:
        yield _flag_for(field, defaults.get(field.name, field.default))


def _flag_for(field: Field[Any], default: Any) -> inspect.Parameter:
    flag, about = field.name.replace("_", "-"), field.metadata
    names = [f"--{flag}/--no-{flag}" if field.type is bool else f"--{flag}", about.get("short")]
    option = typer.Option(*filter(None, names), help=about["help"], hidden=about.get("hidden", False))
    kind: Any = str | None if field.type in (Any, Count) else field.type
    return _parameter(field.name, list[str] | None if field.name == "kernel" else kind, default, option)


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
    """Typer reads flags from a signature, so this swaps one parameter for many and gathers them again."""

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
