"""vLLM's dotted flags, which set one key of a JSON option: `-cc.pass_config.fuse_act_quant=false`."""

import json
import re
from itertools import islice
from typing import Any

from typer.core import TyperCommand

from eightfold.errors import EightfoldError

_OPTIONS = {
    "-O": "--compilation-config",
    "-cc": "--compilation-config",
    "--compilation-config": "--compilation-config",
    "--hf-overrides": "--hf-overrides",
}
_FLAG = re.compile(r"(?P<name>-[\w-]+)(?P<path>(\.[\w-]+)*)(?P<append>\+)?(=(?P<value>.*))?", re.DOTALL)


class DottedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if not getattr(option, "is_flag", True)]
        return super().parse_args(ctx, gather(args, {name for option in options for name in option.opts}))


def gather(arguments: list[str], take_values: set[str]) -> list[str]:
    """The arguments, with everything that was said of each JSON option merged into one flag."""
    rest, others = iter(arguments), []
    gathered: dict[str, dict[str, Any]] = {}
    for argument in rest:
        match = _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", argument))
        name = match["name"].replace("_", "-") if match else None
        if match and name in _OPTIONS:
            if (text := next(rest, None) if match["value"] is None else match["value"]) is None:
                raise EightfoldError(f"{argument} needs a value.")
            if name == "-O" and not match["path"] and text.isdecimal():  # with anything else it is -cc
                others.append(f"--optimization-level={text}")
            else:
                _merge(gathered.setdefault(_OPTIONS[name], {}), _setting(match, text), bool(match["append"]))
            continue
        others.append(argument)
        if argument == "--":
            others.extend(rest)
        elif argument.replace("_", "-") in take_values:  # what follows is text, whatever it looks like
            others.extend(islice(rest, 1))
    return [f"{option}={json.dumps(settings)}" for option, settings in gathered.items()] + others


def _setting(match: re.Match[str], text: str) -> dict[str, Any]:
    keys = match["path"].replace("-", "_").split(".")[1:]
    value: Any = text.split(",") if match["append"] else text
    try:
        value = value if match["append"] else json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError) as error:
        if not keys:
            raise EightfoldError(f"{match['name']} is not valid JSON: {error}") from error
    if not keys and isinstance(value, int) and match["name"] != "--hf-overrides":
        keys = ["mode"]
    for key in reversed(keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise EightfoldError(f"{match['name']} must be a JSON object, not {text[:80]!r}.")
    return value


def _merge(settings: dict[str, Any], more: dict[str, Any], append: bool) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _merge(settings[key], value, append)
        elif append and isinstance(settings.get(key), list):
            settings[key] += value
        else:
            settings[key] = value
