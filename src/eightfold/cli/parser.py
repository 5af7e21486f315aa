"""The one parser of a command line. It has vLLM's syntax, which Typer's own parser lacks.

A flag may be spelt with `-` or `_`. A dotted flag sets one key of a JSON option, as in
`-cc.pass_config.fuse_act_quant=false`. Typer gets the parsed values, converts their types and prints help.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, get_args

from typer.core import TyperCommand, TyperOption

from eightfold.config.rules import invalid
from eightfold.errors import Blockers, EightfoldError, did_you_mean

HELP_FLAGS = ["-h", "--help"]

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<path>[.+][^=\s]*)?(?:=(?P<value>.*))?", re.DOTALL)
_JSON_OPTIONS = ("compilation_config", "hf_overrides", "speculative_config")
_SECRET_FLAG = "--api-key"


@dataclass
class Flag:
    spelling: str  # the name, with dashes, and then any dotted path
    values: list[str] = field(default_factory=list)
    follows_key: bool = False  # it comes right after --api-key, so it may be a key that starts with a dash

    @property
    def name(self) -> str:
        return re.split(r"[.+]", self.spelling)[0]

    @property
    def path(self) -> str:
        """Such as ".pass_config.fuse_act_quant". With a "+" at its end, the value is added to a list."""
        return self.spelling.removeprefix(self.name)


class Positional(NamedTuple):
    value: str
    follows_key: bool = False


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags, positionals = self._tokenize(args)
        if any(flag.spelling in HELP_FLAGS for flag in flags):
            return super().parse_args(ctx, ["--help"])
        blockers = ctx.obj = Blockers()
        ctx.default_map = self.bind(flags, positionals, blockers)
        if not self.goes_on_with_blockers(ctx.default_map):
            blockers.raise_if_any()
        return super().parse_args(ctx, [])

    @cached_property
    def options(self) -> dict[str, TyperOption]:
        """By every name that each one has."""
        options = [param for param in self.params if isinstance(param, TyperOption)]
        return {name: option for option in options for name in (*option.opts, *option.secondary_opts)}

    def spell(self, name: str) -> str:
        """The standard spelling of a flag's name."""
        return name.replace("_", "-")

    def is_switch(self, name: str) -> bool:
        """Whether the flag takes no value."""
        return name in HELP_FLAGS or (name in self.options and self.options[name].is_flag)

    def takes(self, flag: Flag, argument: str) -> bool:
        """Whether `argument` is a value of `flag`, which takes values. It may itself look like a flag."""
        return not flag.values

    def known_flags(self) -> Iterable[str]:
        return self.options

    def goes_on_with_blockers(self, values: dict[str, Any]) -> bool:
        """Whether the command still runs, to find more of them. It gets the blockers as `ctx.obj`."""
        return False

    def bind(self, flags: list[Flag], positionals: list[Positional], blockers: Blockers) -> dict[str, Any]:
        """The value of each parameter that was given, by the parameter's name. A wrong flag is left out."""
        values: dict[str, Any] = {}
        for flag in flags:
            if flag.follows_key and self._option_of(flag) is None:
                # What comes after it may be keys as well, so nothing more is reported.
                blockers.add("flags", EightfoldError(self._describe_unknown(flag)))
                blockers.raise_if_any()
            blockers.attempt("flags", self._bind_flag, flag, values)
        for name in _JSON_OPTIONS:
            if name in values:
                values[name] = json.dumps(values[name])

        names = [str(param.name) for param in self.params if not isinstance(param, TyperOption)]
        if len(positionals) > len(names):
            extra = positionals[len(names)].value
            blockers.add("flags", EightfoldError(f"Got an unexpected extra argument: {extra!r}."))
        for name, positional in zip(names, positionals, strict=False):
            values[name] = positional.value
        return values

    def _tokenize(self, arguments: list[str]) -> tuple[list[Flag], list[Positional]]:
        flags: list[Flag] = []
        positionals: list[Positional] = []
        open_flag = None  # the flag to which the next argument may belong
        for index, argument in enumerate(arguments):
            follows_key = bool(flags) and flags[-1].name == _SECRET_FLAG
            if open_flag and self.takes(open_flag, argument):
                open_flag.values.append(argument)
            elif argument == "--":
                positionals += [Positional(rest, follows_key) for rest in arguments[index + 1 :]]
                break
            elif flag := self._read_flag(argument):
                flag.follows_key = follows_key
                flags.append(flag)
                open_flag = None if flag.values or self.is_switch(flag.name) else flag
            else:
                positionals.append(Positional(argument, follows_key))
        return flags, positionals

    def _read_flag(self, argument: str) -> Flag | None:
        """None if the argument is not a flag."""
        if re.fullmatch(r"-O\d+", argument):
            return Flag("-O", [argument[2:]])
        if "-q" in self.options and re.match(r"-q[^=]", argument):  # chat -qhello
            return Flag("-q", [argument[2:]])
        match = _FLAG.fullmatch(argument)
        if not match:
            return None
        values = [] if match["value"] is None else [match["value"]]
        return Flag(self.spell(match["name"]) + (match["path"] or ""), values)

    def _option_of(self, flag: Flag) -> TyperOption | None:
        option = self.options.get("-cc" if _means_compilation_config(flag) else flag.name)
        return None if option and flag.path and option.name not in _JSON_OPTIONS else option

    def _bind_flag(self, flag: Flag, values: dict[str, Any]) -> None:
        option = self._option_of(flag)
        if option is None:
            raise EightfoldError(self._describe_unknown(flag))
        name = str(option.name)
        if option.is_flag:
            if flag.values:
                raise EightfoldError(f"Option {flag.name!r} does not take a value.")
            values[name] = flag.name not in option.secondary_opts
        elif not flag.values:
            raise EightfoldError(f"Option {flag.spelling!r} requires an argument.")
        elif name in _JSON_OPTIONS:
            _merge(values.setdefault(name, {}), _json_setting(flag, name), append=flag.path.endswith("+"))
        elif option.multiple:
            values.setdefault(name, []).extend(flag.values)
        else:
            self._require_number(flag, name)
            values[name] = flag.values[0]

    def _require_number(self, flag: Flag, parameter: str) -> None:
        """If the parameter is a number. Typer converts it later, but would stop at the first mistake."""
        declared = get_args(self.callback.__annotations__[parameter])[0]
        for kind, wanted in ((int, "an integer"), (float, "a number")):
            if declared in (kind, kind | None):
                try:
                    kind(flag.values[0])
                except ValueError:
                    raise invalid(flag.name, wanted, flag.values[0]) from None

    def _describe_unknown(self, flag: Flag) -> str:
        suggestion = did_you_mean(flag.name, self.known_flags())
        if flag.follows_key:
            return (
                f"The flag after {_SECRET_FLAG} is unknown. It is not shown, because it may be a key. "
                f"Write a key that starts with a dash as {_SECRET_FLAG}=KEY.{suggestion}"
            )
        return f"No such option: {flag.spelling}.{suggestion or ' Leave it out, or see --help.'}"


