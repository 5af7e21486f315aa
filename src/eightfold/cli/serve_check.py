"""Lists all that is wrong with a launch line, for `serve --check` and for a line that `serve` refuses."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from eightfold.config.engine_options import EngineOptions
from eightfold.console import muted_notices, wrap
from eightfold.errors import Blockers, EightfoldError
from eightfold.server.options import ServerOptions

_Options = TypeVar("_Options")


def check_start(engine: EngineOptions, server: ServerOptions, gpu: str | None, blockers: Blockers) -> None:
    """Raises one error with `blockers` and all that it finds itself. If there are none, it prints the fit."""
    from eightfold.server import preflight

    server.configure_hub()
    preflight.check_settings(engine, server, blockers)
    if not gpu:  # otherwise the question is about another machine
        preflight.check_port(engine, server, blockers)
    spec, _, fit = preflight.check_model(engine, server, blockers, gpu)
    blockers.raise_if_any()
    assert spec is not None and fit is not None
    devices = f"{engine.gpu_count} x {spec.device}" if engine.gpu_count > 1 else spec.device
    print(wrap(f"Nothing stops this start on {devices}."))
    print(wrap(fit.describe()))
    if speculation := spec.describe_speculation():
        print(wrap(speculation))
    print(wrap("The KV cache is an estimate, and no kernel was tried; `eightfold doctor` does that."))


def options_from_valid_values(
    options_class: Callable[..., _Options],
    given: dict[str, Any],
    blockers: Blockers,
    required: Iterable[str] = (),
) -> _Options | None:
    """Adds a blocker for each wrong value, where the class itself would stop at the first.

    Returns the options without those values, so that the checks can go on. None if even that fails.
    """
    with suppress(EightfoldError):
        return options_class(**given)  # only once, because a chat template may come through a pipe
    with muted_notices():
        valid, errors = _split_values(options_class, given, required)
        for name in _root_causes(errors):
            message = re.sub(rf"^{name}\b", f"--{name.replace('_', '-')}", errors[name])
            blockers.add("parsers" if name.endswith("_parser") else "flags", EightfoldError(message))
        with suppress(EightfoldError):
            return options_class(**valid)
    return None


def _split_values(
    options_class: Callable[..., object], given: dict[str, Any], required: Iterable[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values that are valid together, and the error of each other one, by name.

    It tries the values one by one, and in rounds, because one may be valid only once another has been added.
    """
    valid = {name: given[name] for name in required}
    while True:
        untried = [name for name in given if name not in valid]
        errors = {}
        for name in untried:
            try:
                options_class(**valid, **{name: given[name]})
            except EightfoldError as error:
                errors[name] = str(error)
            else:
                valid[name] = given[name]
        if len(errors) == len(untried):  # this round added nothing
            return valid, errors


def _root_causes(errors: dict[str, str]) -> list[str]:
    """Leaves out an error such as "--ssl-keyfile needs --ssl-certfile" if the latter has its own error."""
    causes = []
    for name, message in errors.items():
        words = re.findall(r"--[\w-]+|\w+_\w+", message)
        other_options = {word.lstrip("-").replace("-", "_") for word in words} - {name}
        if other_options.isdisjoint(errors):
            causes.append(name)
    return causes or list(errors)