def looks_like_flag(argument: str) -> bool:
    return argument == "--" or bool(_FLAG.fullmatch(argument))


def _means_compilation_config(flag: Flag) -> bool:
    """As in vLLM, -O with a number is the optimization level, and with anything else it is -cc."""
    is_level = not flag.path and all(value.isdecimal() for value in flag.values)
    return flag.name == "-O" and not is_level


def _json_setting(flag: Flag, option: str) -> dict[str, Any]:
    """The JSON object that the flag stands for: `-cc.a.b=1` is {"a": {"b": 1}}."""
    (text,) = flag.values
    keys = flag.path.removesuffix("+").replace("-", "_").split(".")[1:]
    value: Any
    if flag.path.endswith("+"):
        value = text.split(",")
    else:
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError) as error:
            if not keys:
                raise EightfoldError(f"{flag.name} is not valid JSON: {error}") from error
            value = text  # a string needs no quotes
    if not keys and isinstance(value, int) and option == "compilation_config":
        keys = ["mode"]
    for key in reversed(keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise EightfoldError(f"{flag.name} must be a JSON object, not {text[:80]!r}.")
    return value


def _merge(settings: dict[str, Any], more: dict[str, Any], append: bool) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _merge(settings[key], value, append)
        elif append and isinstance(settings.get(key), list):
            settings[key] += value
        else:
            settings[key] = value
